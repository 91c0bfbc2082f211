"""Chains the stages, for a trial and for a loader alike."""

from collections.abc import Callable

from loadtune.pipeline.device import CopyStream, ToDevice
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.readers.session import PersistentReader
from loadtune.pipeline.stage import Stage
from loadtune.pipeline.transport import Timeouts, Transport

# Puts a meter round a stage.
AddMeter = Callable[[Stage], Stage]


def build(
    keys: Keys,
    plan: Plan,
    timeouts: Timeouts,
    meter: AddMeter | None = None,
    stream: CopyStream | None = None,
) -> Stage:
    """One epoch under one plan, with its reader started."""
    transport = Transport(keys, plan, timeouts, PersistentReader())
    transport.start()
    return stages_after(transport, meter, stream)


def stages_after(transport: Stage, meter: AddMeter | None, stream: CopyStream | None) -> Stage:
    """Adds the stages that follow a transport: the meter, and then the copy to the device."""
    stage = transport if meter is None else meter(transport)
    return stage if stream is None else ToDevice(stage, stream)
