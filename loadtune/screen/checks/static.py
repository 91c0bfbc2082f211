"""Finds the hazards that show in what a dataset holds, before anything is read."""

import contextlib
import io
import multiprocessing.connection
import multiprocessing.queues
import pickle
import queue
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from loadtune.pipeline.source import Source
from loadtune.records import units
from loadtune.records.errors import describe_error
from loadtune.records.findings import Finding, Hazard, finding
from loadtune.screen.checks.sizes import array_bytes, python_bytes
from loadtune.screen.checks.verdict import DatasetCosts, Verdict
from loadtune.state.copies import one_shot_error
from loadtune.state.graph.namespaces import Node
from loadtune.state.graph.walk import HELD, Graph
from loadtune.state.values import arrays
from loadtune.state.values.kinds import is_constant, is_used_up_by_reading
from loadtune.system import limits
from loadtune.system.process import fork
from loadtune.system.process.start_methods import why_no_children

_QUEUES = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    multiprocessing.connection.Connection,
)


def inspect(source: Source, ignore: tuple[str, ...]) -> Verdict:
    """Starts a verdict from the objects that the dataset holds. It reads no sample."""
    nodes = Graph.of(source, HELD).nodes
    verdict = Verdict(costs=DatasetCosts(python_bytes=python_bytes(nodes)))
    if blocker := why_no_children(source.method):
        verdict.hazards.append(Hazard(blocker, max_workers=0))
    one_shot = _first_path(nodes, _is_one_shot) if source.iterable else None
    connection = _first_path(nodes, _is_connection) if source.method == "fork" else None
    if one_shot:
        verdict.refusal = str(one_shot_error(one_shot))
    elif connection:
        verdict.rule_out_workers(connection_finding(f"{connection} is an open connection"))
    verdict.forkable = fork.can_isolate(source.method) and not verdict.has_hazard_beyond(ignore)
    if isinstance(source.dataset, torch.utils.data.IterDataPipe) and "not-screened" not in ignore:
        message = "A DataPipe shards itself in ways not checked here."
        verdict.stop = finding("not-screened", message, cause="datapipe")
    return verdict


def no_room_for_copy(source: Source) -> Finding | None:
    """A finding if a copy of the dataset would take over a third of the free memory."""
    nodes = Graph.of(source, HELD).nodes
    needed = array_bytes(nodes) + python_bytes(nodes)
    if needed <= limits.memory_free() / 3:
        return None
    message = f"Trials here read a copy of the dataset, and {units.size(needed)} would not fit."
    return finding("too-large-to-copy", message, bytes=needed)


def no_room_for_children() -> Finding | None:
    """A finding if too few descriptors are free for the screen's children.

    A child that could not answer would look like a crash of the dataset's.
    """
    # The forked copy, and its two workers.
    needed = limits.descriptors_needed(workers=3)
    free = limits.descriptors_free()
    if free is None or free >= needed:
        return None
    message = (
        f"The process is nearly out of file descriptors: checking the dataset needs about "
        f"{needed}, and {free} are free."
    )
    return finding("descriptor-limit", message, needed=needed, free=free)


def unsendable_keys(keys: Sequence[Any]) -> Finding | None:
    try:
        pickle.dumps(keys)
    except Exception as error:
        message = f"The sampler's keys cannot be sent to a worker: {describe_error(error)}."
        return finding("unpicklable-dataset", message)
    return None


def connection_finding(seen: str) -> Finding:
    return finding(
        "shared-connection", f"{seen}. Forked workers would share it and get each other's replies."
    )


def handles_held(source: Source) -> frozenset[tuple[str, type]]:
    """The path and type of each handle or part that the dataset holds.

    If this changes, the dataset needs screening again.
    """
    return frozenset(
        (node.path, type(node.item))
        for node in Graph.of(source, HELD).nodes
        if node.weight == 1
        and not arrays.has_arrays(node.item)
        and not is_constant(type(node.item))
    )


def _first_path(nodes: list[Node], matches: Callable[[object], bool]) -> str | None:
    return next((node.path for node in nodes if matches(node.item)), None)


def _is_connection(item: object) -> bool:
    """Whether this is a connected socket, or a database that forks must not share."""
    if isinstance(item, socket.socket):
        with contextlib.suppress(OSError):
            item.getpeername()
            return item.type == socket.SOCK_STREAM
    lmdb = sys.modules.get("lmdb")
    if lmdb is not None and isinstance(item, lmdb.Environment):
        # Its table of readers is shared, and forked readers fill it. With no lock it has none.
        with contextlib.suppress(lmdb.Error):
            return bool(item.flags()["lock"])
    sqlite = sys.modules.get("sqlite3")
    return sqlite is not None and isinstance(item, sqlite.Connection)


def _is_one_shot(item: object) -> bool:
    """Whether reading takes data out of this for good, as from a pipe or a queue."""
    if isinstance(item, io.IOBase):
        return is_used_up_by_reading(item)
    is_socket = isinstance(item, socket.socket) and _is_connection(item)
    return is_socket or isinstance(item, _QUEUES) or hasattr(type(item), "qsize")
