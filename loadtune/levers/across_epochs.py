"""`across_epochs`: readers go on to the next epoch's first batches, by a guess that is checked."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Plan, Savings, Space
from loadtune.pipeline.keys import Request, RequestQueue
from loadtune.pipeline.readers import MakeReader, ReaderWrapper
from loadtune.pipeline.source import Halting
from loadtune.records.config import DEFAULT_PREFETCH, batches_in_flight
from loadtune.records.findings import Finding
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.watch import StateWatch
from loadtune.system.process.workers import SharedFlag
from loadtune.system.snapshot import is_generator

# What holds values that another process can change, out of any watch's sight.
_SHARING = ("multiprocessing", "ctypes", "_ctypes", "mmap")


class AcrossEpochs(Lever):
    """The loop no longer waits for a whole batch to be made at the start of each epoch."""

    field = "across_epochs"
    distance = 0.15
    is_standing = True

    def why_not(self, job: Job) -> str | None:
        if job.source.iterable or not job.is_foreseeable:
            return "only the order of torch's own samplers can be guessed"
        if not job.source.in_order:
            return "with in_order=False, the next epoch's batches could overtake this one's"
        for node in Graph.of(job.source, HELD).nodes:
            path = node.path
            item = node.item
            if is_generator(item):
                return f"a wrong guess would use up draws from {path}"
            if any(str(k.__module__).startswith(_SHARING) for k in type(item).__mro__):
                return f"the loop may change {path} between epochs"
        return None

    def why_not_with(self, config: Config, savings: Savings) -> str | None:
        outlast = config.persistent_workers or config.threads
        return None if outlast else "it needs persistent workers, or threads"

    def values(self, base: Config, space: Space) -> list[bool]:
        is_usual = base.prefetch_factor in (None, DEFAULT_PREFETCH) and space.work.epoch_count > 1
        return [True] if is_usual and not self.why_not_with(base, Savings()) else []

    def objection(self, config: Config, space: Space, headroom: float) -> Finding | None:
        return space.stateful_finding()

    def install(self, plan: Plan) -> Plan:
        return replace(plan, reader=partial(_Ahead, plan.reader), keeps_reader=True)

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        return parts._replace(overlaps=True, persists=True)


class _Endless(RequestQueue):
    """An epoch's requests, and then those that are guessed for the next."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._depth = batches_in_flight(plan.config) or 2 * plan.config.threads
        self._watch: StateWatch | None = None
        self.real: RequestQueue | None = None
        self.forget()

    def forget(self) -> None:
        self.sent: list[Request] = []
        self._unsent: deque[Request] | None = None
        # The global generator, when the epoch's order had been drawn.
        self.stream: bytes | None = None

    def __next__(self) -> Request:
        if self.real is None or (keys := self.real.keys).is_held:
            raise StopIteration
        request = next(self.real, None)
        forecast = keys.forecast
        if forecast is not None and self.stream is None:
            self.stream = forecast.stream()
        if request is not None:
            return request
        if forecast is not None and self._unsent is None and not forecast.is_late:
            forecast.is_late = forecast.stream() != self.stream
            if not forecast.is_late:
                self.guess()
        if not self._unsent:
            raise StopIteration
        self.sent.append(self._unsent.popleft())
        return self.sent[-1]

    def guess(self) -> None:
        keys = self.real and self.real.keys
        if self._unsent is None and keys and keys.forecast and keys.peek() is None:
            self._unsent = deque(keys.forecast.guess(self._depth))
            if self._unsent and (self._watch is None or self._watch.changes()):
                self._watch = StateWatch(Graph.of(self._plan.source), has_modes=False)

    def is_borne_out_by(self, feed: RequestQueue) -> bool:
        """If so, the guesses are now outstanding there."""
        if self._watch is not None and self._watch.changes():
            return False
        for guess in self.sent:
            request = next(feed, None)
            # Threads cannot be seeded.
            if request is None or not _is_same(guess, request, bool(self._plan.config.threads)):
                feed.give_back()
                feed.is_cut = False
                return False
        return True


def _is_same(guess: Request, request: Request, any_seed: bool) -> bool:
    # Keys may be tensors, which `==` does not reduce to one answer.
    is_alike = guess.number == request.number and repr(guess.keys) == repr(request.keys)
    # Workers that have outlived an epoch pass over the repeats that depend on their set-up.
    is_repeat = any(repeat.fingerprint is None for repeat in request.repeats)
    return is_alike and (any_seed or (guess.seed == request.seed and not is_repeat))


class _Ahead(ReaderWrapper):
    """Its inner reader sees one endless epoch, and begins anew only to drop what it has made."""

    def __init__(self, make: MakeReader, plan: Plan, seed: Any) -> None:
        self._halted = SharedFlag(plan.source.method)
        self._endless = _Endless(plan)
        self._has_threads = bool(plan.config.threads)
        if plan.config.num_workers:
            plan = replace(plan, source=Halting(**vars(plan.source), halted=self._halted))
        self.inner = make(plan, seed)
        self._is_at_rest = False

    def begin(self, feed: RequestQueue) -> None:
        self._feed = feed
        if not self._is_at_rest:
            self._restart()
        self._is_at_rest = False
        if not feed.keys.is_held:
            self.hand_out()

    def hand_out(self) -> None:
        endless = self._endless
        forecast = self._feed.keys.forecast
        if endless.sent:
            is_hit = endless.is_borne_out_by(self._feed)
            if forecast is not None:
                forecast.note(is_hit)
            if not is_hit:
                self._restart()
        endless.forget()
        endless.real = self._feed
        self.inner.hand_out()

    def take(self, seconds: float) -> Any:
        if self._feed.outstanding:
            return self.inner.take(seconds)
        if not self._is_at_rest:
            self._is_at_rest = True
            self._guess_again_if_needed()
        raise StopIteration

    def is_ready(self) -> bool:
        return bool(self._feed.outstanding) and self.inner.is_ready()

    def close(self, grace: float = 0.0) -> None:
        self._halted.set()
        super().close(grace)

    def _guess_again_if_needed(self) -> None:
        endless = self._endless
        forecast = self._feed.keys.forecast
        if forecast is None:
            return
        if endless.sent and forecast.stream() != endless.stream:
            forecast.is_late = True
            self._restart()
            endless.real = self._feed
        # Threads that draw would race the loop for the next epoch's seed.
        if forecast.is_late and not self._has_threads:
            endless.guess()
            self.inner.hand_out()

    def _restart(self) -> None:
        self._endless.forget()
        self._endless.real = None
        self._halted.set()
        try:
            super().begin(self._endless)
        finally:
            self._halted.clear()
