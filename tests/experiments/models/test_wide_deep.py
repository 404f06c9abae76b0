"""With no tuning, a table's run is as good as scikit-learn's linear model on the same rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics

from experiments.config.settings import Config
from experiments.fingerprints import Cache
from experiments.folders import judging
from experiments.runs import single, training
from experiments.runs.run import Run

RNG = np.random.default_rng(1)


def trained(table, tmp_path, monkeypatch, **options):
    """Returns the run's summary, its pooled training rows and its test rows."""
    monkeypatch.setattr(training, "_export", lambda *_: None)
    run = Run(Config(data=table, output_dir=tmp_path, progress=False, **options))
    rows = tuple(map(np.concatenate, zip(*run.data.clients.values())))
    return training.train(run.parts, Cache()), rows, run.data


def test_rare_categories_are_fitted(tmp_path, monkeypatch):
    town, effects = RNG.integers(120, size=3000), RNG.normal(0, 50, 120)
    table = pd.DataFrame({"town": [f"t{n}" for n in town], "x": RNG.normal(size=3000)})
    table["y"] = effects[town] + 20 * table["x"] + RNG.normal(0, 10, 3000)
    summary, rows, data = trained(table, tmp_path, monkeypatch)
    predicted = linear_model.Ridge(0.1).fit(*rows).predict(data.test[0])
    linear = data.target_scale * metrics.root_mean_squared_error(data.test[1], predicted)
    assert summary["test_rmse"] < 1.05 * linear < 12


def test_a_few_large_clients_do_not_fit_the_noise(tmp_path, monkeypatch):
    x = RNG.normal(size=(6000, 20))
    chance = 1 / (1 + np.exp(-0.15 * x.sum(1)))
    table = (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(site=np.arange(6000) % 3, y=RNG.random(6000) < chance)
    )
    summary, rows, data = trained(
        table, tmp_path, monkeypatch, client_column="site", total_rounds=40
    )
    odds = linear_model.LogisticRegression().fit(*rows).decision_function(data.test[0])
    assert summary["test_auc"] > metrics.roc_auc_score(data.test[1], odds) - 0.015


def test_a_rare_class_is_predicted_and_the_last_line_gives_its_recall(tmp_path, monkeypatch):
    x = RNG.normal(size=3000)
    is_rare = RNG.random(3000) < 1 / (1 + np.exp(3.2 - x))
    table = pd.DataFrame(
        {"site": np.arange(3000) % 10, "x": x, "y": np.where(is_rare, "bad", "good")}
    )
    summary, *_ = trained(table, tmp_path, monkeypatch, client_column="site", total_rounds=20)
    [hits, misses], _ = summary["confusion"]
    assert summary["rare_class_recall"] == hits / (hits + misses) > 0.5
    assert f"recall of 'bad' {summary['rare_class_recall']:.1%}" in single.last_line(summary)


@pytest.mark.parametrize(
    ("accuracy", "loss", "improving"),
    [
        ([0.1, 0.5, 0.6, 0.7], [2, 1, 0.9, 0.8], True),
        ([0.1, 0.7, 0.7, 0.7], [2, 1, 0.9, 0.8], False),
        ([0.1, 0.5, 0.6, 0.7], [2, 1, 0.9, 1.1], False),
    ],
)
def test_a_run_was_still_improving_if_its_score_and_its_loss_were(accuracy, loss, improving):
    logged = pd.DataFrame({"test_accuracy": accuracy, "test_loss": loss}, [0, 10, 20, 30])
    assert judging.still_improving(logged, "accuracy") is improving
