"""The search's goals, proposals and stopping, on curves that are made by hand."""

import math

import pandas as pd
import pytest

from experiments.reporting import envelopes
from experiments.runs.curves import Watch
from experiments.search import answer, goals, proposals
from experiments.search.space import Axis
from experiments.search.trials import Trial


def trial(*scores, each=100, confirms=True):
    rows = [(n, n * each, score) for n, score in enumerate(scores, 1)]
    return Trial("lean", {}, {"total_rounds": 99}, 0, confirms, rows)


def test_the_target_is_met_by_the_mean_over_seeds_and_not_by_one_lucky_evaluation():
    seeds = [trial(0.5, 0.95, 0.5, 0.9, 0.9, 0.9), trial(0.5, 0.95, 0.5, 0.8, 0.8, 0.8, each=300)]
    verdict = goals.FewestBytes("accuracy", 0.85).judge(seeds)
    assert verdict[1:] == pytest.approx((5, 1000, 0.85, True))
    assert not goals.FewestBytes("accuracy", 0.86).judge(seeds).reached


def test_an_error_is_judged_by_percent_and_a_failed_seed_never_wins():
    falling = trial(30, 20, 10, 10, 10)
    assert goals.FewestBytes("rmse", 10).judge([falling])[1:] == (4, 400, 10, True)
    assert goals.BestScore("rmse").judge([falling]).rounds == 4
    assert goals.LastScore("rmse").judge([falling])[1:] == (99, 500, 10, True)
    for goal in goals.FewestBytes("rmse", 10), goals.BestScore("rmse"), goals.LastScore("rmse"):
        assert goal.judge([falling, trial()]).cost == math.inf


def test_steps_find_the_least_of_a_bowl_in_few_trials():
    axes = {name: Axis(range(7), 3, 1) for name in "abcd"}
    least = dict(zip("abcd", (6, 1, 3, 4)))
    cost = lambda point: sum(abs(point[name] - least[name]) for name in axes)
    known = [(start := dict.fromkeys(axes, 3), cost(start))]
    for _ in range(16):  # Of 2,401 points.
        proposed = proposals.points(axes, known, to_save=True)
        point = next(each for each in proposed if each not in [tried for tried, _ in known])
        known.append((point, cost(point)))
    assert (least, 0) in known


@pytest.mark.parametrize(
    ("watch", "rows", "is_over"),
    [
        (Watch(1), [(10, 1, 0.9), (90, 9, 0.5)], False),
        (Watch(1, ends_when_stalled=True), [(10, 1, 0.9), (40, 9, 0.9)], True),
        (Watch(1, ends_when_stalled=True), [(50, 1, 0.9), (90, 9, 0.8)], False),
        (Watch(1, most_bytes=8), [(1, 9, 0.5)], True),
        (Watch(1, enough=0.9), [(1, 1, 0.5), (2, 2, 0.9)], False),
        (Watch(1, enough=0.9), [(1, 1, 0.9), (2, 2, 0.9)], True),
    ],
)
def test_a_trial_ends_when_it_is_stalled_hopeless_or_good_enough(watch, rows, is_over):
    assert watch.is_over(rows, 1) == is_over


def test_an_envelope_has_what_nothing_cheaper_matches():
    scores = pd.Series([0.7, 0.5, 0.7, 0.6, 0.9], [20, 10, 30, 20, 40])
    assert envelopes.envelope(scores, "accuracy").to_dict() == {10: 0.5, 20: 0.7, 40: 0.9}
    assert envelopes.envelope(scores, "rmse").to_dict() == {10: 0.5}


def test_the_last_lines_say_when_nothing_is_within_reach(tmp_path):
    found = {
        "metric": "rmse",
        "cost": "total",
        "within": 1,
        "reached": False,
        "saving": 9,
        "keywords": {"lean": True},
    }
    for prefix, size, score in ("", 1e3, 12), ("conventional_", 9e3, 10), ("reference_", 1e5, 10):
        found |= {f"{prefix}total_bytes": size, f"{prefix}test_rmse": score}
    said = answer.lines(found, tmp_path)
    assert said[1] == "Nothing came within 1%. The nearest: 1.00 kB, at a test RMSE of 12."
