"""The reader that goes on to the next epoch's first batches, by a guess that is then checked."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.readers.reader import MakeReader, Plan, Reader, Seed
from loadtune.records.config import batches_in_flight
from loadtune.state.graph.walk import Graph
from loadtune.state.watch import StateWatch


class _GuessingRequests(Iterator[Request]):
    """An epoch's requests, and then those that are guessed for the next."""

    def __init__(self, plan: Plan) -> None:
        # None while the reader is to be given nothing.
        self.real: RequestQueue | None = None
        self.sent: list[Request] = []
        # The global generator's state, when the epoch's order had been drawn.
        self.rng_state: bytes | None = None
        self._plan = plan
        self._depth = batches_in_flight(plan.config) or 2 * plan.config.threads
        self._unsent: deque[Request] | None = None
        self._watch: StateWatch | None = None

    def follow(self, real: RequestQueue | None) -> None:
        """Forgets all guesses, and goes on with `real`."""
        self.real = real
        self.sent = []
        self.rng_state = None
        self._unsent = None

    def __next__(self) -> Request:
        real = self.real
        if real is None or real.keys.is_held:
            raise StopIteration
        request = next(real, None)
        forecast = real.keys.forecast
        if forecast is not None and self.rng_state is None:
            self.rng_state = forecast.rng_state()
        if request is not None:
            return request
        if real.reserved:
            # It is at its limit, and a guess must not overtake what it still holds.
            raise StopIteration
        if forecast is not None and self._unsent is None and not forecast.is_late:
            forecast.is_late = forecast.rng_state() != self.rng_state
            if not forecast.is_late:
                self.guess()
        if not self._unsent:
            raise StopIteration
        self.sent.append(self._unsent.popleft())
        return self.sent[-1]

    def guess(self) -> None:
        """Guesses the next epoch's requests, once this epoch has none left."""
        if self.real is None or self._unsent is not None:
            return
        keys = self.real.keys
        if keys.forecast is None or keys.peek() is not None:
            return
        self._unsent = deque(keys.forecast.guess(self._depth))
        if self._unsent and (self._watch is None or self._watch.changes()):
            self._watch = StateWatch(Graph.of(self._plan.source), has_modes=False)

    def are_confirmed_by(self, requests: RequestQueue) -> bool:
        """Whether the guesses were right. If so, they are now outstanding in `requests`."""
        if self._watch is not None and self._watch.changes():
            return False
        # Threads cannot be seeded.
        any_seed = self._plan.config.threads > 0
        for guess in self.sent:
            request = requests.take()
            if request is None or not _is_same(guess, request, any_seed):
                requests.retry()
                return False
        return True


def _is_same(guess: Request, request: Request, any_seed: bool) -> bool:
    # Keys may be tensors, which `==` does not reduce to one answer.
    is_alike = guess.number == request.number and repr(guess.keys) == repr(request.keys)
    # Workers that have outlived an epoch pass over the repeats that depend on their set-up.
    is_repeat = any(repeat.fingerprint is None for repeat in request.repeats)
    return is_alike and (any_seed or (guess.seed == request.seed and not is_repeat))


class NextEpochPrefetcher(Reader):
    """Gives an inner reader one endless epoch, which it restarts only to drop wrong guesses."""

    def __init__(self, make: MakeReader, plan: Plan, seed: Seed) -> None:
        self._inner = make(plan, seed)
        self._guesses = _GuessingRequests(plan)
        self._has_threads = plan.config.threads > 0
        self._has_finished_epoch = False

    def begin(self, requests: Iterator[Request]) -> None:
        assert isinstance(requests, RequestQueue)
        self._queue = requests
        if not self._has_finished_epoch:
            self._drop_guesses()
        self._has_finished_epoch = False
        if not requests.keys.is_held:
            self.hand_out()

    def hand_out(self) -> None:
        guesses = self._guesses
        if guesses.real is not self._queue:
            self._check_guesses()
            guesses.follow(self._queue)
        self._inner.hand_out()

    def take(self, seconds: float) -> Any:
        if self._queue.outstanding:
            return self._inner.take(seconds)
        if not self._has_finished_epoch:
            self._has_finished_epoch = True
            self._guess_again_if_needed()
        raise StopIteration

    def is_ready(self) -> bool:
        return bool(self._queue.outstanding) and self._inner.is_ready()

    def close(self, grace: float = 0.0) -> None:
        self._inner.cancel()
        self._inner.close(grace)

    def _check_guesses(self) -> None:
        if not self._guesses.sent:
            return
        forecast = self._queue.keys.forecast
        is_hit = self._guesses.are_confirmed_by(self._queue)
        if forecast is not None:
            forecast.note(is_hit)
        if not is_hit:
            self._drop_guesses()

    def _guess_again_if_needed(self) -> None:
        """At an epoch's end, guesses anew if the loop has drawn from the generator meanwhile."""
        guesses = self._guesses
        forecast = self._queue.keys.forecast
        if forecast is None:
            return
        if guesses.sent and forecast.rng_state() != guesses.rng_state:
            forecast.is_late = True
            self._drop_guesses()
            guesses.follow(self._queue)
        # Threads that draw would race the loop for the next epoch's seed.
        if forecast.is_late and not self._has_threads:
            guesses.guess()
            self._inner.hand_out()

    def _drop_guesses(self) -> None:
        self._guesses.follow(None)
        self._inner.restart(self._guesses)
        self.pids = self._inner.pids
