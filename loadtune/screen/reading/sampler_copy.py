"""A copy of the user's sampler that can be read without lasting effects."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from loadtune.pipeline.samplers import is_safe_to_read_ahead
from loadtune.records.errors import LoadtuneError
from loadtune.state.copies import disposable_copy, one_shot_error
from loadtune.state.files.policy import WritePolicy
from loadtune.state.files.threads import ThreadGuard
from loadtune.state.graph.walk import SAMPLING, Graph
from loadtune.state.restore import keep_graph, stop_lasting_changes
from loadtune.state.values.kinds import is_used_up_by_reading
from loadtune.system.process.failures import Failure
from loadtune.system.snapshot import Snapshot
from loadtune.system.torch_internals import index_sampler, share_temp_folder

_END = object()


class SamplerCopy:
    """A copy of a loader's sampler. It shares the dataset, which is restored when `stack` closes.

    If it `guards_files`, it raises WriteStopped when it is about to change one.
    """

    def __init__(self, loader: DataLoader[Any], guards_files: bool, stack: ExitStack) -> None:
        original = index_sampler(loader)
        self.sampler = stack.enter_context(disposable_copy(original, shared=[loader.dataset]))
        self._guard: AbstractContextManager[None] = nullcontext()
        _refuse_shared_iterator(original, self.sampler)
        _refuse_shared_iterator(
            getattr(original, "sampler", None), getattr(self.sampler, "sampler", None)
        )
        if is_safe_to_read_ahead(original):
            return
        snapshot = Snapshot()
        stack.callback(snapshot.restore)
        graph = Graph({"sampler": self.sampler}, SAMPLING)
        keep_graph(snapshot, graph)
        # A generator cannot be copied, so the copy shares any that the sampler holds.
        stop_lasting_changes(snapshot, graph, _refuse_effect)
        if guards_files:
            policy = WritePolicy(share_temp_folder())
            guard = ThreadGuard(policy, allows_commands=False, covers_new_threads=False)
            stack.enter_context(guard.installed())
            self._guard = guard

    def epoch(self) -> Iterator[Any]:
        """Yields the items of one epoch. Raises LoadtuneError if the sampler fails."""
        items: Iterator[Any] | None = None
        while True:
            with self._guard:
                try:
                    if items is None:
                        items = iter(self.sampler)
                    item = next(items, _END)
                except Exception as error:
                    raise Failure(error, "the sampler").as_loadtune_error() from error
            if item is _END:
                return
            # A batch sampler may fill the same list again.
            yield list(item) if type(item) is list else item


def _refuse_shared_iterator(original: object, copied: object) -> None:
    if original is copied and is_used_up_by_reading(original):
        raise one_shot_error("a sampler that is an iterator")


def _refuse_effect(effect: str) -> NoReturn:
    raise LoadtuneError(f"A trial would {effect}. Make that anew in the sampler's __iter__.")
