"""What releases 0.1.0 and 0.2.0 wrote resumes, reports and predicts. See make_fixtures.py."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments import compare, models, predict, report, train
from experiments.reporting import report_page, results

BOTH = ["table", "replay", "own", "own_file", "characters"]
SECOND = ["wide", "pictures", "window", "words", "lean", "personal", "private"]
NEW_DATA = {"wide": "wide_new.csv", "table": "table.csv", "pictures": "pictures"}
NEW_DATA |= {"window": "series.csv", "private": "series.csv", "words": "sentences.npz"}
write_page = report_page.write


def of(first, second):
    return [*(("0.1.0", name) for name in first), *(("0.2.0", name) for name in second)]


@pytest.fixture
def commands(release, tmp_path, monkeypatch):
    """Unpacks a release's files into the working directory, and returns its commands."""
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(report_page, "write", lambda *_, **__: None)
    return {
        name: line.split() for name, line in json.loads(Path("commands.json").read_text()).items()
    }


@pytest.mark.parametrize(("release", "name"), of(["table", "replay", "own"], [*BOTH, *SECOND]))
def test_a_stopped_run_ends_as_it_did_in_its_release(commands, release, name):
    train.main([*commands[name], f"--output_dir=stopped/{name}"])
    now, then = (pd.read_csv(f"{state}/{name}/metrics.csv") for state in ("stopped", "finished"))
    assert list(now["round"]) == [0, 1, 2, 3, 4]
    if name != "private":  # Its noise has no seed.
        resends_frozen = (release, name) == ("0.1.0", "own")  # They are now sent once, as set-up.
        columns = then.filter(
            regex="loss|uplink_b" if resends_frozen else "loss|link_bytes"
        ).columns
        pd.testing.assert_frame_equal(now[columns], then[columns], rtol=1e-3)


@pytest.mark.parametrize(
    ("release", "name"), of([*BOTH, "cnn", "gru"], [*BOTH, "resnet", "transformer"])
)
def test_a_model_predicts_as_it_did_under_keras_2(commands, name):
    model = models.load_model(
        f"finished/{name}/model.keras" if name in BOTH else f"zoo/{name}.keras"
    )
    raw = dict(np.load(f"expected/{name}.npz"))
    expected = raw.pop("outputs")
    found = model(models.model_inputs(model, raw.get("x", raw)))
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=2e-5)


@pytest.mark.parametrize(("release", "name"), of([], NEW_DATA))
def test_fedlean_predict_writes_what_it_wrote(commands, name):
    predict.main([f"finished/{name}", f"--data={NEW_DATA[name]}", "--output=now.csv"])
    now, then = pd.read_csv("now.csv"), pd.read_csv(f"expected/{name}.csv")
    pd.testing.assert_frame_equal(now, then, rtol=1e-7, atol=2e-5)


@pytest.mark.parametrize(("release", "name"), of(["table", "own"], ["wide", "characters"]))
def test_a_model_starts_a_new_run_where_it_ended(commands, name):
    start = f"--model=finished/{name}/model.keras"
    as_then = ["--legacy_reading", "--group_column=none"] if name == "wide" else []
    train.main([*commands[name], start, *as_then, "--total_rounds=1", "--output_dir=new"])
    then, now = (pd.read_csv(f"{folder}/metrics.csv") for folder in (f"finished/{name}", "new"))
    assert now["test_loss"][0] == pytest.approx(then["test_loss"].iloc[-1], rel=1e-4)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_comparison_resumes_and_all_finished_runs_report(commands, monkeypatch):
    compare.main(commands["comparison"])
    assert [len(variant.runs) for variant in results.load([Path("comparison")]).variants] == [1, 1]
    for regression in ("table", "window", "private"):
        assert not Path("finished", regression).exists() or results.load(
            [Path("finished", regression)]
        )
        shutil.rmtree(f"finished/{regression}", ignore_errors=True)
    monkeypatch.setattr(report_page, "write", lambda *args: write_page(*args, for_papers=False))
    report.main(["finished/own", "finished/replay", "comparison", "--output_dir=report"])
    assert "small" in Path("report/report.html").read_text()
    assert len(results.load([Path("finished")]).variants) == len(list(Path("finished").iterdir()))
