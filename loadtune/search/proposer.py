"""Chooses `autotune`'s next trial: by the cost model, or by Optuna where the model is wrong."""

import math
from dataclasses import replace
from typing import NamedTuple

from loadtune.records.config import Config, changes_sample_cost, label, stock_part
from loadtune.search.advisor import Advisor, ConfigFilter
from loadtune.search.choice import CLOSE, Chooser
from loadtune.search.experiment import Experiment
from loadtune.search.model.statistics import TIE
from loadtune.search.model_errors import SLOWDOWN, ModelErrors
from loadtune.search.study import suggest_count

# These are rules of thumb, tried on the simulator.
_MOST_SAMPLE_TRIALS = 4
# Workers whose first batches may take longer than this are first tried on samples.
_SLOW_ROUND_SECONDS = 0.3
# A count this close to a tried one, as a ratio, would show nothing new on samples.
_NEARBY_COUNT = 1.3
# One run this many times its prediction may have been a stall, as of a step's threads.
_OUTLIER = 1.4
# A loop that waits this share of its time gets a trial with this many times the workers.
_STILL_WAITING = 0.15
_MORE_WORKERS = 1.4
# A contradiction this many times the least that counts is worth most of the budget.
_STRONG_CONTRADICTION = 1.1
# A predicted gain this large is worth all of it, where one batch takes this long to make.
_LARGE_GAIN = 1.15
_HEAVY_BATCH_SECONDS = 1.2


class Proposal(NamedTuple):
    """The config to try next, or None to stop; and the reason, for the log."""

    config: Config | None
    why: str


