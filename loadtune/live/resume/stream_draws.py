"""Keeps a stream's draws from the global generators repeatable, whatever the loop draws."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from loadtune.live.resume.sampler_state import GLOBALS, from_text, to_text
from loadtune.records.loader_state import SavedDraw
from loadtune.system.rng import branch_rngs, may_borrow_rngs, rng_kept
from loadtune.system.snapshot import is_same_state
from loadtune.system.twisters import numpy_bytes

# Counted among a pass's batches, this is the call of `iter`.
OPENING = -1


class StreamDraws:
    """Goes round the making of each batch, whose number is set in `batch`.

    The stream draws from the real generators, as under torch's loader, until the loop draws from
    one of the same between two batches. From then on the stream has a branch of that one. So a
    pass can be read again from at most two states of each generator, which are kept in `log`.
    """

    def __init__(self) -> None:
        self.batch = OPENING
        self.log: list[SavedDraw] = []
        # The generators that the stream has drawn from, as it left them.
        self._left: dict[str, Any] = {}
        self._branched: set[str] = set()
        self._has_resumed = False
        self._numpy: tuple[bytes, Any] = b"", None

    def __enter__(self) -> None:
        self._before = self._read()
        for name, left in self._left.items():
            is_shared = name not in self._branched and not is_same_state(self._before[name], left)
            if is_shared and may_borrow_rngs():
                # After resuming, the generator may only not have been restored.
                self._left[name] = left if self._has_resumed else _branch_of(name, left)
                self._branched.add(name)
                self._note(name, self._left[name])
            if name in self._branched:
                GLOBALS[name].set(self._left[name])
        self._has_resumed = False

    def __exit__(self, *_: object) -> None:
        for name, state in self._read().items():
            if name in self._branched:
                self._left[name] = state
                GLOBALS[name].set(self._before[name])
            elif not is_same_state(state, self._before[name]):
                if name not in self._left:
                    self._note(name, self._before[name])
                self._left[name] = state

    def saved(self) -> dict[str, str]:
        return {name: to_text(state) for name, state in self._left.items()}

    def carry_on(self, log: list[SavedDraw], batches: int, is_alone: bool) -> None:
        """The real generators have been used to read `batches` again. Unless the stream
        `is_alone` with them, they are about to be put back."""
        now = self._read()
        self.log = list(log)
        self._left = {draw["generator"]: now[draw["generator"]] for draw in log}
        self._branched = {draw["generator"] for draw in log if draw["is_branch"] and not is_alone}
        # Before the second batch, nothing shows whether the loop draws.
        self._has_resumed = batches > 1

    def _note(self, name: str, state: Any) -> None:
        is_branch = name in self._branched
        self.log.append(
            {
                "batch": self.batch,
                "generator": name,
                "state": to_text(state),
                "is_branch": is_branch,
            }
        )

    def _read(self) -> dict[str, Any]:
        # NumPy is slow to give its state, and most streams leave it as it is. A spare normal number
        # can be drawn with no change to the bytes.
        if (raw := numpy_bytes()) != self._numpy[0] or self._numpy[1]["has_gauss"]:
            self._numpy = raw, np.random.get_state(legacy=False)
        torch_state = torch.default_generator.get_state()
        return {"torch": torch_state, "python": random.getstate(), "numpy": self._numpy[1]}


def replay_draws(log: Iterable[SavedDraw], batch: int) -> None:
    """Sets the real generators as the stream had them for that batch."""
    for draw in log:
        if draw["batch"] == batch:
            GLOBALS[draw["generator"]].set(from_text(draw["state"]))


def _branch_of(name: str, state: Any) -> Any:
    with rng_kept():
        GLOBALS[name].set(state)
        branch_rngs([0] * len(GLOBALS)).restore()
        return GLOBALS[name].get()
