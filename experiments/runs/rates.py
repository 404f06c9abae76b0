"""Turns the flags of schedules into each round's learning rates."""

import logging
from collections.abc import Callable
from typing import Any

import simple_fedavg
from experiments.config.contradictions import ENDLESS_SCHEDULES
from experiments.config.train_flags import Settings
from fed_core.errors import UserError
from fed_core.imports import tf

FLAGS = ("client_schedule", "server_schedule", "schedule_rounds", "warmup_rounds")

_log = logging.getLogger(__name__)


def defaults(given: Settings, total_rounds: int) -> dict[str, Any]:
    """Returns the length of a schedule that has an end. A run that is extended keeps it."""
    kinds = {given.client_schedule, given.server_schedule}
    return {"schedule_rounds": total_rounds} if kinds - ENDLESS_SCHEDULES else {}


def check(settings: Settings) -> None:
    """Refuses a warm-up that would never end."""
    if settings.warmup_rounds >= (rounds := settings.schedule_rounds or settings.total_rounds):
        raise UserError(
            f"--warmup_rounds={settings.warmup_rounds} leaves none of the {rounds} rounds at the "
            f"full rate. Lower it, or give more rounds."
        )


def check_optimizer(settings: Settings, side: str, optimizer: Any) -> None:
    """Refuses a user's optimizer for `client` or `server` whose rate no schedule could set."""
    state = optimizer.initialize((tf.TensorSpec([1]),))
    if side in _changing(settings) and "learning_rate" not in optimizer.get_hparams(state):
        raise UserError(
            f"A schedule sets the hyperparameter learning_rate, which --{side}_optimizer lacks. "
            f"Add it to its get_hparams and set_hparams."
        )


def schedules(settings: Settings) -> dict[str, simple_fedavg.RateSchedule]:
    """Returns the schedule of `client` and of `server`, where its rate changes."""
    rounds = settings.schedule_rounds or settings.total_rounds
    return {
        side: simple_fedavg.RateSchedule(
            getattr(settings, f"{side}_learning_rate"), kind, rounds, warmup
        )
        for side, (kind, warmup) in _changing(settings).items()
    }


def _changing(settings: Settings) -> dict[str, tuple[str, int]]:
    sides = {
        "client": (settings.client_schedule, settings.warmup_rounds),
        "server": (settings.server_schedule, 0),
    }
    return {side: shape for side, shape in sides.items() if shape != ("constant", 0)}


class Rates:
    """Sets the rates before each round.

    Attributes:
        cells: The latest round's scheduled rates, as columns of metrics.csv.
    """

    def __init__(self, settings: Settings, process: Any) -> None:
        self._schedules, self.cells = schedules(settings), dict[str, float]()
        self._set: Callable[[Any, int], Any] = simple_fedavg.scheduled_rates(
            process, **self._schedules
        )
        self._one_for_each_client = settings.baseline == "local_only"
        if (end := settings.schedule_rounds) and end < settings.total_rounds:
            _log.info("The schedule ends at round %d. Later rounds have 1%% of the rate.", end)

    def before_round(self, state: Any, number: int) -> Any:
        """Returns the state with this round's rates."""
        self.cells = {f"{side}_learning_rate": at(number) for side, at in self._schedules.items()}
        if self._one_for_each_client:
            return [self._set(own, number) for own in state]
        return self._set(state, number)
