"""Chains the stages. Trials, pinned loaders, live loaders and watched ones all come from here."""

from collections.abc import Callable

from loadtune.pipeline.device import CopyStream, ToDevice
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.stage import Stage
from loadtune.pipeline.switching import Switch, SwitchingTransport
from loadtune.pipeline.transport import PersistentReader, Timeouts, Transport


def build(
    keys: Keys,
    plan: Plan | Switch,
    timeouts: Timeouts | None = None,
    kept: PersistentReader | None = None,
    meter: Callable[[Stage], Stage] | None = None,
    stream: CopyStream | None = None,
) -> Stage:
    """One epoch, with its readers started."""
    stage: Stage
    terms = timeouts or Timeouts(), kept or PersistentReader()
    if isinstance(plan, Switch):
        stage = SwitchingTransport(keys, plan, *terms)
    else:
        (stage := Transport(keys, plan, *terms)).start()
    return stages_after(stage, meter, stream)


def stages_after(
    transport: Stage, meter: Callable[[Stage], Stage] | None, stream: CopyStream | None
) -> Stage:
    """`meter` goes round the transport. With a `stream`, batches move to its device."""
    stage = transport if meter is None else meter(transport)
    return stage if stream is None else ToDevice(stage, stream)
