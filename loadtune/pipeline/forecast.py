"""Guesses the next epoch's requests, from copies of the sampler and of its generators."""

import copy
import itertools
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils import data

from loadtune.pipeline.keys import Request
from loadtune.pipeline.samplers import inner_sampler, is_torch_sampler
from loadtune.records.log import log
from loadtune.system.launchers import own_rank
from loadtune.system.rng import derive_seed

# Rules of thumb: how many other loaders may take a seed between two epochs; and when to give up.
_MOST_OTHER_SEEDS = 4
_MOST_MISSES = 3


def draw_seed(generator: torch.Generator | None) -> int:
    """Makes the draw that torch's loader makes at each `iter()`."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def copy_generator(generator: torch.Generator | None) -> torch.Generator:
    """Copies a generator. None stands for torch's global one."""
    real = generator or torch.default_generator
    return torch.Generator(real.device).set_state(real.get_state())


def seed_of_epoch(drawn: int) -> int:
    """Derives this rank's seed for an epoch's batches from the result of `draw_seed`."""
    return derive_seed(drawn, own_rank()) >> 1


def can_guess(index_sampler: object, generator: torch.Generator | None) -> bool:
    """Whether a `Forecast` can tell the next epoch's order from this sampler and generator."""
    generators = (generator, getattr(inner_sampler(index_sampler), "generator", None))
    return is_torch_sampler(index_sampler) and all(
        g is None or g.device.type == "cpu" for g in generators
    )


class RunningPass(Protocol):
    """The pass over the sampler that is under way."""

    # Whether the sampler will shuffle once more as it runs out.
    owes_a_shuffle: bool


@dataclass(frozen=True)
class _CurrentEpoch:
    """The epoch that is running, from whose sampler the next is guessed."""

    index_sampler: Any
    generator: torch.Generator | None
    sampler_pass: RunningPass

    @property
    def sampler(self) -> Any:
        return inner_sampler(self.index_sampler)


class Forecast:
    """Guesses one loader's next epoch, by what the loop did between its earlier ones.

    It makes no guess in epoch number `last_epoch`, counted from 1.
    """

    # Set by `epoch_begins`.
    _current: _CurrentEpoch

    def __init__(self, last_epoch: int | None) -> None:
        self.hits = 0
        self.misses = 0
        # Set once the loop is seen to draw in its steps. A guess must then await the epoch's end.
        self.is_late = False
        self._last_epoch = last_epoch
        self._epochs = 0
        # How many seeds other loaders draw from the same generator between two epochs.
        self._other_seeds = 0
        # The sampler's `epoch`, and how far the loop's `set_epoch` last moved it.
        self._sampler_epoch: object = None
        self._sampler_epoch_step = 1
        # A copy of the loader's generator, as the last guess found it.
        self._guessed_from: torch.Generator | None = None

    def epoch_begins(
        self,
        index_sampler: object,
        generator: torch.Generator | None,
        sampler_pass: RunningPass,
        seed: int,
    ) -> None:
        """Learns from a new epoch, whose `seed` was drawn from `generator`."""
        self._current = _CurrentEpoch(index_sampler, generator, sampler_pass)
        self._epochs += 1
        before = self._sampler_epoch
        self._sampler_epoch = getattr(self._current.sampler, "epoch", None)
        if isinstance(before, int) and isinstance(self._sampler_epoch, int):
            self._sampler_epoch_step = self._sampler_epoch - before
        if self._guessed_from is not None:
            seeds = [draw_seed(self._guessed_from) for _ in range(_MOST_OTHER_SEEDS + 1)]
            if seed in seeds:
                self._other_seeds = seeds.index(seed)
        self._guessed_from = None

    def note(self, is_hit: bool) -> None:
        """Counts a guess as right or wrong."""
        if is_hit:
            self.hits += 1
        else:
            self.misses += 1
            log.debug("The batches made ahead for epoch %d were dropped", self._epochs)

    def rng_state(self) -> bytes:
        """Reads the state of torch's global generator, if the next epoch depends on that."""
        sampler = self._current.sampler
        sampler_uses_it = hasattr(sampler, "generator") and sampler.generator is None
        if self._current.generator is None or sampler_uses_it:
            return torch.default_generator.get_state().numpy().tobytes()
        return b""

    def guess(self, count: int) -> list[Request]:
        """Guesses the next epoch's first `count` requests. No real generator is moved."""
        if self._epochs == self._last_epoch or self.misses >= max(_MOST_MISSES, self.hits):
            return []
        current = self._current
        copies: dict[int, torch.Generator] = {}

        def copied(generator: torch.Generator | None) -> torch.Generator:
            """Gives one copy for each generator, which the loader and its sampler may share."""
            real = generator or torch.default_generator
            return copies.setdefault(id(real), copy_generator(real))

        sampler = copy.copy(current.sampler)
        if current.sampler_pass.owes_a_shuffle:
            torch.randperm(len(sampler), generator=copied(sampler.generator))
        generator = copied(current.generator)
        self._guessed_from = copy_generator(generator)
        for _ in range(self._other_seeds):
            draw_seed(generator)
        seed = seed_of_epoch(draw_seed(generator))
        if type(sampler) is data.DistributedSampler:
            sampler.epoch += self._sampler_epoch_step
        elif type(sampler) is data.RandomSampler and sampler.generator is None:
            sampler.generator = torch.Generator().manual_seed(draw_seed(copied(None)))
        elif hasattr(sampler, "generator"):
            sampler.generator = copied(sampler.generator)
        index_sampler = current.index_sampler
        if index_sampler is not current.sampler:
            sampler = data.BatchSampler(sampler, index_sampler.batch_size, index_sampler.drop_last)
        items = enumerate(itertools.islice(sampler, count))
        return [Request(number, keys, seed) for number, keys in items]
