"""`persistent_workers`: workers outlive the epoch, with the dataset as it was when they began."""

from dataclasses import replace

from loadtune.levers.lever import BatchCosts, Config, CostModel, Lever, Plan, Space


class PersistentWorkers(Lever):
    """Keeps workers between epochs, so that their start-up is paid once."""

    field = "persistent_workers"
    distance = 0.15
    hint = "persistent-would-help"

    def install(self, plan: Plan) -> Plan:
        return replace(plan, keeps_reader=True)

    def values(self, base: Config, space: Space) -> list[bool]:
        could_pay = space.work.epoch_count > 1 or space.baseline.persistent_workers
        return [True] if base.num_workers and could_pay else []

    def permits(self, config: Config, space: Space) -> bool:
        # A user's persistent workers may keep state, or be dear to set up in ways no trial shows.
        drops = (
            space.baseline.persistent_workers
            and config.num_workers
            and not config.persistent_workers
        )
        return not drops or any(h.harmful and self.field in h.rules_out for h in space.hazards)

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        return parts._replace(persists=True)
