"""Brings one reader's pass over an iterable dataset to where it was saved.

A dataset's own state may leave something out, such as a shuffle buffer, or its `__iter__` may undo
it. So it is the state from before a batch that was saved, and it is trusted only if it gives that
batch again. Otherwise the pass is read again from its start.
"""

import copy
from contextlib import suppress
from typing import Any

import torch

from loadtune.live.resume.iterable.draws import OPENING, replay_draws
from loadtune.live.resume.iterable.fetcher import (
    MarkFetcher,
    forget_loaded_state,
    opening_state,
    state_of,
)
from loadtune.live.resume.sampler_state import (
    decode_rng_state,
    has_state,
    named_generators,
    set_generators,
)
from loadtune.records.loader_state import SavedCheck, SavedWorker
from loadtune.state.values.digest import checksum, checksums_by_path


class IterableSeeker:
    """Moves a new pass to its saved position, by the dataset's own state or by reading again.

    It uses the real global generators, which the loop's own process must put back.
    """

    def __init__(self, reading: MarkFetcher, saved: SavedWorker) -> None:
        self._reading = reading
        self._dataset = reading.source.dataset
        self._saved = saved
        # The parts of a batch that differ between two readings, such as unseeded noise.
        self._noisy: set[str] = set()

    def seek(self) -> None:
        saved = self._saved
        check = saved["check"]
        initial_state = opening_state(self._dataset)
        if check is None and saved["state"] is not None:
            self._open_at_state(None)
        elif check is None or not saved["at"] or not self._try_saved_state(check):
            self._read_again(initial_state)
        self._skip_to(saved["batches"])
        is_worker = torch.utils.data.get_worker_info() is not None
        self._reading.draws.carry_on(saved["draws"], saved["batches"], is_alone=is_worker)

    def _try_saved_state(self, check: SavedCheck) -> bool:
        """Loads the saved state, and returns whether that gives the saved batch next."""
        with suppress(Exception):
            self._open_at_state(check)
            first = self._next_digests()
            if first == check["digests"]:
                return True
            # A second reading shows which parts are noise, and so cannot be compared.
            self._open_at_state(check)
            second = self._next_digests()
            self._noisy = {path for path in first if first[path] != second.get(path)}
            return self._is_saved_batch(second, check)
        return False

    def _read_again(self, initial_state: Any) -> None:
        """Reads the pass from its start, and marks it astray unless that gives the saved batch.

        It first tries the state that the pass began with. That may have been left over from an
        earlier pass and meant nothing, so it then tries the one that this copy came with.
        """
        start = self._saved["start"]
        check = self._saved["check"]
        states = [start["state"] if start else None]
        if initial_state is not None and checksum(initial_state) != checksum(states[0]):
            states.append(initial_state)
        for state in states:
            self._open_at_start(state)
            if check is None:
                return
            self._skip_to(self._saved["at"])
            if self._is_saved_batch(self._next_digests(), check):
                return
        self._reading.is_astray = True

    def _is_saved_batch(self, found: dict[str, int], check: SavedCheck) -> bool:
        paths = (found.keys() | check["digests"].keys()) - self._noisy
        return bool(found) and all(found.get(p) == check["digests"].get(p) for p in paths)

    def _open_at_state(self, check: SavedCheck | None) -> None:
        state = self._saved["state"]
        dataset = self._dataset
        self._drop_iterator(self._saved["at"])
        self._load(dataset, state)
        self._reading.iterator = iter(dataset)
        if check is not None and check["iterator"] is not None:
            self._load(self._reading.iterator, check["iterator"])
        elif checksum(state_of(dataset)) != checksum(state):
            # `__iter__` has rewound it.
            self._load(dataset, state)
        self._set_generators(check["generators"] if check else {})
        self._reading.is_loaded = True

    def _open_at_start(self, state: Any) -> None:
        self._drop_iterator(0)
        forget_loaded_state(self._dataset)
        self._load(self._dataset, state)
        start = self._saved["start"]
        self._set_generators(start["generators"] if start else {})
        replay_draws(self._saved["draws"], OPENING)
        self._reading.iterator = iter(self._dataset)
        self._reading.may_be_spent = state is not None

    def _drop_iterator(self, batches: int) -> None:
        """Drops the pass's iterator, and sets its count of batches.

        This comes before loading a state, which a generator may still change as it is dropped.
        """
        self._reading.iterator = iter(())
        self._reading.batches = batches
        self._reading.has_ended = False

    def _load(self, item: Any, state: Any) -> None:
        if state is not None and has_state(item):
            item.load_state_dict(copy.deepcopy(state))

    def _set_generators(self, texts: dict[str, str]) -> None:
        states = {name: decode_rng_state(text) for name, text in texts.items()}
        set_generators(states, named_generators(self._dataset))

    def _next_digests(self) -> dict[str, int]:
        """Reads the next batch, and digests its parts. With no batch left, it gives none."""
        if self._reading.has_ended:
            return {}
        made = self._read_batch()
        return checksums_by_path(made[0]) if made else {}

    def _skip_to(self, batches: int) -> None:
        while self._reading.batches < batches and not self._reading.has_ended:
            self._read_batch()

    def _read_batch(self) -> list[Any]:
        replay_draws(self._saved["draws"], self._reading.batches)
        return self._reading.read_batch()
