import pytest

from loadtune import Config
from loadtune.live.tuning.base_levers import BaseLevers
from loadtune.records.record import Machine, Savings, Work
from loadtune.search.space import Space


@pytest.mark.parametrize(
    ("miss", "wait", "first_epoch"), [(2.0, 0.0, 1), (6.0, 0.0, 7), (6.0, 2.0, 1)]
)
def test_with_no_job_length_the_cache_waits_until_filling_it_would_be_repaid(
    miss, wait, first_epoch
):
    machine = Machine(cores=2, host_cores=2, start_method="fork")
    space = Space(Work(dataset="Digits"), machine, Config(), (), frozenset({"sample_cache"}))
    space.update_facts(savings=Savings(plain=1.0, miss=miss, hit=0.25))
    standing = BaseLevers(space)
    assert next(n for n in range(1, 20) if not standing.is_too_early(n, wait)) == first_epoch
