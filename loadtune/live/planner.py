"""Makes a real job's plans, with guards wherever reading is not where the user had it."""

from dataclasses import replace
from functools import partial

from loadtune.levers.decode_cache import cache_in
from loadtune.live.dataset_memo import memo_of
from loadtune.live.environment import LiveEnvironment
from loadtune.live.guards.context import GuardContext
from loadtune.live.guards.descriptors import DescriptorGuard
from loadtune.live.guards.dropped import DroppedWorkersGuard
from loadtune.live.guards.isolation import WorkerIsolation
from loadtune.live.guards.same_seed import SameSeedWarning
from loadtune.live.guards.shared_state import SharedStateGuard
from loadtune.live.guards.threads import ThreadStateGuard
from loadtune.live.options import Options
from loadtune.live.transform_seeds import TransformSeeding
from loadtune.pipeline.channels.channel import SMALL_BYTES, Channel
from loadtune.pipeline.readers.reader import Plan
from loadtune.pipeline.resources import LoaderResources
from loadtune.pipeline.seeding import SAME_SEED
from loadtune.pipeline.source import Source
from loadtune.records.config import Config, readers
from loadtune.screen.tensors import plain_tensors
from loadtune.search.space import Space
from loadtune.state.modes import Modes


class Planner:
    """Makes one loader's plans. `asked` holds the user's own settings."""

    def __init__(
        self,
        environment: LiveEnvironment,
        options: Options,
        asked: Config,
        resources: LoaderResources,
    ) -> None:
        self.resources = resources
        self.context = GuardContext(resources.events, options.ignore, asked)
        # Where batches are pinned for. A tuner fills it in once it has seen the loop use a GPU.
        self.device = options.device
        # Set for a loader that is timed. It says which levers are on beneath any workers.
        self.space: Space | None = None
        self._environment = environment
        self._epoch_modes = Modes()

    def epoch_begins(self) -> None:
        """Called at `iter()`, which is when the user's own workers would be forked."""
        self._epoch_modes = Modes.now()

    def plan(self, source: Source, config: Config, fallback: Config) -> Plan:
        plan = self._plan_levers(source, config).with_fetch_hooks(TransformSeeding())
        if 0 < config.num_workers <= self.context.asked.num_workers:
            return self._for_own_workers(plan)
        leaves_process = self.context.watches_state and not readers(fallback)
        if config.num_workers:
            return self._for_added_workers(plan, leaves_process)
        if config.threads and leaves_process:
            return plan.with_reader_hooks(ThreadStateGuard(self.context, source))
        if fallback.num_workers and not config.threads:
            return self._for_dropped_workers(plan)
        return plan

    def _plan_levers(self, source: Source, config: Config) -> Plan:
        as_run = config if self.space is None else self.space.as_run(config)
        plan = self._environment.plan(source, self.device, as_run, self.resources)
        if cache := cache_in(self.resources):
            # The next loader over this dataset finds it filled.
            memo_of(source.dataset).decoded = cache.store
        return replace(plan, config=config)

    def _for_own_workers(self, plan: Plan) -> Plan:
        plan = replace(plan, is_asked_for=True)
        if plan.source.worker_init_fn is not None and SAME_SEED not in self.context.ignore:
            plan = plan.with_reader_hooks(SameSeedWarning())
        return plan

    def _for_added_workers(self, plan: Plan, leaves_process: bool) -> Plan:
        context = self.context
        if plan.channel is None and self.space is None:
            # Small tensors would be copied out of shared memory anyway, and nothing is timed.
            plan = replace(plan, channel=partial(Channel, SMALL_BYTES))
        plan = plan.with_reader_hooks(
            DescriptorGuard(context, plan.config, is_asked_for=False),
            WorkerIsolation(context, plan.source, reports_reads=leaves_process),
        )
        if leaves_process:
            plan = plan.with_reader_hooks(SharedStateGuard(context, plan.source, plan.config))
        return plan

    def _for_dropped_workers(self, plan: Plan) -> Plan:
        source = plan.source
        if not self.context.watches_state or source.iterable or plain_tensors(source) is not None:
            return plan
        modes = self._epoch_modes if source.method == "fork" else Modes()
        return plan.with_fetch_hooks(DroppedWorkersGuard(self.context, modes))
