"""Keeps a step from waiting for other ranks, which take different numbers of steps in a trial."""

import gc
import re
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from loadtune.records.errors import LoadtuneError
from loadtune.system.model.step_threads import runs_step_of
from loadtune.system.snapshot import Snapshot

# Left out, these leave the rank's own values in place, which are of the right shape and size.
_SKIPPED = ("allreduce", "allreduce_coalesced", "reduce", "barrier", "broadcast")
_COMMUNICATION = re.compile(r"reduce|barrier|broadcast|gath|scatter|all_?to_?all|send|recv")


class _SkippedWork:
    """Stands in for the work of a collective that was left out."""

    def __init__(self, tensors: Any) -> None:
        self._tensors = tensors

    def wait(self, *_: object, **__: object) -> bool:
        return True

    is_completed = wait

    def get_future(self) -> torch.futures.Future[Any]:
        future = torch.futures.Future[Any]()
        future.set_result(self._tensors)
        return future


def wrappers_of(tensors: Iterable[torch.Tensor]) -> list[DistributedDataParallel]:
    """Finds the DDP wrappers that hold any of `tensors`: the user may pass only the inner model."""
    own = set(map(id, tensors))
    wrappers = (
        each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)
    )
    # One whose constructor raised has no reducer.
    whole = (wrapper for wrapper in wrappers if hasattr(wrapper, "reducer"))
    return [wrapper for wrapper in whole if own & set(map(id, wrapper.parameters()))]


def refuse_static_graph(wrappers: list[DistributedDataParallel]) -> None:
    if any(wrapper.static_graph for wrapper in wrappers):
        raise LoadtuneError(
            "DistributedDataParallel(static_graph=True) learns from the first steps, and would "
            "learn the probe's. Call autotune before you wrap the model, or train with "
            "loadtune.DataLoader. Nothing was changed."
        )


def keep_to_this_rank(wrappers: list[DistributedDataParallel], snapshot: Snapshot) -> None:
    """Until `snapshot` is restored, the step's collectives are left out, or refused."""
    for wrapper in wrappers:
        snapshot.keep(vars(wrapper))
        vars(wrapper)["forward"] = wrapper.module
    group = torch.distributed.ProcessGroup
    for name, method in list(vars(group).items()):
        if _COMMUNICATION.search(name) and not name.startswith("__"):
            snapshot.on_restore(setattr, group, name, method)
            setattr(group, name, _stand_in(name, getattr(group, name)))


def _stand_in(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()

    def call(group: "torch.distributed.ProcessGroup", *args: Any, **kwargs: Any) -> Any:
        if not runs_step_of(thread) or group.size() == 1:
            return real(group, *args, **kwargs)
        tensors = args[0] if args and isinstance(args[0], list) else args[:1]
        # Whole numbers may be the sizes of what is to follow.
        sends_sizes = name == "broadcast" and not all(t.is_floating_point() for t in tensors)
        if name in _SKIPPED and not sends_sizes:
            return _SkippedWork(tensors)
        raise LoadtuneError(
            f"The step needs other ranks' data ({name.strip('_')}), and ranks take different "
            "numbers of steps while tuning. Leave that exchange out of the step that you pass, or "
            "train with loadtune.DataLoader. Nothing was changed."
        )

    return call
