"""Class weights, schedules, early stopping and the best model, by flags."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import config, planned
from sklearn import metrics

from experiments.fingerprints import Cache
from experiments.folders import judging
from experiments.reporting import report_page, results
from experiments.runs import run, single
from fed_core.errors import UserError
from fed_core.imports import keras

TABLE = ["--data=t.csv", "--client_column=site"]
write_page = report_page.write


@pytest.fixture(autouse=True)
def table(monkeypatch, tmp_path):
    """One row in eight is of the first class, which follows x loosely."""
    monkeypatch.setattr(report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    x, noise = np.random.default_rng(0).normal(size=(2, 800))
    y = np.where(x + 1.5 * noise > 2.1, "<ill_bytes", "well")
    pd.DataFrame({"site": np.arange(800) % 4, "x": x, "y": y}).to_csv("t.csv", index=False)


def job(*args, reuse=None):
    return run.Run(config(*args, "--noprogress"), reuse)


def exported_logits(x):
    return keras.models.load_model("a/model.keras").get_layer("fedlean_trained")(x).numpy()


def test_a_run_stops_early_and_keeps_its_schedule_also_when_extended():
    args = [*TABLE, "--model=linear", "--class_weights=balanced", "--positive_class=<ill_bytes"]
    args += ["--client_schedule=linear", "--server_schedule=step", "--rounds_per_eval=2"]
    args += ["--client_learning_rate=0.3", "--metric=f1", "--patience=2", "--export=best"]
    reuse = Cache()
    again = lambda *more: job(*args, *more, reuse=reuse)
    assert "stopped_early" not in again("--total_rounds=3", "--output_dir=a").train()
    extended = again("--total_rounds=50", "--output_dir=a")
    summary = extended.train()
    assert extended.older_defaults == {"schedule_rounds": 3}
    whole = again("--total_rounds=50", "--schedule_rounds=3", "--output_dir=b").train()
    assert summary | {"seconds_per_round": 0} == whole | {"seconds_per_round": 0}
    assert again("--total_rounds=90", "--output_dir=a").folder.summary()["stopped_early"]

    best, log = summary["exported_round"], pd.read_csv("b/metrics.csv")
    assert summary["rounds"] == log.validation_f1.idxmax() + 4 == log["round"].max()
    assert log.validation_f1[best] == log.validation_f1.max()
    assert summary["test_loss"] == pytest.approx(log.test_loss[best], 1e-7)
    assert list(log.client_learning_rate[1:5]) == pytest.approx([0.3, 0.1515, 0.003, 0.003])
    saved = np.load(max(Path("a/checkpoints").glob("*.npz")))
    assert saved["state/client_work/hparams/learning_rate"] == pytest.approx(0.003)
    assert saved["state/finalizer/learning_rate"] == pytest.approx(0.01)

    x, y = extended.data.test
    logits = exported_logits(x)
    assert summary["confusion"] == metrics.confusion_matrix(y, logits.argmax(1)).tolist()
    assert summary["test_f1"] == pytest.approx(metrics.f1_score(y, logits.argmax(1), pos_label=0))
    assert summary["test_recall"] > 0.5
    assert f"with the model of round {best}: " in single.last_line(summary)

    study = results.load([Path("a")])
    assert study.first.settled("validation") == pytest.approx(log.validation_f1.max())
    page = write_page(study, Path("a"), for_papers=False).read_text()
    assert "<th>as &lt;ill_bytes</th>" in page and "<th>Test PR-AUC</th>" in page
    worst = pd.read_csv("a/client_test.csv").sort_values("f1").iloc[0]
    first_row = page.partition("Each client&#39;s scores")[2].split("<tr>")[2]
    assert f">{worst.id:.0f}</td>" in first_row and f"<td>{worst.f1:.3f}</td>" in first_row


def test_the_best_round_is_exported_with_its_own_personal_models():
    args = [*TABLE, "--model=linear", "--personalize=ditto", "--client_learning_rate=3"]
    args += ["--metric=loss", "--export=best", "--rounds_per_eval=1", "--total_rounds=8"]
    own = job(*args, "--output_dir=a")
    summary, log, (x, y) = own.train(), pd.read_csv("a/metrics.csv"), own.data.test
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(y, exported_logits(x))
    assert summary["test_loss"] == pytest.approx(float(loss), 1e-5)
    assert summary["test_loss"] != pytest.approx(log.test_loss.iloc[-1], 1e-3)
    assert results.load([Path("a")]).first.summary["exported_round"] == summary["exported_round"]
    assert 0 < summary["exported_round"] == log.personal_validation_loss.idxmin() < 8
    assert summary["personal_test_loss"] == pytest.approx(
        log.personal_test_loss[summary["exported_round"]]
    )


def test_only_the_default_model_of_a_table_has_a_weight_decay():
    decay = lambda *args: job(*args).plan.weight_decay
    assert decay(*TABLE) == 0.047  # For 640 rows.
    assert decay(*TABLE, "--test_fraction=0.9") == 0.05
    assert decay(*TABLE, "--weight_decay=0") == decay(*TABLE, "--model=linear") == decay() == 0


def test_a_run_that_began_without_a_weight_decay_resumes_without():
    older = job(*TABLE, "--weight_decay=0", "--output_dir=a").folder
    older.manifest["defaulted"].append("weight_decay")
    with older.claimed(None):
        assert job(*TABLE, "--output_dir=a").older_defaults == {"weight_decay": 0}


PRIVATE = ["--dp=client", "--epsilon=1"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([*PRIVATE, "--class_weights=balanced"], "With --dp=client, --class_weights"),
        ([*PRIVATE, "--patience=2"], "With --dp=client, --patience"),
        (["--dp=example", "--epsilon=1", "--export=best"], "With --dp=example, --export"),
        (["--patience=2", "--validation_fraction=0"], "--patience needs a --validation_fraction"),
        (["--schedule_rounds=9"], "--schedule_rounds needs a schedule that has an end"),
        (["--baseline=centralized", "--server_schedule=step"], "--server_schedule needs a server"),
        ([*TABLE, "--warmup_rounds=100"], "leaves none of the 100 rounds"),
        ([*TABLE, "--label_column=x", "--class_weights=balanced"], "not regression"),
        ([*TABLE, "--positive_class=ill"], "one of the classes '<ill_bytes', 'well', not 'ill'"),
    ],
)
def test_what_cannot_work_is_refused(args, message):
    with pytest.raises(UserError, match=message):
        job(*args)


def test_all_variants_hold_out_the_rows_that_one_stops_by():
    entries = planned(["--seeds=0", "--variant=a:", "--variant=b: --patience=2"])
    assert [entry.config.validation_fraction for entry in entries] == [0.1, 0.1]


def test_a_constant_prediction_is_at_chance_though_its_recall_is_perfect():
    manifest = job(*TABLE, "--metric=recall").folder.manifest
    share = manifest["chances"]["precision"]
    assert judging.at_chance(manifest, {"test_recall": 1, "test_f1": 2 * share / (1 + share)})
    assert not judging.at_chance(manifest, {"test_recall": 0.99, "test_f1": 0.99})
