"""A reader's life: it is started, restarted and ended as its hooks say."""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from loadtune.pipeline.hooks import Action, ReaderHook
from loadtune.pipeline.keys import Keys, RequestQueue
from loadtune.pipeline.readers.reader import Plan, Reader, Seed
from loadtune.records.config import Config
from loadtune.system import torch_internals

# As long as the stock loader gives one worker to stop.
GRACE_SECONDS = 5.0


class RequestSource(ReaderHook):
    """Gives a reader its requests. This one gives each epoch's own; a plan may have another."""

    def begin(self, reader: Reader, requests: RequestQueue) -> None:
        reader.begin(requests)

    def hand_out(self, reader: Reader, requests: RequestQueue) -> None:
        reader.hand_out()

    def has_ended(self, requests: RequestQueue) -> bool:
        """Whether the epoch is over, though the reader may have more batches to give."""
        return False

    def after_last_batch(self, reader: Reader, requests: RequestQueue) -> None:
        """Called when the loop asks for a batch of an epoch that `has_ended`."""

    def before_close(self, reader: Reader) -> None:
        """Called just before the reader is ended."""


class ReaderSession:
    """One plan's reader with its hooks, for one epoch or for several.

    `seed` is for its first reader.
    """

    def __init__(self, plan: Plan, seed: Seed) -> None:
        self.hooks = plan.reader_hooks
        sources = (hook for hook in self.hooks if isinstance(hook, RequestSource))
        self.request_source = next(sources, RequestSource())
        # None until the first has been made, and once an idle one has been ended.
        self.reader: Reader | None = None
        self.has_delivered = False
        self._plan = plan
        self._seed = seed
        self._has_begun = False
        self._idle_timer: threading.Timer | None = None

    def start_epoch(self, requests: RequestQueue) -> None:
        self._stop_idle_timer()
        self._has_begun = False
        self._act([hook.on_epoch_start(requests) for hook in self.hooks], requests)

    def release_keys(self, requests: RequestQueue) -> None:
        """Goes on with an epoch that was started while its keys were held."""
        self._act([hook.on_keys_released(requests) for hook in self.hooks], requests)

    def restart(self, requests: RequestQueue) -> None:
        """Has a new reader make all that the present one owes."""
        requests.retry()
        self._act([Action.RESTART], requests)

    def end_epoch(self, requests: RequestQueue) -> bool:
        """Returns whether the reader may wait for the next epoch."""
        seconds = min((hook.on_epoch_end(requests) for hook in self.hooks), default=math.inf)
        if 0 < seconds < math.inf:
            self._idle_timer = threading.Timer(seconds, self._close_reader, [GRACE_SECONDS])
            self._idle_timer.daemon = True
            self._idle_timer.start()
        return seconds > 0

    def close(self, grace: float) -> None:
        self._stop_idle_timer()
        self._close_reader(grace)

    def _act(self, actions: Iterable[Action], requests: RequestQueue) -> None:
        """Does what the hooks have asked for, and then gives the reader its requests."""
        action = max(actions, default=Action.CONTINUE)
        if action is Action.WAIT:
            return
        if action is Action.RESTART:
            self._close_reader(GRACE_SECONDS)
        if self.reader is None:
            self.reader = self._make_reader(requests.keys)
            self._has_begun = False
        if self._has_begun:
            self.request_source.hand_out(self.reader, requests)
            return
        self._has_begun = True
        for hook in self.hooks:
            hook.before_requests()
        self.request_source.begin(self.reader, requests)

    def _make_reader(self, keys: Keys) -> Reader:
        if self.has_delivered:
            # With the old seed, the new workers would repeat their draws.
            self._seed = keys.reader_seed()
        plan = self._plan
        try:
            for hook in self.hooks:
                plan = plan.with_fetch_hooks(*hook.on_reader_start())
            return plan.reader(plan, self._seed)
        except BaseException:
            self._tell_hooks_of_close()
            raise

    def _close_reader(self, grace: float) -> None:
        reader = self.reader
        self.reader = None
        if reader is not None:
            try:
                self.request_source.before_close(reader)
                reader.close(grace)
            finally:
                self._tell_hooks_of_close()

    def _tell_hooks_of_close(self) -> None:
        for hook in self.hooks:
            hook.on_reader_close()

    def _stop_idle_timer(self) -> None:
        timer = self._idle_timer
        self._idle_timer = None
        # The collector may drop the loader on the timer's own thread.
        if timer is not None and timer is not threading.current_thread():
            timer.cancel()
            timer.join()


class PersistentReader(torch_internals.PersistentSlot):
    """Holds a loader's persistent workers between epochs."""

    def __init__(self) -> None:
        self._held: dict[Config, ReaderSession] = {}
        # torch's own iterator, for an iterable dataset. It ends its workers when it is dropped.
        self.stock: list[Any] = []
        self._pid = os.getpid()

    def take(self, config: Config) -> ReaderSession | None:
        """Hands over the session that runs `config`, and ends any other."""
        session = self._held.pop(config, None)
        self.clear()
        return session

    def put(self, config: Config, session: ReaderSession) -> None:
        self.clear()
        self._held[config] = session

    def clear(self) -> None:
        self.stock.clear()
        if self._held and self._pid == os.getpid():
            _, session = self._held.popitem()
            session.close(GRACE_SECONDS)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then multiprocessing has ended the workers, and modules may be gone.
        if not is_exiting():
            self.clear()
