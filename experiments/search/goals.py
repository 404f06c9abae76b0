"""What a search wants of a run's curve: few bytes to a target, or a good score at its end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from experiments.search.trials import Trial
from fed_core import metrics

_OCTAVES_A_POINT = 4  # Falling a point short counts as 16 times the bytes, well above their price.
_ROUNDING = 1e-9


class Verdict(NamedTuple):
    """Where a point's runs should end, and what they have then.

    Attributes:
        cost: What a search minimizes.
        rounds, total_bytes, score: Those of the end; the last two as means over the seeds.
        reached: Whether that meets the goal.
    """

    cost: float
    rounds: int = 0
    total_bytes: float = math.inf
    score: float = math.nan
    reached: bool = False


class BestScore(NamedTuple):
    """The goal of the reference: the best score in any round."""

    metric: str

    def judge(self, trials: Sequence[Trial]) -> Verdict:
        """Judges the trials of one point, on one seed or several."""
        if not (curve := _mean_curve(trials)):
            return Verdict(math.inf)
        sign = metrics.sign(self.metric)
        return min(
            Verdict(-sign * score, rounds, spent, score, True) for rounds, spent, score in curve
        )


class LastScore(NamedTuple):
    """The goal under a budget: the best score when the run has ended."""

    metric: str

    def judge(self, trials: Sequence[Trial]) -> Verdict:
        """Judges the trials of one point, on one seed or several."""
        if not all(trial.rows for trial in trials):
            return Verdict(math.inf)
        _, spent, score = map(float, np.mean([trial.rows[-1] for trial in trials], 0))
        rounds = trials[0].keywords["total_rounds"]
        return Verdict(-metrics.sign(self.metric) * score, rounds, spent, score, True)


class FewestBytes(NamedTuple):
    """The goal of `--within`. A curve that stays short of the target has a cost too."""

    metric: str
    target: float

    def judge(self, trials: Sequence[Trial]) -> Verdict:
        """Judges the trials of one point, on one seed or several."""
        ends = []
        for rounds, spent, score in _mean_curve(trials):
            short = max(0, metrics.shortfall(self.metric, score, self.target))
            cost = math.log2(spent) + _OCTAVES_A_POINT * short
            ends.append(Verdict(cost, rounds, spent, score, short < _ROUNDING))
        reaching = [end for end in ends if end.reached and trials[0].confirms]
        return min(reaching or ends, default=Verdict(math.inf))


Goal = BestScore | LastScore | FewestBytes


def _mean_curve(trials: Sequence[Trial]) -> list[tuple[int, float, float]]:
    """Returns the mean over seeds. Each score is the mean of three, so no lucky one decides."""
    if not (length := min(len(trial.rows) for trial in trials)):
        return []
    rounds, spent, scores = np.mean([trial.rows[:length] for trial in trials], 0).T
    smooth = scipy.ndimage.uniform_filter1d(scores, 3, mode="nearest")
    return list(zip(map(int, rounds), spent.tolist(), smooth.tolist()))
