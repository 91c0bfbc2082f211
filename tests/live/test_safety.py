"""Which of a loop's steps are watched for changes to the dataset."""

from unittest import mock

import pytest
import torch

from loadtune import Config
from loadtune.live.tuning import hazards
from loadtune.pipeline.source import Source


@pytest.mark.parametrize(
    "lengths, watched, is_ready",
    [([1] * 20, 1, False), ([1, 1, 1, 9], 3, True), ([2] * 20, 3, True), ([9, 9], 2, True)],
)
def test_few_steps_are_watched_however_early_the_loop_breaks(lengths, watched, is_ready):
    source = Source.of(torch.utils.data.DataLoader(list(range(9))))
    history = hazards.StateHistory(source, Config(), is_watched=True)
    with mock.patch.object(hazards, "StateWatch", wraps=hazards.StateWatch) as watch:
        for length in lengths:
            history.epoch_begins(Config())
            history.step_begins()
            for _ in range(length - 1):
                history.step_ended()
                history.step_begins()
    assert (watch.call_count, history.is_ready) == (watched, is_ready)
