"""The score that counts, and the schedule of blocks, under default settings."""

import json
import types

import numpy as np
import pandas as pd
import pytest
from command_line import config
from sklearn.metrics import roc_auc_score

from experiments import compare, train
from experiments.config.command_options import Question
from experiments.folders import judging
from experiments.methods.schedule import Schedule
from experiments.reporting import report_tables, results
from experiments.runs import run, scoring
from fed_core.errors import UserError
from fed_core.imports import keras


@pytest.fixture(autouse=True)
def no_report(monkeypatch, tmp_path):
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)


def job(*args):
    return run.Run(config(*args, "--noprogress"))


def table(shares=None, rows=2000, **more):
    """Writes a table whose label, in classes of these shares, follows its one feature."""
    x = np.random.default_rng(0).normal(size=rows)
    y = x + 0.5
    if shares:
        y = np.array(list("abc"))[np.searchsorted(np.quantile(x, np.cumsum(shares)[:-1]), x)]
    pd.DataFrame({"site": np.arange(rows) % 4, "x": x, "y": y, **more}).to_csv("t.csv", index=False)
    return ["--data=t.csv", "--client_column=site", "--model=linear"]


@pytest.mark.parametrize(
    ("shares", "more", "metric"),
    [
        (None, [], "rmse"),
        ([0.3, 0.7], [], "accuracy"),
        ([0.99, 0.01], [], "auc"),
        ([0.5, 0.49, 0.01], [], "auc"),
        ([0.9995, 0.0005], ["--test_fraction=0.002"], "loss"),
    ],
)
def test_the_default_metric_sees_a_rare_class(shares, more, metric):
    assert job(*table(shares), *more).plan.metric == metric


def test_a_metric_that_the_data_cannot_give_is_refused():
    with pytest.raises(UserError, match="not for regression; use rmse, mae, r2, loss"):
        job(*table(), "--metric=auc")
    with pytest.raises(UserError, match="two classes among the test rows"):
        job(*table([0.9995, 0.0005]), "--test_fraction=0.002", "--metric=auc")


def test_a_rare_class_is_judged_by_auc_in_the_warning_the_grid_and_the_target(tmp_path):
    args = [*table([0.98, 0.02]), "--total_rounds=4", "--rounds_per_eval=1", "--seeds=0"]
    variants = ["--variant=a: --grid=client_learning_rate=1e-9,0.5"]
    variants += ["--variant=alone: --baseline=local_only --client_learning_rate=0.5"]
    compare.main([*args, *variants, "--output_dir=c"])
    study = results.load([tmp_path / "c"])
    assert study.first.summary["test_auc"] > 0.99
    assert not study.first.summary["at_chance"]
    saved, truth, odds = np.load("c/alone/seed_0/checkpoints/round_00000004.npz"), [], []
    for i, (x, y) in enumerate(
        job(*args[:3], "--validation_fraction=0.1").data.client_test.values()
    ):
        kernel, bias = (saved[f"state/{i}/global_model_weights/trainable/{n}"] for n in range(2))
        truth, odds = [*truth, *y], [*odds, *np.diff(x @ kernel + bias).ravel()]
    pooled = study.variants[1].runs[0].summary["test_auc"]
    assert pooled == pytest.approx(roc_auc_score(truth, odds), abs=5e-3)
    assert study.grid[1]["validation"] == pytest.approx(study.first.curve("validation")[-3:].mean())
    assert study.score == "auc"
    assert report_tables.target(study, Question()) == pytest.approx(0.985, abs=0.002)
    by_loss = results.load([tmp_path / "c"], "loss")
    assert by_loss.first.flags["client_learning_rate"] == 0.5  # Less is better.
    assert by_loss.grid[1]["validation"] < by_loss.grid[0]["validation"]


def test_a_random_ranking_of_a_rare_class_is_at_chance():
    manifest = job(*table([0.98, 0.02])).folder.manifest
    assert judging.at_chance(manifest, {"test_auc": 0.6})  # There are few such test rows.
    assert not judging.at_chance(manifest, {"test_auc": 0.9})


