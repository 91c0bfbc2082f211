"""Has a reader go on to the next epoch's first batches, by a guess that is then checked."""

from collections import deque

from loadtune.pipeline.keys import Keys, Request, RequestQueue
from loadtune.pipeline.readers.reader import Reader
from loadtune.pipeline.readers.session import RequestSource
from loadtune.pipeline.source import Source
from loadtune.records.config import Config, batches_in_flight
from loadtune.state.graph.walk import Graph
from loadtune.state.watch import StateWatch


class NextEpochPrefetcher(RequestSource):
    """Gives its reader one endless epoch: the real requests, and then guesses for the next epoch.

    The reader is restarted only to drop what it has made from wrong guesses.
    """

    def __init__(self, source: Source, config: Config) -> None:
        self._source = source
        self._has_threads = config.threads > 0
        self._depth = batches_in_flight(config) or 2 * config.threads
        # The epoch whose requests the reader takes. With None, it is given nothing.
        self._requests: RequestQueue | None = None
        self._has_finished_epoch = False
        # The global generator's state, when that epoch's order had been drawn.
        self._rng_state: bytes | None = None
        # The guesses: those that the reader has had, and the rest once they have been made.
        self._sent: list[Request] = []
        self._unsent: deque[Request] | None = None
        self._watch: StateWatch | None = None

    def begin(self, reader: Reader, requests: RequestQueue) -> None:
        if not self._has_finished_epoch:
            self._drop_guesses(reader)
        self._has_finished_epoch = False
        if not requests.keys.is_held:
            self.hand_out(reader, requests)

    def hand_out(self, reader: Reader, requests: RequestQueue) -> None:
        if requests is not self._requests:
            if self._sent:
                self._check_guesses(reader, requests)
            self._follow(requests)
        reader.hand_out()

    def has_ended(self, requests: RequestQueue) -> bool:
        return not requests.outstanding

    def after_last_batch(self, reader: Reader, requests: RequestQueue) -> None:
        """Guesses anew if the loop has drawn from the global generator during the epoch."""
        forecast = requests.keys.forecast
        was_finished = self._has_finished_epoch
        self._has_finished_epoch = True
        if forecast is None or was_finished:
            return
        if self._sent and forecast.rng_state() != self._rng_state:
            forecast.is_late = True
            self._drop_guesses(reader)
            self._follow(requests)
        # Threads that draw would race the loop for the next epoch's seed.
        if forecast.is_late and not self._has_threads:
            self._guess(requests.keys)
            reader.hand_out()

    def before_close(self, reader: Reader) -> None:
        # Even workers that the user asked for have batches in hand that the user did not.
        reader.cancel()
        self._has_finished_epoch = False

    def __iter__(self) -> "NextEpochPrefetcher":
        return self

    def __next__(self) -> Request:
        requests = self._requests
        if requests is None or requests.keys.is_held:
            raise StopIteration
        request = next(requests, None)
        forecast = requests.keys.forecast
        if forecast is not None and self._rng_state is None:
            self._rng_state = forecast.rng_state()
        if request is not None:
            return request
        if forecast is not None and self._unsent is None and not forecast.is_late:
            forecast.is_late = forecast.rng_state() != self._rng_state
            if not forecast.is_late:
                self._guess(requests.keys)
        if not self._unsent:
            raise StopIteration
        self._sent.append(self._unsent.popleft())
        return self._sent[-1]

    def _follow(self, requests: RequestQueue | None) -> None:
        """Forgets all guesses, and goes on with `requests`."""
        self._requests = requests
        self._rng_state = None
        self._sent = []
        self._unsent = None

    def _drop_guesses(self, reader: Reader) -> None:
        self._follow(None)
        reader.restart(self)

    def _guess(self, keys: Keys) -> None:
        """Guesses the next epoch's requests, once `keys` has none left."""
        if self._unsent is not None or keys.forecast is None or keys.peek() is not None:
            return
        self._unsent = deque(keys.forecast.guess(self._depth))
        if self._unsent and (self._watch is None or self._watch.changes()):
            self._watch = StateWatch(Graph.of(self._source), has_modes=False)

    def _check_guesses(self, reader: Reader, requests: RequestQueue) -> None:
        """Makes the guesses outstanding in `requests` if they were right, and else drops them."""
        is_unchanged = self._watch is None or not self._watch.changes()
        is_hit = is_unchanged and all(self._is_next(guess, requests) for guess in self._sent)
        if requests.keys.forecast is not None:
            requests.keys.forecast.note(is_hit)
        if not is_hit:
            requests.retry()
            self._drop_guesses(reader)

    def _is_next(self, guess: Request, requests: RequestQueue) -> bool:
        """Takes the next request, and returns whether it is the same as `guess`."""
        request = requests.take()
        # Keys may be tensors, which `==` does not reduce to one answer.
        if request is None or (guess.number, repr(guess.keys)) != (
            request.number,
            repr(request.keys),
        ):
            return False
        # Workers that have outlived an epoch pass over the repeats that depend on their set-up.
        is_repeat = any(repeat.fingerprint is None for repeat in request.repeats)
        # Threads cannot be seeded.
        return self._has_threads or (guess.seed == request.seed and not is_repeat)
