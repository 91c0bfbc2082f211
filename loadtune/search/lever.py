"""All that the search knows of a lever. The levers themselves are in `loadtune.levers`."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from loadtune.records.config import Config
from loadtune.records.findings import Finding
from loadtune.records.projection import BatchCosts

if TYPE_CHECKING:
    # The space and the model each call the levers and pass themselves, so the types refer to
    # each other. At run time the imports go one way: model, space, lever.
    from loadtune.search.model.cost_model import CostModel
    from loadtune.search.space import Space


class SearchLever:
    """One `Config` field. Most methods that take a config are called only where it is on."""

    field: str
    # How far apart it puts two configs, in doublings of the reader count.
    distance = 0.0
    # The values of `Trial.cause` that it is to blame for.
    failures: tuple[str, ...] = ()
    # Whether it can still gain where the job runs at the pace of its step.
    helps_step_bound = False
    # The code of the finding that suggests allowing it.
    hint = ""
    # Whether all of its gain comes after the first epoch.
    needs_epochs = False
    # For a slow `predict`: the only fields that it reads. The model then reuses its answers.
    predicts_from: tuple[str, ...] = ()

    def values(self, base: Config, space: "Space") -> Iterable[Any]:
        """The values worth adding to `base`, in which the levers before this one are set."""
        return (True,)

    def variants(self, base: Config, space: "Space") -> list[Config]:
        return [replace(base, **{self.field: value}) for value in self.values(base, space)]

    def permits(self, config: Config, space: "Space") -> bool:
        """Whether `config` may be a candidate, with this lever on or off as it is there.

        It may not if it would take from the user something that they asked for.
        """
        return True

    def objection(self, config: Config, space: "Space", headroom: float) -> Finding | None:
        """Why `config` would not fit in `headroom` of the machine."""
        return None

    def is_worth_trying(self, config: Config, model: "CostModel") -> bool:
        return True

    def predict(self, parts: BatchCosts, config: Config, model: "CostModel") -> BatchCosts:
        """A batch's costs with this lever on. `parts` are as the levers before it left them."""
        raise NotImplementedError

    def is_predictable(self, model: "CostModel") -> bool:
        """Whether its predicted gain is sure enough to advise with no trial."""
        return True

    def final_diagnosis(self, config: Config, model: "CostModel") -> Finding | None:
        """The diagnosis to give, if this lever leaves the loader nothing more to gain."""
        return None
