import pytest
import torch

from loadtune import Config
from tests.helpers import counts_tried, tensors
from tests.pipelines import loader_for
from tests.probe.helpers import tune_quickly

RESIDENT = Config(resident=True)


def rows_of(loader, epochs=2):
    torch.manual_seed(0)
    return [[part.cpu() for part in batch] for _ in range(epochs) for batch in loader]


def copies_of(loader):
    return loader._loadtune.resources.get("resident")._copies


@pytest.mark.usefixtures("any_gpu")
def test_the_same_batches_and_a_change_to_the_tensors_is_seen():
    dataset = tensors(30)
    loader, plain = (loader_for(dataset, c, device="cuda") for c in (RESIDENT, Config()))
    for _ in range(2):
        torch.testing.assert_close(rows_of(loader), rows_of(plain), rtol=0, atol=0)
        dataset.tensors[0].mul_(2)
    assert [len(copy) for copy in copies_of(loader)] == [30, 30]


@pytest.mark.usefixtures("any_gpu")
def test_a_row_out_of_range_is_an_ordinary_error():
    loader = loader_for(tensors(30), RESIDENT, device="cuda", shuffle=False, sampler=range(31))
    with pytest.raises(IndexError):
        list(loader)


def test_tensors_that_do_not_fit_beside_the_step_stay_on_the_host(fake_gpu):
    loader = loader_for(tensors(64), RESIDENT, device="cuda")
    batches = iter(loader)
    next(batches)
    fake_gpu.memory.capacity = 4000
    with pytest.warns(UserWarning, match="Beside the step, the tensors would take over half"):
        assert len(list(batches)) == 15
    assert copies_of(loader) == []
    with pytest.warns(UserWarning, match="resident is passed over"):
        assert len(list(loader_for(tensors(64), RESIDENT, device="cuda"))) == 16


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("allow", [(), ("sample_cache",)])
def test_autotune_tries_it_only_where_allowed(allow):
    result = tune_quickly(tensors(4096), batch_size=512, device="cuda", epochs=50, allow=allow)
    tried = any(trial["config"]["resident"] for trial in result.to_dict()["trials"])
    assert tried == bool(allow) and 0 in counts_tried(result)
