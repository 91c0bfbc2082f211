"""`compile_mode`: the compiled step is replayed as CUDA graphs."""

from loadtune.levers.lever import BatchCosts, Config, CostModel, Job, Lever, Space
from loadtune.records.config import COMPILE_MODES
from loadtune.records.record import Costs, Work

# On an H200, the plain backend took 1 to 3 s to set up and gave 2.0 to 2.3 times. The other mode
# took 9 to 19 s and gave 2.1 to 2.9 times, which repays the difference in this much stepping.
_REPAYS_INDUCTOR_SECONDS = 180.0
LEAST_GRAPH_SECONDS = 1.0


class CompileMode(Lever):
    """Compiles to CUDA graphs, so that the host launches one in place of hundreds of kernels."""

    field = "compile_mode"

    def fits(self, job: Job) -> bool:
        # Like `compile`, it is offered by the probe that has tried it.
        return False

    def values(self, base: Config, space: Space) -> list[str]:
        return [space.facts.compiled_with[self.field]] if base.compile else []

    def predict(self, parts: BatchCosts, config: Config, model: CostModel) -> BatchCosts:
        # The compiled step was timed in this mode already.
        return parts


def mode_for(costs: Costs, work: Work) -> str | None:
    """The mode to compile in. Only a step that leaves the GPU waiting for launches gets one."""
    if not costs.is_launch_bound:
        return None
    return COMPILE_MODES[(costs.step or 0.0) * work.total_batches > _REPAYS_INDUCTOR_SECONDS]
