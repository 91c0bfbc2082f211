"""`channels_last`: convolutions keep channels innermost. `Result.apply(model)` installs it."""

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever


class ChannelsLast(Lever):
    """Stores weights channels last, which spares tensor cores and most CPU kernels a transpose."""

    field = "channels_last"
    distance = 0.15
    helps_step_bound = True
    hint = "layout-would-help"

    def fits(self, job: Job) -> bool:
        # It is offered only once a probe has timed it, and found the same output.
        return False

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        timed = model.layout
        assert timed is not None
        step = parts.step * timed.step / max(timed.plain_step, 1e-12)
        return parts._replace(step=step, busy=timed.busy, setup=parts.setup + timed.seconds)
