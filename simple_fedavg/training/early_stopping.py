"""Early stopping, and the choice of a run's best round by a validation score."""

import bisect
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fed_core import metrics
from fed_core.checks import check_whole
from fed_core.errors import UserError
from simple_fedavg.training.sinks import Row

Notes = dict[str, Any]


class Best(NamedTuple):
    """The round with the best validation score, and the server's and clients' states after it."""

    round: int
    state: Any
    client_states: Mapping[Any, Any]


class EarlyStopping:
    """Makes a `Trainer` keep its best round, and stop when the score no longer improves.

    Round 0, the initial model, can be the best. Of equal scores the lower validation loss wins, and
    then the earlier round. A run's last round is scored even if no evaluation is due. It may then
    be that run's best, but it is forgotten if the run is extended, so that the result equals that
    of an uninterrupted run.

    The object keeps no state. The history of the scores is a dict of JSON values, `notes`, which
    checkpoints store.

    Args:
        score: A key of what `evaluate` returns, such as `validation_accuracy`.
        patience: The run ends after this many evaluations in a row with no better score. With None
            it never ends early.
        higher_is_better: Needed only if the score's name does not show its direction.
    """

    def __init__(
        self, score: str, patience: int | None = None, *, higher_is_better: bool | None = None
    ) -> None:
        part, found, name = str(score).partition("validation_")
        if not found:
            raise UserError(
                f"A round is chosen on validation data, or its test score would be too good. Name "
                f"a score such as 'validation_loss', not {score!r}."
            )
        self._score, self._loss = score, f"{part}validation_loss"
        self._patience = math.inf if patience is None else check_whole("patience", patience, 1)
        self._sign = metrics.sign(name) if higher_is_better is None else 2 * higher_is_better - 1
        if not self._sign:
            raise UserError(f"Say whether more of {score!r} is better: give higher_is_better.")

    def after(self, notes: Notes, row: Row, *, regular: bool) -> Notes:
        """Returns the notes after an evaluation. `regular` is False for an extra, final one."""
        if self._score not in row:
            raise UserError(
                f"evaluate must return {self._score}, for early stopping. If it comes from "
                f"scorer, give that validation= too."
            )
        merit = [self._sign * float(row[self._score]), -float(row.get(self._loss, 0))]
        merit = [-math.inf if math.isnan(value) else value for value in merit]
        is_best = not notes or merit > notes["merit"]
        if not regular:
            return notes | {"best_between": row["round"] if is_best else None}
        waited = 0 if not notes or merit[0] > notes["merit"][0] else notes["waited"] + 1
        if not is_best:
            return notes | {"waited": waited}
        records = [*notes.get("records", ()), row["round"]]
        return {"score": self._score, "merit": merit, "records": records, "waited": waited}

    def is_over(self, notes: Notes) -> bool:
        """Returns whether the patience has run out."""
        return notes.get("waited", 0) >= self._patience

    def check_resumes(self, notes: Notes, folder: Any) -> None:
        """Refuses a checkpoint whose earlier rounds were not judged by this score."""
        if notes.get("score") != self._score:
            raise UserError(
                f"The run in {folder} did not keep its best round by {self._score}. Give it the "
                f"early_stopping that it began with, or choose another folder."
            )


def best_rounds(notes: Notes, rounds: Iterable[int]) -> list[int]:
    """Returns, for each of these rounds, the best regularly evaluated round up to it."""
    records = notes.get("records")
    return [records[bisect.bisect_right(records, number) - 1] for number in rounds if records]
