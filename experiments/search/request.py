"""What a user asks of a search, checked before any data is read."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from experiments.comparisons import plan
from experiments.config import fields, method_options, settings
from experiments.config.command_options import FrontierOptions
from experiments.config.settings import OPTIONS, Config
from fed_core.errors import UserError

Keywords = dict[str, Any]
_GROUPS = (
    method_options.SamplingOptions,
    method_options.UplinkOptions,
    method_options.DownlinkOptions,
)
# The options of the methods that conventional FedAvg goes without.
OF_OUR_METHODS = {name for group in _GROUPS for name in fields.declared(group)}
OF_OUR_METHODS -= {*method_options.BUDGETS, "recent_average"}
_OWN_MODELS = "gives each client a model of its own, and the search scores one shared model"
_REFUSED = {
    "baseline": "sends no bytes",
    "dp": "would have its settings chosen by scores that have no noise",
    "export": "chooses a round, which the search does itself",
    "local_layers": _OWN_MODELS,
    "patience": "chooses a round, which the search does itself",
    "personalize": _OWN_MODELS,
}


class Request(NamedTuple):
    """A search's question and its limits.

    Attributes:
        fixed: The keywords of its runs that the user gave, with the search's own `random_seed`.
        within: How many points the answer may lose; None where a budget is the question.
        cost, minutes, jobs: As their flags.
        seeds: Those that confirm the answer.
        output_dir: Its folder, if the user named one.
    """

    fixed: Keywords
    within: float | None
    cost: str
    minutes: float
    jobs: int | None
    seeds: list[int]
    output_dir: str | None

    @property
    def base(self) -> Config:
        """The run that the user's keywords describe, without our methods or a budget."""
        left_out = OF_OUR_METHODS | set(method_options.BUDGETS)
        return Config(**{n: value for n, value in self.fixed.items() if n not in left_out})


def of(keywords: Mapping[str, Any]) -> Request:
    """Returns the request that has these keywords: a search's own, and those of its runs."""
    fixed = {name: value for name, value in keywords.items() if value is not None}
    seeds = plan.whole_seeds(fixed.pop("seeds", ()))
    own = FrontierOptions(**fields.taken(fields.declared(FrontierOptions), fixed))
    fixed = settings.checked(fixed)
    for name, reason in _REFUSED.items():
        if fixed.get(name, OPTIONS[name].default) != OPTIONS[name].default:
            raise UserError(f"{settings.flag(name, fixed[name])} {reason}. Remove it.")
    if fixed.get("lean") is False:
        raise UserError(
            "The search starts from --lean, and tries plain FedAvg too. Remove --nolean."
        )
    if not fixed.setdefault("validation_fraction", settings.VALIDATION_FRACTION):
        raise UserError("The search chooses on validation data: --validation_fraction is 0.")
    has_budget = Config.of(fixed, {"lean": True}).has_budget
    if has_budget and own.within is not None:
        raise UserError("--within and a budget are two questions. Give one of them.")
    if has_budget and own.cost != "total":
        raise UserError(f"A budget counts set-up too. Remove it, or --cost={own.cost}.")
    first = fixed.setdefault("random_seed", next(s for s in itertools.count() if s not in seeds))
    if first in seeds:
        raise UserError(f"--seeds must be fresh, and {first} is the search's own --random_seed.")
    return Request(
        fixed,
        None if has_budget else 1.0 if own.within is None else own.within,
        own.cost,
        own.minutes,
        own.jobs,
        seeds or [(first + step) % 2**32 for step in (1, 2, 3)],
        fixed.pop("output_dir", None),
    )
