"""`compile`: the step runs under `torch.compile`. `Result.apply(model)` installs it."""

from dataclasses import replace

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Space
from loadtune.records.findings import Finding, finding
from loadtune.records.units import count, percent, seconds
from loadtune.search.model.statistics import TIE

# Even a model of two layers takes longer than this to compile from cold.
LEAST_COMPILE_SECONDS = 10.0


class Compile(Lever):
    """Makes the step faster, for a compile time that the job has to repay."""

    field = "compile"
    distance = 0.15
    failures = ("gpu-memory",)
    helps_step_bound = True

    def fits(self, job: Job) -> bool:
        # It is offered only once a probe has compiled the model, and found the same output.
        return False

    def permits(self, config: Config, space: Space) -> bool:
        # It may go only with the settings under which it was timed.
        return not config.compile or space.facts.compiled_with.items() <= vars(config).items()

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        timed = model.compilation
        assert timed is not None
        step = parts.step * timed.compiled_step / max(timed.eager_step, 1e-12)
        return parts._replace(
            step=step, busy=timed.compiled_busy, setup=parts.setup + timed.seconds
        )


def why_compile_cannot_pay(
    space: Space, model: CostModel, least: float = LEAST_COMPILE_SECONDS
) -> Finding | None:
    """The finding for a job that could not repay `least` seconds of compiling, if it is one."""
    costs = model.costs
    stepping = (costs.step or 0.0) * space.work.total_batches
    if stepping < least:
        steps = least // max(costs.step or 0.0, 1e-9) + 1
        message = (
            f"torch.compile was not timed: the job's steps take {seconds(stepping)} in all, and "
            f"compiling usually takes over {least:.0f} s. It cannot pay before "
            f"{count(steps, 'step')}."
        )
        return finding("compile-skipped", message, steps=steps)
    now, at_best = with_and_without_the_step(space, model)
    if now - at_best < max(TIE * now, least):
        message = (
            "torch.compile was not timed: the loader could not feed a faster step. Even a step "
            f"that took no time is predicted to save only {percent(max(0.0, 1 - at_best / now))}."
        )
        return finding("compile-skipped", message)
    return None


def with_and_without_the_step(space: Space, model: CostModel) -> tuple[float, float]:
    """Predicts the job's seconds under the best settings: as it is, and with a free step."""
    free = CostModel(replace(model.costs, step=0.0, step_cpu=0.0), space)
    now, at_best = (min(map(m.predict, space.allowed()), default=1.0) for m in (model, free))
    return now, at_best
