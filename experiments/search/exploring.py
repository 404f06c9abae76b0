"""The search itself, on one seed: first for the reference, then for each family's best point."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from experiments.runs import curves
from experiments.search import goals, proposals
from experiments.search.request import Request
from experiments.search.running import Runner
from experiments.search.space import Family, Point, Space
from experiments.search.trials import Log, Trial
from fed_core import metrics
from fed_core.errors import UserError
from fed_core.tables import format_bytes

RIVALS: tuple[Family, ...] = ("conventional", "lean")
# Of `within`. The first round to meet a target on validation rows tends to miss it on others.
AIM = 0.75
_REFERENCE_SHARE = 0.15  # Of the time.
_LEAST_SHARE = 0.5  # The search takes this much of the time, however long its confirmation will be.
_HOPELESS = 2  # A trial ends at this many times the bytes of its family's best.
_EXPORT_SECONDS = 1.5
_RUNS_TO_CONFIRM: dict[Family, int] = {"reference": 2, "conventional": 3, "lean": 3}  # On a seed.


class Standings:
    """Ranks the trials so far by the request's goal."""

    def __init__(self, request: Request, space: Space, metric: str, log: Log) -> None:
        self.metric, self._within, self._log = metric, request.within, log
        self._space, self._cut = space, dict[str, Trial]()

    def trials(self, family: Family) -> list[Trial]:
        """Returns a family's trials. With no budget, conventional ones serve both their goals."""
        both = family != "lean" and self._within is not None
        kinds = ("reference", "conventional") if both else (family,)
        found = [each for each in self._log.trials if each.family in kinds and not each.confirms]
        return list(map(self._as_reference, found)) if family == "reference" else found

    def _as_reference(self, trial: Trial) -> Trial:
        """Returns a conventional trial up to the round at which a reference would have ended."""
        if trial.key not in self._cut:
            keywords = self._space.keywords("reference", trial.point)
            rows = [row for row in trial.rows if row[0] <= keywords["total_rounds"]]
            self._cut[trial.key] = dataclasses.replace(
                trial, family="reference", keywords=keywords, rows=rows
            )
        return self._cut[trial.key]

    def goal(self, family: Family, slack: float = 1.0) -> goals.Goal:
        """Returns what a family is to achieve, if it may lose `slack` times the usual."""
        if family == "reference":
            return goals.BestScore(self.metric)
        if self._within is None:
            return goals.LastScore(self.metric)
        reference = self.best("reference")[1].score
        target = metrics.worse_by(self.metric, reference, slack * AIM * self._within)
        return goals.FewestBytes(self.metric, target)

    def best(self, family: Family, goal: goals.Goal | None = None) -> tuple[Trial, goals.Verdict]:
        """Returns a family's best trial, by its own goal or another."""
        goal = goal or self.goal(family)
        judged = ((trial, goal.judge([trial])) for trial in self.trials(family))
        return min(judged, key=lambda pair: pair[1].cost)


class Exploration:
    """Tries points until the time is up. Both families get the same number of trials."""

    def __init__(
        self,
        request: Request,
        space: Space,
        standings: Standings,
        runner: Runner,
        log: Log,
        say: Callable[[str], None],
    ) -> None:
        self._request, self._space, self._standings = request, space, standings
        self._runner, self._log, self._say = runner, log, say
        self._began, self._said = time.monotonic() - log.seconds, ""

    def run(self) -> None:
        """Searches for what is left of the request's minutes, and tries each family's starts."""
        question = [self._request.within, self._request.minutes]
        if self._log.ended == question:
            return
        seconds = 60 * self._request.minutes
        self._try_starts("reference", {})
        self._search(["reference"], lambda: _REFERENCE_SHARE * seconds)
        reference = self._standings.best("reference")[0].point
        self._try_starts("conventional", reference)
        conventional, verdict = self._standings.best("conventional")
        # Under a small budget no conventional round may fit, and then its smallest cohort serves.
        fits = verdict.cost < math.inf
        self._try_starts("lean", (conventional if fits else self._log.trials[-1]).point)
        self._search(RIVALS, lambda: max(seconds - self._to_confirm(), _LEAST_SHARE * seconds))
        self._log.ended = question
        self._log.save()

    def _try_starts(self, family: Family, best: Point) -> None:
        starts = self._space.starts(family, best)
        done = sum(trial.family == family for trial in self._log.trials)
        for point in starts[done:]:
            self._start(self._trial(family, point))
        for _ in self._runner.ended():
            self._report()
        trials = self._standings.trials(family)
        if family != "conventional" and not any(trial.rows for trial in trials):
            what = (
                "--lean" if family == "lean" else "conventional FedAvg, which has 8 bits each way"
            )
            raise UserError(f"The search cannot run {what}: {trials[-1].error}")

    def _search(self, families: Sequence[Family], until: Callable[[], float]) -> None:
        def count(family: Family) -> int:
            started = [*self._log.trials, *self._runner.running.values()]
            return sum(trial.family == family and not trial.confirms for trial in started)

        def fill() -> None:
            while len(self._runner.running) < self._runner.jobs and self._log.seconds < until():
                found = filter(None, map(self._proposed, sorted(families, key=count)))
                if not (trial := next(found, None)):
                    return
                self._start(trial)

        fill()
        for _ in self._runner.ended():
            self._report()
            fill()

    def _proposed(self, family: Family) -> Trial | None:
        goal, trials = self._standings.goal(family), self._standings.trials(family)
        known = [(trial.point, goal.judge([trial]).cost) for trial in trials]
        to_save = family != "reference" and self._standings.best(family)[1].reached
        points = proposals.points(self._space.axes(family), known, to_save=to_save)
        return next(filter(self._runner.is_new, (self._trial(family, p) for p in points)), None)

    def _trial(self, family: Family, point: Point) -> Trial:
        seed = self._request.fixed["random_seed"]
        return Trial(family, point, self._space.keywords(family, point), seed)

    def _start(self, trial: Trial) -> None:
        watch = curves.Watch(self._space.first_round, ends_when_stalled=True)
        if trial.family != "reference" and self._request.within is not None:
            watch = watch._replace(enough=self._standings.best("reference")[1].score)
            if self._standings.trials(trial.family):
                best = self._standings.best(trial.family)[1]
                watch = watch._replace(most_bytes=_HOPELESS * 2**best.cost)
        self._runner.start(trial, watch)

    def _to_confirm(self) -> float:
        """Returns about how many seconds the finalists and the whole runs will take."""
        each = sum(
            runs * self._standings.best(family)[0].seconds + _EXPORT_SECONDS
            for family, runs in _RUNS_TO_CONFIRM.items()
        )
        return each * len(self._request.seeds) / self._runner.jobs

    def _report(self) -> None:
        """Notes the time, and says what is best if that has changed."""
        self._log.seconds, parts = time.monotonic() - self._began, []
        form = metrics.METRICS[self._standings.metric].form
        for family in _RUNS_TO_CONFIRM:
            if any(trial.family == family and trial.rows for trial in self._log.trials):
                best = self._standings.best(family)[1]
                parts.append(f"{family} {best.score:{form}} on {format_bytes(best.total_bytes)}")
        if (text := "; ".join(parts)) != self._said:
            self._say(f"[{self._log.seconds:.0f} s, trial {len(self._log.trials)}] {text}")
            self._said = text
