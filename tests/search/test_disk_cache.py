"""What is predicted of a disk cache, on made-up costs."""

from dataclasses import replace

import pytest

from loadtune import Config
from loadtune.records.record import Costs, WorkerGains
from loadtune.search.advisor import Advisor
from loadtune.search.explain.disk_cache import disk_cache_hint, disk_cache_note
from loadtune.search.model.cost_model import CostModel
from tests.search.test_uncached import space_for

GB = 10**9
TWO = Config(num_workers=2)
# Half of a sample's time is decoding.
PHOTOS = WorkerGains(plain=4e-3, hit_saves=2e-3, decoded_bytes=600_000)


def advisor_for(gains, *, wait=0.0, disk=100 * GB, **work):
    job = {"samples": 20_000, "batch_size": 40, "epoch_batches": 500, "allow": ()} | work
    space = space_for(savings=None, max_workers=2, **job)
    space.update_room(decode_bytes=GB, disk_folder="/local/it's", disk_bytes=disk)
    space.update_facts(gains=gains)
    return Advisor(space, CostModel(Costs(batch_cpu=0.16, batch_wait=wait, startup=0.01), space))


def hint_for(gains, config=TWO, **job):
    return disk_cache_hint(advisor_for(gains, **job), config, gains)


def test_the_hint_gives_the_gain_the_space_and_the_argument():
    hint = hint_for(PHOTOS)
    assert hint.code == "disk-cache-would-help" and "predicted" in hint.message
    assert hint.numbers == {"gain": pytest.approx(2, rel=0.1), "bytes": 12 * GB}
    assert """cache_dir="/local/it's\"""" in hint.message


def test_the_gain_is_of_what_fits_on_the_disk():
    assert hint_for(PHOTOS, disk=6 * GB).numbers["gain"] == pytest.approx(4 / 3, rel=0.1)
    assert hint_for(PHOTOS, disk=GB // 2) is None


def test_files_on_slow_storage_fit_where_decoded_data_does_not():
    hint = hint_for(replace(PHOTOS, file_bytes=100_000), wait=1.6, disk=2 * GB)
    assert hint.numbers == {"gain": pytest.approx(11, rel=0.1), "bytes": 2 * GB}


@pytest.mark.parametrize(
    ("gains", "config", "job"),
    [
        # The decode cache holds it all, and the first epoch is little of the job.
        (replace(PHOTOS, decoded_bytes=10_000), replace(TWO, decode_cache=GB), {"epochs": 30}),
        (replace(PHOTOS, decoded_bytes=10_000), TWO, {"epochs": None}),
        # It waits for something that is not a file.
        (WorkerGains(), TWO, {"wait": 1.6}),
        (PHOTOS, TWO, {"cache_dir": "/local"}),
    ],
)
def test_there_is_no_hint_where_it_would_not_help(gains, config, job):
    assert hint_for(gains, config, **job) is None


def test_a_search_with_a_cache_dir_counts_on_its_room_and_its_copies():
    gains = WorkerGains(file_bytes=100_000)
    advisor = advisor_for(gains, wait=1.6, cache_dir="/local")
    best = min(advisor.space.allowed(), key=advisor.model.structural)
    assert best.decode_cache and advisor.model.parts(best).later().wait == 0
    assert "num_workers=1" in disk_cache_note(advisor, Config()).advice
