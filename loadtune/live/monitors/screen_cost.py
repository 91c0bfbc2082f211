"""What a screen costs a running job, and whether a change could repay that."""

from loadtune.records.config import Config
from loadtune.screen.reading.readings import READING_SECONDS, SLOW_SAMPLE_SECONDS
from loadtune.search.online import Controller
from loadtune.system.process import fork

_PASSES = 5
# Of a slow sample: three in each of three processes, and two for the breakdown.
_SLOW_READS = 11
# Rule of thumb: what the loop loses to starting a forked screen.
_FORKING_SECONDS = 0.03


def seconds(sample_seconds: float) -> float:
    """About how long a screen takes. It has a few passes, each over 4 to 34 samples."""
    if sample_seconds > SLOW_SAMPLE_SECONDS:
        return _SLOW_READS * sample_seconds
    return _PASSES * min(34 * sample_seconds, max(4 * sample_seconds, 2 * READING_SECONDS))


def crowds(controller: Controller, running: Config) -> bool:
    """Whether a screen and the job slow each other."""
    if (advisor := controller.advisor) is None:
        return True
    model = advisor.model
    parts = model.parts(running)
    used = (parts.cpu + parts.step_cpu) / model.shape(running).steady
    return model.step_fills_cores or used + 1 > controller.space.machine.cores


def weigh(
    controller: Controller, running: Config, batches_left: int, levers_wait: bool
) -> tuple[Config, bool]:
    """The settings that a screen would clear the way for, and whether they are worth it."""
    if (advisor := controller.advisor) is None:
        return controller.space.baseline, False
    space = controller.space
    costs = advisor.model.costs
    making = costs.batch_cpu + costs.batch_wait
    holds_up = not fork.can_isolate(space.machine.start_method) or crowds(controller, running)
    cost = _FORKING_SECONDS
    if holds_up:
        cost += seconds(making / (space.work.batch_size or 1))
    best, gain = controller.predicted_saving(batches_left)
    if levers_wait:
        # What the base levers would save, only the screen can tell.
        gain = max(gain, making * batches_left / 2)
    return best, controller.regret.would_bet(cost, gain)
