"""From batches to an epoch."""

from types import SimpleNamespace

import pytest

from loadtune.records.projection import BatchCosts, Rounds, epoch_timing


def test_a_short_last_round_and_the_wait_for_the_first_are_counted():
    rounds = Rounds(workers=4, first=2.0, later=1.0, alone=0.5, loop=0.01)
    assert rounds.seconds(3) == pytest.approx(2.03)
    assert rounds.seconds(8) == pytest.approx(3.04)
    assert rounds.seconds(9) == pytest.approx(3.51)
    assert rounds._replace(loop=1.0).seconds(9) == pytest.approx(11)


@pytest.mark.parametrize("workers", range(2, 11))
def test_no_count_of_workers_does_an_epochs_work_on_fewer_core_seconds(workers):
    parts = BatchCosts(cpu=0.05, wait=0.0, step=0.005, step_cpu=0.01, readers=workers)
    work = SimpleNamespace(batches=10, batch_size=32)
    assert 2 * epoch_timing(parts, work, cores=2).busy >= 0.999 * 10 * (0.05 + 0.01)
