"""Learning rates that change with the round."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fed_core.checks import check_positive, check_whole
from fed_core.errors import UserError

_FLOOR = 0.01

# Each maps (rounds done since the warm-up, fraction of the schedule done) to a factor on the rate.
SCHEDULES: dict[str, Callable[[int, float], float]] = {
    "constant": lambda done, share: 1.0,
    "cosine": lambda done, share: _FLOOR + (1 - _FLOOR) * (1 + math.cos(math.pi * share)) / 2,
    "linear": lambda done, share: _FLOOR + (1 - _FLOOR) * (1 - share),
    "exponential": lambda done, share: _FLOOR**share,
    "step": lambda done, share: 1.0 if share < 0.5 else 0.1 if share < 0.75 else _FLOOR,
    "inverse_sqrt": lambda done, share: (1 + done) ** -0.5,
}


@dataclasses.dataclass(frozen=True)
class RateSchedule:
    """A learning rate schedule: called with a round, counted from 1, it returns the rate.

    Attributes:
        rate: The full rate, which the first round after the warm-up has.
        kind: A key of `SCHEDULES`. All but `constant` and `inverse_sqrt` fall to 1% of `rate`.
        rounds: The round at which the schedule reaches that 1%. Later rounds keep it.
        warmup_rounds: The number of first rounds in which the rate rises linearly.
    """

    rate: float
    kind: str
    rounds: int
    warmup_rounds: int = 0

    def __post_init__(self) -> None:
        check_positive("rate", self.rate)
        if self.kind not in SCHEDULES:
            raise UserError(f"kind must be one of {', '.join(SCHEDULES)}, not {self.kind!r}.")
        rounds = check_whole("rounds", self.rounds, 1)
        check_whole("warmup_rounds", self.warmup_rounds, 0, rounds - 1)

    def __call__(self, round_number: int) -> float:
        first = self.warmup_rounds + 1
        if round_number < first:
            return self.rate * round_number / first
        done = round_number - first
        return self.rate * SCHEDULES[self.kind](done, min(1, done / max(self.rounds - first, 1)))


def scheduled_rates(
    process: Any,
    *,
    client: Callable[[int], float] | None = None,
    server: Callable[[int], float] | None = None,
) -> Callable[[Any, int], Any]:
    """Returns a `Trainer`'s `before_round`, which sets the optimizers' learning rates.

    Args:
        process: A process whose `get_hparams` has the parts `client_work` and `finalizer`.
        client: The clients' rate in each round, such as a `RateSchedule`. None leaves it alone.
        server: The server's, likewise.
    """
    parts = {"client_work": ("client", client), "finalizer": ("server", server)}

    def before_round(state: Any, round_number: int) -> Any:
        hparams = process.get_hparams(state)
        for part, (side, schedule) in parts.items():
            if schedule is None:
                continue
            if "learning_rate" not in hparams[part]:
                raise UserError(
                    f"A {side} schedule sets the hyperparameter learning_rate, which the {side} "
                    f"optimizer lacks. Add it to get_hparams and set_hparams."
                )
            rate = check_positive(f"The {side}'s rate", schedule(round_number), or_zero=True)
            hparams[part]["learning_rate"] = np.asarray(
                rate, np.asarray(hparams[part]["learning_rate"]).dtype
            )
        return process.set_hparams(state, hparams)

    return before_round if client or server else lambda state, _: state