class Proposer:
    """Proposes trials on whole batches. It first runs any trials on samples that could tell."""

    def __init__(self, advisor: Advisor, experiment: Experiment) -> None:
        self._advisor = advisor
        self._model = advisor.model
        self._space = advisor.space
        self._chooser = Chooser(advisor)
        self._experiment = experiment

    def propose(self, among: ConfigFilter) -> Proposal:
        experiment = self._experiment
        ranking = list(filter(among, self._advisor.ranking()))
        is_step_bound = bool(ranking) and self._chooser.is_step_bound(ranking[0])
        if is_step_bound and not any(on.helps_step_bound for on in self._space.offered_levers()):
            return Proposal(None, f"{label(ranking[0])} ran at the step's own pace")
        if proposal := self.where_model_is_wrong(ranking):
            return proposal
        wanted = self._advisor.worth_trying(among)
        if wanted is None:
            proposal = self._rerun_of_outlier(ranking) or self._more_workers(ranking)
            return proposal or Proposal(None, "nothing untried is predicted to win")
        if among(self._space.baseline) and self._baseline_may_do(wanted):
            wanted = self._space.baseline
        samplers = self._workers_to_sample(wanted)
        if samplers and experiment.sample(samplers):
            return self.propose(among)
        limit = experiment.budget if self._is_needed(wanted, ranking) else experiment.effort_limit
        if experiment.can_run([wanted], limit):
            return Proposal(wanted, "the cost model expects most of it")
        if limit == experiment.budget:
            experiment.unaffordable = wanted
        return Proposal(None, f"there is no time for {label(wanted)}")

    def where_model_is_wrong(self, ranking: list[Config]) -> Proposal | None:
        """Optuna's choice of a worker count, if the trials contradict the cost model."""
        if self._space.work.iterable:
            # Each other count of an iterable's workers would have to be vetted.
            return None
        if not any(map(_has_plain_workers, ranking)):
            proposal = self._same_workers_without_levers(ranking)
            if proposal is not None:
                return proposal
        tried = [*ranking, *(trial.config for trial in self._model.sampled)]
        like = next(filter(_has_plain_workers, tried), None)
        if like is None:
            return None
        errors = ModelErrors(self._advisor, like)
        size, what = errors.largest()
        self._model.is_contradicted = size > 1
        if not self._model.is_contradicted:
            return None
        experiment = self._experiment
        is_strong = size > _STRONG_CONTRADICTION
        limit = experiment.sweep_limit()
        if not is_strong:
            limit = min(limit, experiment.effort_limit)
        wanted = [errors.config_at(count) for count in errors.open_counts(ranking)]
        if counts := [c.num_workers for c in wanted if experiment.can_run([c], limit)]:
            count = suggest_count(errors.seconds(), counts)
            return Proposal(errors.config_at(count), f"Optuna's choice, since {what}")
        if wanted and wanted[0] not in ranking and is_strong:
            experiment.unaffordable = wanted[0]
        return None

    def _same_workers_without_levers(self, ranking: list[Config]) -> Proposal | None:
        """The stock form of a config that ran far slower than predicted with the sample cache.

        The cache's costs are known only roughly, so that trial cannot show whether the count of
        workers is past a cliff. This one can.
        """
        experiment = self._experiment
        for config in ranking:
            stock = stock_part(config)
            times = self._model.measured(config) / self._model.structural(config)
            if not config.num_workers or times <= SLOWDOWN:
                continue
            if experiment.can_run([stock], experiment.budget) and self._advisor.is_open(stock):
                why = f"with loadtune's speed-ups, it took {times:.1f} times the prediction"
                return Proposal(stock, why)
        return None

    def _rerun_of_outlier(self, ranking: list[Config]) -> Proposal | None:
        """A config that should have won, and lost on one wild run. It gets up to two more.

        Without this, a single stall can rule out the best count of workers.
        """
        experiment = self._experiment
        for config in ranking[1:]:
            runs = self._chooser.runs(config)
            expected = self._model.structural(config)
            to_beat = self._model.measured(ranking[0]) / (1 + CLOSE)
            is_outlier = len(runs) == 1 and expected < to_beat and runs[0] > _OUTLIER * expected
            disagree = len(runs) == 2 and min(runs) < to_beat
            if (is_outlier or disagree) and experiment.can_run([config], experiment.effort_limit):
                return Proposal(
                    config, "it should have won, and one wild run may be why it did not"
                )
        return None

    def _more_workers(self, ranking: list[Config]) -> Proposal | None:
        """The best config with more workers, if the loop still waits and there is time to spare.

        Storage that slows under load looks full to the model. Only this trial tells them apart.
        """
        if not ranking or not ranking[0].num_workers:
            return None
        model = self._model
        best = ranking[0]
        most = max(config.num_workers for config in ranking)
        larger = (c for c in self._advisor.untried() if c.num_workers >= _MORE_WORKERS * most)
        alike = [config for config in larger if replace(config, num_workers=most) == best]
        if not alike or (model.trials[best][-1].wait_share or 0.0) < _STILL_WAITING:
            return None
        config = min(alike, key=model.predict)
        is_close = model.predict(config) < (1 + CLOSE) * model.measured(best)
        if is_close and self._experiment.can_run([config], self._experiment.spare_limit()):
            return Proposal(config, "the loop still waits, and there is time to check the model")
        return None

    def _baseline_may_do(self, wanted: Config) -> bool:
        """Whether the user's config is untried, and may be as good as `wanted`.

        It has to be run anyway, and running it first may settle the matter.
        """
        baseline = self._space.baseline
        if not self._advisor.is_open(baseline):
            return False
        is_tied = self._model.predict(baseline) <= (1 + TIE) * self._model.predict(wanted)
        return is_tied or self._chooser.looks_step_bound(baseline)

    def _is_needed(self, config: Config, ranking: list[Config]) -> bool:
        """Whether a trial of `config` matters enough to take all of the budget."""
        model = self._model
        if model.costs.batch_cpu + model.costs.batch_wait < _HEAVY_BATCH_SECONDS:
            return not model.sampled and not model.trials
        best = model.measured(ranking[0]) if ranking else math.inf
        return not model.trials or _LARGE_GAIN * model.predict(config) < best < math.inf

    def _workers_to_sample(self, config: Config) -> int:
        """How many workers should read samples before `config` is tried on batches. May be 0."""
        experiment = self._experiment
        tried = [t.config.num_workers for t in experiment.trials if not t.error]
        if not self._is_worth_sampling(config, tried):
            return 0
        limit = experiment.effort_limit if self._model.trials else experiment.budget
        workers = config.num_workers
        # If not all of them can be started in time, the most that can will tell the most.
        while workers > 1:
            if experiment.has_time(1.25 * self._model.sampling_seconds(workers), limit):
                is_new = workers == config.num_workers or workers > max(tried, default=0)
                return workers if is_new else 0
            workers = workers * 3 // 4
        return 0

    def _is_worth_sampling(self, config: Config, tried: list[int]) -> bool:
        model = self._model
        workers = config.num_workers
        parts = model.parts(config)
        # Storage that takes only a few readers at once would make a round this long.
        worst_round = parts.cpu + parts.wait * max(1.0, workers / 4)
        if workers < 2 or worst_round < _SLOW_ROUND_SECONDS:
            return False
        if any(max(workers, count) < _NEARBY_COUNT * min(workers, count) for count in tried):
            return False
        sampled = [trial for trial in self._experiment.trials if trial.phase == "sample"]
        if len(sampled) >= _MOST_SAMPLE_TRIALS:
            return False
        # Where starting is most of a trial's cost, only storage that may be full is worth a look.
        is_cheaper = model.sampling_seconds(workers) < model.trial_seconds(config) / 2
        return is_cheaper or parts.wait >= parts.cpu


def _has_plain_workers(config: Config) -> bool:
    """Whether it has workers that run the user's code as it is, and so show what workers cost."""
    return config.num_workers > 0 and not changes_sample_cost(config)
