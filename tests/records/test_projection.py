"""From batches to an epoch."""

import pytest

from loadtune.records.projection import Rounds


def test_a_short_last_round_and_the_wait_for_the_first_are_counted():
    rounds = Rounds(workers=4, first=2.0, later=1.0, alone=0.5, loop=0.01)
    assert rounds.seconds(3) == pytest.approx(2.03)
    assert rounds.seconds(8) == pytest.approx(3.04)
    assert rounds.seconds(9) == pytest.approx(3.51)
    assert rounds._replace(loop=1.0).seconds(9) == pytest.approx(11)
