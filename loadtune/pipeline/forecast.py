"""Guesses the next epoch's requests, from copies of the sampler and of its generators."""

import copy
import itertools
from typing import Any

import torch
from torch.utils import data

from loadtune.pipeline.keys import Request
from loadtune.pipeline.samplers import SamplerEpoch, inner_sampler, is_plain
from loadtune.records.log import log
from loadtune.system.launchers import own_rank
from loadtune.system.rng import derive_seed

# Rules of thumb: how many other loaders may take a seed between two epochs; and when to give up.
_MOST_OTHER_SEEDS = 4
_MOST_MISSES = 3


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw that torch's loader makes at each `iter()`."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def copy_of(generator: torch.Generator | None) -> torch.Generator:
    """None stands for the global one."""
    real = generator or torch.default_generator
    return torch.Generator(real.device).set_state(real.get_state())


def seed_of_epoch(drawn: int) -> int:
    return derive_seed(drawn, own_rank()) >> 1


def can_guess(index_sampler: Any, generator: torch.Generator | None) -> bool:
    generators = (generator, getattr(inner_sampler(index_sampler), "generator", None))
    return is_plain(index_sampler) and all(g is None or g.device.type == "cpu" for g in generators)


class Forecast:
    """Of one loader. It learns what the loop does between epochs. None follows `last_epoch`."""

    def __init__(self, last_epoch: int | None) -> None:
        self._last_epoch = last_epoch
        self._epochs = 0
        self.hits = self.misses = 0
        # Set once the loop is seen to draw in its steps: only the epoch's end can then tell.
        self.is_late = False
        self._other_seeds = 0
        self._set_epoch_step = 1
        self._set_epoch = None
        self._guessed_from: torch.Generator | None = None

    def epoch_begins(
        self, index_sampler: Any, generator: torch.Generator | None, order: SamplerEpoch, seed: int
    ) -> None:
        self._index_sampler = index_sampler
        self._generator = generator
        self._order = order
        self._epochs += 1
        before = self._set_epoch
        self._set_epoch = getattr(self._sampler, "epoch", None)
        if isinstance(before, int) and isinstance(self._set_epoch, int):
            self._set_epoch_step = self._set_epoch - before
        if (source := self._guessed_from) is not None:
            seeds = [draw_seed(source) for _ in range(_MOST_OTHER_SEEDS + 1)]
            self._other_seeds = seeds.index(seed) if seed in seeds else self._other_seeds
        self._guessed_from = None

    def note(self, is_hit: bool) -> None:
        self.hits = self.hits + is_hit
        self.misses = self.misses + (not is_hit)
        if not is_hit:
            log.debug("The batches made ahead for epoch %d were dropped", self._epochs)

    def stream(self) -> bytes:
        """The state of the global generator, if the next epoch depends on that."""
        is_global = self._generator is None or getattr(self._sampler, "generator", True) is None
        return torch.default_generator.get_state().numpy().tobytes() if is_global else b""

    def guess(self, count: int) -> list[Request]:
        if self._epochs == self._last_epoch or self.misses >= max(_MOST_MISSES, self.hits):
            return []
        clones: dict[int, torch.Generator] = {}

        def clone(generator: torch.Generator | None) -> torch.Generator:
            real = generator or torch.default_generator
            return clones.setdefault(id(real), copy_of(real))

        sampler = copy.copy(self._sampler)
        source = clone(self._generator)
        if self._order.owes_a_shuffle:
            torch.randperm(len(sampler), generator=clone(sampler.generator))
        self._guessed_from = copy_of(source)
        seed = [draw_seed(source) for _ in range(self._other_seeds + 1)][-1]
        if type(sampler) is data.DistributedSampler:
            sampler.epoch += self._set_epoch_step
        elif type(sampler) is data.RandomSampler and sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(draw_seed(clone(None)))
        elif hasattr(sampler, "generator"):
            sampler.generator = clone(sampler.generator)
        if (batches := self._index_sampler) is not self._sampler:
            sampler = data.BatchSampler(sampler, batches.batch_size, batches.drop_last)
        items = enumerate(itertools.islice(sampler, count))
        return [Request(number, keys, seed_of_epoch(seed)) for number, keys in items]

    @property
    def _sampler(self) -> Any:
        return inner_sampler(self._index_sampler)
