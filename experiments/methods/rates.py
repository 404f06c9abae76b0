"""Turns the flags of schedules into each round's learning rates."""

import logging
from collections.abc import Callable
from typing import Any

import simple_fedavg
from experiments.config.settings import Plan
from fed_core.errors import UserError
from fed_core.imports import tf
from simple_fedavg.fed_avg import Optimizer
from simple_fedavg.process import CohortProcess

_log = logging.getLogger(__name__)


def check(plan: Plan) -> None:
    """Refuses a warm-up that would never end."""
    if plan.warmup_rounds >= (rounds := plan.schedule_rounds):
        raise UserError(
            f"--warmup_rounds={plan.warmup_rounds} leaves none of the {rounds} rounds at the "
            f"full rate. Lower it, or give more rounds."
        )


def check_optimizer(plan: Plan, side: str, optimizer: Optimizer) -> None:
    """Refuses a user's optimizer for `client` or `server` whose rate no schedule could set."""
    state = optimizer.initialize((tf.TensorSpec([1]),))
    if side in _changing(plan) and "learning_rate" not in optimizer.get_hparams(state):
        raise UserError(
            f"A schedule sets the hyperparameter learning_rate, which --{side}_optimizer lacks. "
            f"Add it to its get_hparams and set_hparams."
        )


def schedules(plan: Plan) -> dict[str, simple_fedavg.RateSchedule]:
    """Returns the schedule of `client` and of `server`, where its rate changes."""
    return {
        side: simple_fedavg.RateSchedule(
            getattr(plan, f"{side}_learning_rate"), kind, plan.schedule_rounds, warmup
        )
        for side, (kind, warmup) in _changing(plan).items()
    }


def _changing(plan: Plan) -> dict[str, tuple[str, int]]:
    sides = {
        "client": (plan.client_schedule, plan.warmup_rounds),
        "server": (plan.server_schedule, 0),
    }
    return {side: shape for side, shape in sides.items() if shape != ("constant", 0)}


class Rates:
    """Sets the rates before each round.

    Attributes:
        cells: The latest round's scheduled rates, as columns of metrics.csv.
    """

    def __init__(self, plan: Plan, process: CohortProcess) -> None:
        self._schedules, self.cells = schedules(plan), dict[str, float]()
        self._set: Callable[[Any, int], Any] = simple_fedavg.scheduled_rates(
            process, **self._schedules
        )
        self._one_for_each_client = plan.baseline == "local_only"
        if (end := plan.schedule_rounds) < plan.total_rounds:
            _log.info("The schedule ends at round %d. Later rounds have 1%% of the rate.", end)

    def before_round(self, state: Any, number: int) -> Any:
        """Returns the state with this round's rates."""
        self.cells = {f"{side}_learning_rate": at(number) for side, at in self._schedules.items()}
        if self._one_for_each_client:
            return [self._set(own, number) for own in state]
        return self._set(state, number)
