"""Two gloo ranks. One launch runs every case, since starting ranks is the slow part."""

import json

import pytest

from loadtune.system.process.start_methods import start_method
from tests.conftest import TORCHRUN, python

pytestmark = pytest.mark.slow

RANKS = """
import json, os, sys, time, torch, loadtune
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from tests.samples import FailsAt, Numbers

def outcome(*arguments, **keywords):
    try:
        return loadtune.autotune(*arguments, batch_size=4, **keywords).to_dict()
    except loadtune.LoadtuneError as error:
        return str(error)

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.multiprocessing.set_start_method(sys.argv[1], force=True)
    rank, seen = distributed.get_rank(), {}
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)))
    step = lambda model, batch: model(batch.float()[:, None]).sum()
    uneven = Numbers(1024 if sys.argv[1] == "fork" else 4096, wait=0.02 * rank)
    budget = 20 if sys.argv[1] == "fork" else 60
    seen["uneven"] = outcome(uneven, model=model, step=step, cache=f"{rank}.json", budget=budget)
    step(model, torch.arange(4) + rank).backward()
    seen["gradient"] = model.module[1].weight.grad.tolist(), model.module[0].weight.grad.tolist()
    seen["failure"] = outcome(FailsAt(3 if rank else -1, KeyError("bad"), length=8))
    seen["bad input"] = outcome([] if rank == 0 else [1])
    loadtune.api._LEAST_JOIN_SECONDS = 1.0
    if rank == 0:
        seen["alone"] = outcome([1], budget=1)
        seen["on purpose"] = outcome(Numbers(4), model=model, step=step, distributed=False)
    loadtune.api._LEAST_JOIN_SECONDS = 10.0
    distributed.barrier()
    seen["afterwards"] = outcome(Numbers(4))

    def weights_after_training(wrapped, optimizer):
        for number in range(3):
            step(wrapped, torch.arange(4) * (rank + number + 1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return wrapped.module.weight.tolist()

    static = nn.parallel.DistributedDataParallel(nn.Linear(1, 2), static_graph=True)
    seen["static"] = [outcome(Numbers(4), model=m, step=step) for m in (static, static.module)]
    plain = torch.optim.SGD(static.parameters(), 0.1)
    seen["static weights"] = weights_after_training(static, plain)
    sharded = nn.parallel.DistributedDataParallel(nn.Linear(1, 2))
    zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.Adam, lr=0.1)

    def logs_its_loss(model, batch):
        time.sleep(0.002 * rank)
        distributed.all_reduce(torch.ones(1))
        return step(model, batch)

    seen["zero"] = outcome(Numbers(8), model=sharded, step=logs_its_loss, optimizer=zero)
    seen["zero weights"] = weights_after_training(sharded, zero)
    gathers = lambda *_: distributed.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
    seen["gathers"] = outcome(Numbers(4), train_step=gathers)
    # As after a restart: a new group, whose store still holds the keys of the calls above.
    store = distributed.distributed_c10d._get_default_store()
    distributed.barrier()
    distributed.destroy_process_group()
    again = distributed.PrefixStore("again", store)
    distributed.init_process_group("gloo", store=again, rank=rank, world_size=2)
    loadtune.system.torch_internals.default_store = lambda: store
    time.sleep(0.3 * rank)
    seen["restarted"] = outcome(Numbers(12))
    del os.environ["LOCAL_WORLD_SIZE"]
    seen["counted"] = loadtune.DataLoader([1]).result.to_dict()["machine"]["local_ranks"]
    distributed.barrier()
    json.dump(seen, open(f"seen-{rank}.json", "w"))
    distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "ranks.py").write_text(RANKS)
    done = python(*TORCHRUN, "ranks.py", start_method(None), cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(2)]


def test_ranks_tune_together(launch):
    folder, (first, second) = launch
    result = first["uneven"]
    assert result == second["uneven"]
    # With enough workers, a trial's slowest rank may be the one that does not wait.
    trials = [trial for trial in result["trials"] if not trial["error"]]
    fewest = min(trials, key=lambda trial: trial["config"]["num_workers"])
    waits = result["costs"]["batch_wait"], fewest["batch_wait_seconds"]
    assert min(waits) > 0.05, "the slow rank decides"
    assert (result["work"]["ranks"], result["machine"]["local_ranks"]) == (2, 2)
    assert result["machine"]["cores"] <= result["machine"]["host_cores"] / 2
    assert (folder / "0.json").exists() and not (folder / "1.json").exists()
    assert "gradient-sync" in [finding["code"] for finding in result["findings"]]
    assert first["gradient"] == second["gradient"], "the model still exchanges gradients"

    assert "Rank 1 failed" in first["failure"]
    assert all("index 3 raised KeyError" in seen["failure"] for seen in (first, second))
    assert all("empty" in seen["bad input"] for seen in (first, second))

    assert "distributed=False" in first["alone"]
    assert first["on purpose"]["work"]["ranks"] == 1
    assert first["afterwards"] == second["afterwards"] and first["afterwards"]["trials"]

    assert all("static_graph" in refusal for refusal in first["static"])
    assert first["static weights"] == second["static weights"]
    assert first["zero"]["trials"] and first["zero weights"] == second["zero weights"]
    assert all("other ranks' data" in seen["gathers"] for seen in (first, second))
    assert first["restarted"] == second["restarted"] and first["restarted"]["work"]["samples"] == 12
    assert first["counted"] == second["counted"] == 2