def test_only_blocks_of_labels_are_scored_by_accuracy():
    hourly = job(*table([0.99, 0.01], hour=np.arange(2000) // 4 % 24), "--block_column=hour")
    assert hourly.folder.manifest["block_score"] == "auc"
    assert job(*table([0.98, 0.02]), "--num_blocks=2").folder.manifest["block_score"] == "accuracy"


def test_a_kept_outlier_is_named_as_the_likely_cause(tmp_path, capsys):
    args = table(z=np.append(np.random.default_rng(1).normal(size=1999), 1e9))
    more = ["--split=ordered", "--total_rounds=6", "--outliers=keep", "--metric=r2"]
    train.main([*args, *more, "--output_dir=r"])
    out = capsys.readouterr()
    assert "t.csv, row 2001, column 'z'" in out.out
    assert "outliers among the test rows" in out.out
    assert "R² " in out.err  # The progress bar.
    best = json.loads((tmp_path / "r/summary.json").read_text())["best_test_r2"]
    assert best == pytest.approx(pd.read_csv("r/metrics.csv")["test_r2"].max())


@pytest.mark.parametrize(
    ("count", "more", "rounds", "visit"),
    [
        (4, [], 100, 5),
        (24, [], 100, 4),
        (24, ["--total_rounds=50"], 50, 2),
        (24, ["--rounds_per_block=5"], 120, 5),
        (125, [], 125, 1),
    ],
)
def test_the_defaults_train_every_block(count, more, rounds, visit):
    planned = job(*table(hour=np.arange(2000) // 4 % count), "--block_column=hour", *more)
    assert (planned.plan.total_rounds, planned.plan.rounds_per_block) == (rounds, visit)
    schedule = Schedule(planned.plan, planned.data)
    assert {schedule.block(number + 1) for number in range(rounds)} == set(range(count))


def test_flags_that_leave_a_block_untrained_are_refused():
    args = [*table(hour=np.arange(2000) // 4 % 24), "--block_column=hour", "--total_rounds=100"]
    with pytest.raises(UserError, match="never train: 20, 21, 22, 23. Give --total_rounds=120"):
        job(*args, "--rounds_per_block=5")


def test_a_full_run_does_not_inherit_a_short_trial_s_blocks():
    trial = job("--num_blocks=5", "--total_rounds=5")
    with trial.folder.claimed(""):
        assert job("--num_blocks=5").plan.rounds_per_block == 5
        assert job("--num_blocks=5", "--total_rounds=5").folder.path == trial.folder.path


def test_a_model_that_learns_under_its_compiled_loss_is_not_at_chance(tmp_path):
    model = keras.Sequential([keras.layers.Dense(1, None, True, "zeros", input_dim=1)])
    model.compile(loss="mae", loss_weights=[1000.0])
    model.save(tmp_path / "m.keras")
    args = [*table(rows=200), "--model=m.keras", "--metric=loss", "--total_rounds=2"]
    summary = job(*args, "--client_learning_rate=1e-4").train()
    assert summary["test_r2"] > 0.5 and summary["test_loss"] > 10 and not summary["at_chance"]


def test_a_block_that_had_no_score_when_it_was_left_has_no_forgetting():
    rows = np.zeros((2, 1), "f"), np.int32([0, 0])
    blocks = [types.SimpleNamespace(test=rows)] * 2
    data = types.SimpleNamespace(
        encoder=None, blocks=blocks, test=rows, validation=None, is_lazy=False
    )
    evaluation = lambda precision, _: {"pooled": {"precision": precision}}
    scorer = scoring.Scorer(data, evaluation, "precision", 250, lambda state: state)
    scorer.switch(np.nan, 0, 1)  # The class was neither among the labels nor predicted.
    row = scorer(0.0)
    assert (row["block_0_precision"], row["forgetting"]) == (0, None)
