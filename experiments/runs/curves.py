"""Trains a run only for its validation score against its bytes: no test row, and no file."""

import itertools
import math
from typing import NamedTuple

import simple_fedavg
from experiments.fingerprints import Cache
from experiments.methods import assembly
from experiments.runs import scoring, training
from fed_core import metrics
from fed_core.errors import UserError
from simple_fedavg.rounds import State
from simple_fedavg.training.sinks import Record, Row

Curve = list[tuple[int, int, float]]  # For each evaluation: the round, the bytes and the score.
_LEAST_PATIENCE = 30  # Rounds.


class Watch(NamedTuple):
    """When a run is evaluated, and when it ends before its last round.

    Attributes:
        first_round: The first to evaluate.
        growth: Each evaluation comes after this many times the rounds of the one before.
        most_bytes: It ends when it has spent these.
        enough: It ends at the second evaluation in a row that has this score.
        ends_when_stalled: Whether it ends when the later half of its rounds brought no new best.
        counts_setup: Whether the bytes include set-up.
    """

    first_round: int
    growth: float = 1.15
    most_bytes: float = math.inf
    enough: float | None = None
    ends_when_stalled: bool = False
    counts_setup: bool = True

    def is_over(self, curve: Curve, sign: int) -> bool:
        """Tells whether a run with this curve should end. `sign` is that of its metric."""
        number, spent, _ = curve[-1]
        best = max(curve, key=lambda row: sign * row[2])[0]
        stalled = self.ends_when_stalled and number - best >= max(best, _LEAST_PATIENCE)
        enough = math.inf if self.enough is None else sign * self.enough
        suffices = len(curve) > 1 and all(sign * score >= enough for *_, score in curve[-2:])
        return stalled or suffices or spent > self.most_bytes


def trace(run: training.Parts, cache: Cache, watch: Watch) -> Curve:
    """Trains until the watch ends the run, and returns its curve."""
    plan, curve = run.plan, Curve()
    with assembly.in_user_words(plan):
        process = training.build_process(run, cache)
        scorer = training.build_scorer(run, cache, process, scoring.ValidationScorer)
    numbers, due, name = itertools.count(), watch.first_round, f"validation_{plan.metric}"

    last: Row = {}

    def evaluate(state: State) -> Row:
        number = next(numbers)
        return scorer(state) if number >= min(due, plan.total_rounds) else {}

    def note(number: int, score: float) -> None:
        if (spent := last.get("total_bytes")) is None:
            raise UserError("its aggregator or downlink does not count its bytes. Declare them.")
        if not math.isfinite(score):
            raise UserError(f"its validation score was {score} in round {number}.")
        spent -= 0 if watch.counts_setup else last.get("setup_bytes") or 0
        curve.append((number, int(spent), float(score)))

    def watch_round(record: Record) -> None:
        nonlocal due, last
        last = record.row
        if name in last:
            note(last["round"], last[name])
            due = math.ceil(last["round"] * watch.growth)
            if watch.is_over(curve, metrics.sign(plan.metric)):
                trainer.stop()

    options = {"evaluate": evaluate, "rounds_per_eval": 1, "sinks": [watch_round]}
    trainer: simple_fedavg.Trainer = training.build_trainer(run, process, scorer, **options)
    state = trainer.run()
    if name not in last and trainer.round >= watch.first_round:  # A budget ended it.
        note(trainer.round, scorer(state)[name])
    return curve
