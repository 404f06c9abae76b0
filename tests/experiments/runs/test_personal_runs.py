"""Personal models from flags: their scores, their files and their part of the report."""

import numpy as np
import pandas as pd
import pytest
from command_line import config

from experiments.config.command_options import Question
from experiments.fingerprints import Cache
from experiments.reporting import personal, report_tables, results
from experiments.runs import run, single
from fed_core.errors import UserError
from fed_core.imports import keras

SITES = ["../a", "007", "b,c", "d", "e", "f"]
MODEL = """
import keras

def two_layers():
    dense = lambda: keras.layers.Dense(1, kernel_initializer="ones")
    return keras.Sequential([keras.Input([1]), dense(), dense()])
"""


@pytest.fixture(autouse=True)
def sites_with_offsets(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    x, site = np.random.default_rng(0).normal(size=600), np.arange(600) % 6
    table = pd.DataFrame({"site": np.array(SITES)[site], "x": x, "y": x + site})
    table.to_csv("t.csv", index=False)
    (tmp_path / "offset_models.py").write_text(MODEL)


def job(*args, reuse=None):
    base = ["--data=t.csv", "--client_column=site", "--model=offset_models.py:two_layers"]
    return run.Run(config(*base, "--output_dir=r", "--noprogress", *args), reuse)


def test_every_client_is_scored_reported_and_can_be_exported(tmp_path):
    args = ["--local_layers=1", "--personalize=finetune", "--finetune_epochs=10"]
    args += ["--train_clients_per_round=1", "--total_rounds=2", "--validation_fraction=0.1"]
    args, reuse = [*args, "--client_learning_rate=0.05"], Cache()
    summary = job(*args, reuse=reuse).train(for_papers=False)
    assert summary["personal_test_rmse"] < 0.1 and summary["test_rmse"] > 1
    assert summary["personal_validation_rmse"] < 0.1 and not summary["at_chance"]
    assert (summary["uplink_bytes"], summary["downlink_bytes"]) == (2 * 12, 2 * 8)
    assert "personal RMSE" in single.last_line(summary)

    study = results.load([tmp_path / "r"])
    assert study.first.curve().iloc[-1] == pytest.approx(summary["personal_test_rmse"])
    assert report_tables.target(study, Question()) < 0.2  # The global model's error stays above 1.
    rows = personal.by_client(study)
    assert sorted(row["id"] for row in rows) == SITES
    assert rows[0]["personal_rmse"] == pytest.approx(summary["worst_client_personal_rmse"])
    assert "Each client&#39;s own model" in (tmp_path / "r/report.html").read_text()

    again = job(*args, '--export_clients=../a,"b,c"', reuse=reuse).train(for_papers=False)
    assert again["personal_test_rmse"] == summary["personal_test_rmse"]
    for name, offset in (("..%2Fa", 0), ("b%2Cc", 2)):
        model = keras.models.load_model(f"r/personal_models/client_{name}.keras")
        assert model({"x": np.array([1.0])}).numpy().item() == pytest.approx(1 + offset, abs=0.2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--ditto_strength=1", "needs --personalize=ditto"),
        ("--export_clients=d", "needs personal models"),
        ("--local_layers=1 --baseline=local_only", "needs a server"),
        ("--personalize=ditto --split=clients", "no client that trains has any"),
        ("--personalize=ditto --export_clients=7", "names '7', but"),
    ],
)
def test_refusals(args, message):
    with pytest.raises(UserError, match=message):
        job(*args.split())
