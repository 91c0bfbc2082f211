"""`prefetch_factor`: how many batches each worker makes ahead."""

from loadtune.levers.lever import BatchCosts, CostModel, Lever, Space
from loadtune.records.config import DEFAULT_PREFETCH, Config, batches_in_flight


class PrefetchFactor(Lever):
    """Sets the queue's depth. A deep one hides slow batches, and a shallow one saves memory."""

    field = "prefetch_factor"
    distance = 0.5

    def values(self, base: Config, space: Space) -> list[int]:
        if space.over_limit(base):
            return [1]
        return [d for d in (4, 8) if 0 < base.num_workers * d // 2 < space.work.batches]

    def is_worth_trying(self, config: Config, model: CostModel) -> bool:
        return model.spread.is_uneven or (config.prefetch_factor or 0) <= DEFAULT_PREFETCH

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        share = model.spread.slow_share
        seconds = model.spread.slow_seconds
        depth = batches_in_flight(config)
        return parts._replace(in_flight=depth, slow_share=share, slow_seconds=seconds)
