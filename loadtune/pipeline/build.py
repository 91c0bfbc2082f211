"""Chains the stages. Trials, pinned loaders, live loaders and watched ones all come from here."""

from collections.abc import Callable

from loadtune.pipeline.device import CopyStream, ToDevice
from loadtune.pipeline.keys import Keys
from loadtune.pipeline.readers import Plan
from loadtune.pipeline.stage import Stage
from loadtune.pipeline.switching import Switch, SwitchingTransport
from loadtune.pipeline.transport import Patience, PersistentReader, Transport


def build(
    keys: Keys | Stage,
    plan: Plan | Switch | None,
    patience: Patience | None = None,
    kept: PersistentReader | None = None,
    meter: Callable[[Stage], Stage] | None = None,
    stream: CopyStream | None = None,
) -> Stage:
    """One epoch, with its readers started. In place of `keys`, it takes a transport.
    `meter` goes round the transport. With a `stream`, batches move to its device.
    """
    stage: Stage
    if isinstance(keys, Keys):
        assert plan is not None
        terms = patience or Patience(), kept or PersistentReader()
        if isinstance(plan, Switch):
            stage = SwitchingTransport(keys, plan, *terms)
        else:
            (stage := Transport(keys, plan, *terms)).start()
    else:
        stage = keys
    stage = stage if meter is None else meter(stage)
    return stage if stream is None else ToDevice(stage, stream)
