"""`persistent_workers`: workers outlive the epoch, with the dataset as it was when they began."""

from dataclasses import replace

from loadtune.levers.lever import Config, CostModel, Lever, Parts, Plan, Space


class PersistentWorkers(Lever):
    """Start-up is paid once, and not each epoch."""

    field = "persistent_workers"
    distance = 0.15
    hint = "persistent-would-help"

    def install(self, plan: Plan) -> Plan:
        return replace(plan, keeps_reader=True)

    def values(self, base: Config, space: Space) -> list[bool]:
        could_pay = space.work.epoch_count > 1 or space.baseline.persistent_workers
        return [True] if base.num_workers and could_pay else []

    def predict(self, parts: Parts, config: Config, model: CostModel) -> Parts:
        return parts._replace(persists=True)
