"""Keeps an iterable's draws from the global generators repeatable, whatever the loop draws."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from loadtune.live.resume.sampler_state import GLOBAL_GENERATORS, decode_rng_state, encode_rng_state
from loadtune.records.loader_state import SavedDraw
from loadtune.system.generators import is_same_state
from loadtune.system.rng import branch_rngs, may_borrow_rngs, rng_kept
from loadtune.system.twisters import numpy_bytes

# Stands for the call of `iter`, in place of a batch's number.
OPENING = -1


class IterableDraws:
    """Logs what an iterable dataset draws. Set `batch`, and make that batch inside `with`.

    The dataset draws from the real generators, as under torch's loader, until the loop draws from
    one of the same between two batches. From then on the dataset has a branch of that one. So a
    pass can be read again from at most two states of each generator, which are kept in `log`.
    """

    def __init__(self) -> None:
        self.batch = OPENING
        self.log: list[SavedDraw] = []
        # The real generators, as the batch that is being made found them.
        self._before: dict[str, Any] = {}
        # The generators that the dataset has drawn from, as it left them.
        self._after: dict[str, Any] = {}
        self._branched: set[str] = set()
        self._has_just_resumed = False
        self._numpy_bytes = b""
        self._numpy_state: Any = None

    def __enter__(self) -> None:
        self._before = self._read()
        for name, rng_state in self._after.items():
            if self._loop_has_drawn(name, rng_state) and may_borrow_rngs():
                self._start_branch(name)
            if name in self._branched:
                GLOBAL_GENERATORS[name].set(self._after[name])
        self._has_just_resumed = False

    def __exit__(self, *_: object) -> None:
        for name, rng_state in self._read().items():
            if name in self._branched:
                self._after[name] = rng_state
                GLOBAL_GENERATORS[name].set(self._before[name])
            elif not is_same_state(rng_state, self._before[name]):
                if name not in self._after:
                    self._add_to_log(name, self._before[name])
                self._after[name] = rng_state

    def saved(self) -> dict[str, str]:
        """Encodes the generators that the dataset has drawn from, as it left them."""
        return {name: encode_rng_state(rng_state) for name, rng_state in self._after.items()}

    def carry_on(self, log: list[SavedDraw], batches: int, is_alone: bool) -> None:
        """Takes over a saved `log`, once the real generators have read its `batches` again.

        Unless the dataset `is_alone` with them, as in a worker, they are about to be put back.
        """
        now = self._read()
        self.log = list(log)
        self._after = {draw["generator"]: now[draw["generator"]] for draw in log}
        self._branched = {draw["generator"] for draw in log if draw["is_branch"] and not is_alone}
        # Before the second batch, nothing shows whether the loop draws.
        self._has_just_resumed = batches > 1

    def _loop_has_drawn(self, name: str, left_as: object) -> bool:
        return name not in self._branched and not is_same_state(self._before[name], left_as)

    def _start_branch(self, name: str) -> None:
        # After resuming, the generator may differ only because nobody restored it. The dataset
        # then goes on from the state that it left.
        if not self._has_just_resumed:
            self._after[name] = _branch_of(name, self._after[name])
        self._branched.add(name)
        self._add_to_log(name, self._after[name])

    def _add_to_log(self, name: str, rng_state: object) -> None:
        draw: SavedDraw = {
            "batch": self.batch,
            "generator": name,
            "state": encode_rng_state(rng_state),
            "is_branch": name in self._branched,
        }
        self.log.append(draw)

    def _read(self) -> dict[str, Any]:
        # NumPy is slow to give its state, and most datasets leave it as it is. A spare normal
        # number can be drawn with no change to the bytes.
        raw = numpy_bytes()
        if raw != self._numpy_bytes or self._numpy_state["has_gauss"]:
            self._numpy_bytes = raw
            self._numpy_state = np.random.get_state(legacy=False)
        torch_state = torch.default_generator.get_state()
        return {"torch": torch_state, "python": random.getstate(), "numpy": self._numpy_state}


def replay_draws(log: Iterable[SavedDraw], batch: int) -> None:
    """Sets the real generators as the dataset had them for that batch."""
    for draw in log:
        if draw["batch"] == batch:
            GLOBAL_GENERATORS[draw["generator"]].set(decode_rng_state(draw["state"]))


def _branch_of(name: str, rng_state: object) -> object:
    """Derives a new state of a global generator from the given one."""
    with rng_kept():
        GLOBAL_GENERATORS[name].set(rng_state)
        branch_rngs([0] * len(GLOBAL_GENERATORS)).restore()
        return GLOBAL_GENERATORS[name].get()
