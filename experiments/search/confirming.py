"""Repeats the best points on fresh seeds, and chooses by their mean validation curves."""

import dataclasses
import math
from typing import NamedTuple

from experiments.runs import curves
from experiments.search import goals
from experiments.search.exploring import AIM, RIVALS, Standings
from experiments.search.request import OF_OUR_METHODS, Keywords, Request
from experiments.search.running import Runner
from experiments.search.space import Family, Space
from experiments.search.trials import Log, Trial
from fed_core import metrics
from fed_core.errors import UserError

# The best of many trials was lucky, so a second finalist may lose less of `within`.
_SLACKS = 1.0, 0.25
_RETRIES = 2  # Further finalists, one at a time, while none of a family has reached the target.
_LONGER = 3  # A finalist may need this many times the rounds that it took on the first seed.
_GROWTH = 1.07


class Choice(NamedTuple):
    """A point with the round to end at, and its verdict on the fresh seeds' validation rows."""

    family: Family
    keywords: Keywords
    verdict: goals.Verdict


class Choices(NamedTuple):
    """The answer, and what it is compared with. No `conventional` run may fit in a small budget."""

    best: Choice
    conventional: Choice | None
    reference: Choice


class Confirmation:
    """Chooses the answer. It reads no test row."""

    def __init__(
        self, request: Request, space: Space, standings: Standings, runner: Runner, log: Log
    ) -> None:
        self._request, self._standings, self._runner, self._log = request, standings, runner, log
        self._space = space
        self._watch = curves.Watch(space.first_round, growth=_GROWTH)

    def choose(self) -> Choices:
        """Trains the finalists that have not been, and returns the choices."""
        metric, within = self._standings.metric, self._request.within
        first = self._standings.best("reference")[0]
        finalists = {family: self._finalists(family) for family in RIVALS}
        self._train([first, *finalists["conventional"], *finalists["lean"]])
        finalists["conventional"] += [first] * (within is not None)
        reference = self._best([first], goals.BestScore(metric))
        if reference.verdict.cost == math.inf:
            raise UserError(f"The reference failed on a fresh seed: {self._error(first)}")
        goal: goals.Goal = goals.LastScore(metric)
        if within is not None:
            target = metrics.worse_by(metric, reference.verdict.score, AIM * within)
            goal = goals.FewestBytes(metric, target)
        for family in RIVALS:
            self._retry(family, finalists[family], goal)
        conventional, best = (self._best(finalists[family], goal) for family in RIVALS)
        if not self._request.fixed.keys() & OF_OUR_METHODS:
            best = min(best, conventional, key=_rank)
        if best.verdict.cost == math.inf:
            raise UserError(
                f"The answer failed on a fresh seed: {self._error(finalists['lean'][0])}"
            )
        return Choices(best, conventional if conventional.verdict.reached else None, reference)

    def _finalists(self, family: Family) -> list[Trial]:
        if self._request.within is None:
            return self._ranked(family, 1.0)[:2]
        best = (self._ranked(family, slack)[0] for slack in _SLACKS)
        return list({str(trial.point): trial for trial in best}.values())

    def _retry(self, family: Family, finalists: list[Trial], goal: goals.Goal) -> None:
        """Adds the next best trials to the finalists, until one of them meets the goal."""
        tried = [each.point for each in finalists]
        others = [each for each in self._ranked(family, _SLACKS[-1]) if each.point not in tried]
        last_resort = [self._like_reference()] if family == "lean" and self._request.within else []
        for trial in [*others[:_RETRIES], *last_resort]:
            if not self._best(finalists, goal).verdict.reached:
                finalists.append(trial)
                self._train([trial])

    def _like_reference(self) -> Trial:
        """Returns the lean finalist that is likeliest to match the reference's score."""
        reference = self._standings.best("reference")[0]
        point = self._space.like_reference(reference.point)
        keywords = self._space.keywords("lean", point)
        return dataclasses.replace(reference, family="lean", point=point, keywords=keywords)

    def _ranked(self, family: Family, slack: float) -> list[Trial]:
        """Returns a family's trials, best first, each with the rounds for a fresh seed."""
        goal, found = self._standings.goal(family, slack), []
        judged = ((goal.judge([trial]), trial) for trial in self._standings.trials(family))
        for verdict, trial in sorted(judged, key=lambda pair: pair[0].cost):
            rounds = min(trial.keywords["total_rounds"], _LONGER * verdict.rounds + 10)
            keywords = trial.keywords | {"total_rounds": rounds}
            found.append(dataclasses.replace(trial, keywords=keywords))
        return found

    def _on_fresh_seeds(self, finalist: Trial) -> list[Trial]:
        point = finalist.family, finalist.point, finalist.keywords
        return [Trial(*point, seed, confirms=True) for seed in self._request.seeds]

    def _train(self, finalists: list[Trial]) -> None:
        for finalist in finalists:
            for trial in self._on_fresh_seeds(finalist) if finalist.rows else ():
                self._runner.start(trial, self._watch)
        for _ in self._runner.ended():
            pass

    def _repeats(self, finalist: Trial) -> list[Trial]:
        """Returns the finalist's trials on the fresh seeds. One that was not run has no rows."""
        ended = {trial.key: trial for trial in self._log.trials}
        return [ended.get(trial.key, trial) for trial in self._on_fresh_seeds(finalist)]

    def _best(self, finalists: list[Trial], goal: goals.Goal) -> Choice:
        judged = ((each, goal.judge(self._repeats(each))) for each in finalists)
        choices = (Choice(t.family, t.keywords | {"total_rounds": v.rounds}, v) for t, v in judged)
        return min(choices, key=_rank)

    def _error(self, finalist: Trial) -> str | None:
        return next((trial.error for trial in self._repeats(finalist) if trial.error), None)


def _rank(choice: Choice) -> tuple[bool, float]:
    return not choice.verdict.reached, choice.verdict.cost
