"""A whole search, on a small table."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fedlean
from experiments import frontier, train
from experiments.runs import scoring
from experiments.search import answer
from fed_core.errors import UserError

FLAGS = "--client_column=site --model=linear --total_rounds=12 --train_clients_per_round=3"
FLAGS += " --compression=drive --subspace=0 --downlink_bits=2 --nolast_copy"
SEARCH = "--minutes=0.001 --seeds=4 --jobs=1 --threads=2 --noprogress"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 150))
    rows = pd.DataFrame(x).add_prefix("x").assign(site=rng.integers(6, size=1500))
    path = tmp_path_factory.mktemp("search") / "t.csv"
    rows.assign(label=x[:, :9].sum(1) > 0).to_csv(path, index=False)
    return path


def search(table, folder, *more):
    frontier.main(
        [f"--data={table}", f"--output_dir={folder}", *f"{FLAGS} {SEARCH}".split(), *more]
    )
    return fedlean.load(folder)


@pytest.fixture(scope="module")
def found(table):
    """It also notes whether a test row is scored before the choices are made."""
    events, call, whole = [], scoring.Scorer._held_out, answer.train
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scoring.Scorer, "_held_out", lambda *a: events.append("test") or call(*a))
        patch.setattr(answer, "train", lambda *a: events.append("chosen") or whole(*a))
        result = search(table, table.with_name("found"), "--within=5")
    assert events[0] == "chosen" and set(events[1:]) == {"test"}
    return result


def test_the_answer_is_within_the_margin_on_fewer_bytes(found):
    summary = found.summary
    assert summary["reached"] and summary["test_accuracy"] > 0.75
    assert summary["saving"] == summary["conventional_total_bytes"] / summary["total_bytes"] > 1
    assert summary["validation_accuracy"] >= summary["reference_validation_accuracy"] - 0.05
    assert found.best["lean"] and found.conventional["num_levels"] == 256
    assert "<svg" in (found.folder / "report.html").read_text()
    assert (found.folder / "figures/frontier.pdf").exists()


@pytest.mark.parametrize(("name", "prefix"), [("best", ""), ("conventional", "conventional_")])
def test_a_flagfile_repeats_its_run_and_holds_the_user_s_flags(found, tmp_path, name, prefix):
    flags = (found.folder / f"{name}.flags").read_text().split()
    assert "--train_clients_per_round=3" in flags
    assert ("--compression=drive" in flags) == (name == "best")
    train.main([f"--flagfile={found.folder}/{name}.flags", f"--output_dir={tmp_path}/r"])
    again = json.loads((tmp_path / "r/summary.json").read_text())
    for key in ("total_bytes", "test_accuracy"):
        assert again[key] == found.summary[prefix + key]


def test_the_points_are_whole_curves_with_an_envelope_for_each_family(found):
    points = found.points
    assert set(points["seed"][points["stage"] == "search"]) == {0}
    assert set(points["seed"][points["stage"] == "confirmation"]) == {4}
    assert not points.filter(like="test").size and points.groupby("trial").size().min() > 2
    for family in ("conventional", "lean"):
        own = points[(points["family"] == family) & (points["stage"] == "search")]
        best = own[own["on_envelope"]].sort_values("total_bytes")["validation_accuracy"]
        assert best.is_monotonic_increasing and best.iloc[-1] == own["validation_accuracy"].max()


def test_the_same_command_trains_nothing_and_another_is_refused(found, table, tmp_path):
    folder = shutil.copytree(found.folder, tmp_path / "copy")
    again = search(table, folder, "--within=5")
    assert again.summary == found.summary and again.points.equals(found.points)
    with pytest.raises(UserError, match="--batch_size has changed"):
        search(table, folder, "--within=5", "--batch_size=7")


def test_under_a_budget_that_fits_no_conventional_round_it_says_so(table, tmp_path, capsys):
    result = search(table, tmp_path / "f", "--byte_budget=8.6kB", "--total_rounds=3")
    assert result.summary["total_bytes"] <= 8600 and result.conventional is None
    assert "not one round fits" in capsys.readouterr().out
    assert "--byte_budget=8600" in (result.folder / "best.flags").read_text().split()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"within": 1, "byte_budget": "1MB"}, "two questions"),
        ({"dp": "client", "epsilon": 1}, "scores that have no noise"),
        ({"personalize": "ditto"}, "one shared model"),
        ({"baseline": "centralized"}, "sends no bytes"),
        ({"validation_fraction": 0}, "chooses on validation data"),
        ({"seeds": [0, 1], "random_seed": 1}, "must be fresh"),
        ({"within": -1}, "from 0 to 99"),
        ({"lean": False}, "starts from"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(UserError, match=message):
        fedlean.frontier(**keywords)
