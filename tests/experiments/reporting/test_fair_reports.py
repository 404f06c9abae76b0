"""A report ranks only what compares, from files that are whole."""

import json
import pathlib
import shutil
import types

import pandas as pd
import pytest
from command_line import config, planned

import fed_data
import simple_fedavg
from experiments import report
from experiments.config.command_options import Question
from experiments.folders import run_folder
from experiments.reporting import comparable, report_tables, results
from experiments.runs import logs, run, sources
from fed_core.errors import UserError

SAMPLE = pathlib.Path(__file__).parents[1] / "run_v1"
SMALL = ["--num_clients=4", "--noprogress"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def job(*args):
    return run.Run(config(*args))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def made_up(folder, reaches=3, rounds=12, manifest=None, **changed):
    """A finished run that sends 100 bytes a round, and meets a target of 0.9 at round `reaches`."""
    folder = shutil.copytree(SAMPLE, pathlib.Path(folder))
    saved = manifest or json.loads((folder / "run.json").read_text())
    changed = {"total_rounds": rounds, "rounds_per_eval": 1} | changed
    edit(folder / "run.json", **saved | {"flags": saved["flags"] | changed})
    index = pd.RangeIndex(rounds + 1, name="round")
    scores = 0.1 + 0.8 * (index >= reaches - 2)
    edit(folder / "summary.json", rounds=rounds, test_accuracy=scores[-1])
    totals = {"total_uplink_bytes": 100 * index, "total_downlink_bytes": 100 * index}
    pd.DataFrame({"test_accuracy": scores, **totals}, index).to_csv(folder / "metrics.csv")
    return folder


def comparison(*folders, **more):
    """Lists folders such as `a/seed_0` as a comparison in the working directory, and loads it."""
    runs = [
        {"variant": f[0], "point": {}, "seed": int(f[-1]), "folder": f, "error": None} | more
        for f in folders
    ]
    run_folder.write(pathlib.Path("comparison.json"), {"runs": runs})
    return results.load([pathlib.Path()])


def test_a_run_that_is_being_extended_has_not_finished():
    made_up("a/seed_0")
    made_up("b/seed_0", rounds=4, total_rounds=12)  # It was stopped on the way.
    made_up("b/seed_1", rounds=4, random_seed=1)  # Its turn never came.
    made_up("c/seed_0", rounds=4)
    every = ("a/seed_0", "b/seed_0", "b/seed_1", "c/seed_0")
    assert [variant.name for variant in comparison(*every, rounds=12).variants] == ["a"]
    # Release 0.1.0 did not list the rounds, so c may be meant to be short; its row then says so.
    rows = report_tables.final(comparison(*every))
    assert [(row["variant"], row["after_rounds"]) for row in rows] == [("a", 12), ("c", 4)]
    with pytest.raises(UserError, match="It has not finished"):
        results.load([pathlib.Path("b/seed_0")])


def test_an_extension_sets_the_earlier_summary_aside():
    folder = shutil.copytree(SAMPLE, pathlib.Path("r"))
    with job(*SMALL, "--model=linear", "--output_dir=r").folder.claimed(""):
        assert not (folder / "summary.json").exists()
        assert (folder / "summary.earlier.json").read_text() == (
            SAMPLE / "summary.json"
        ).read_text()


@pytest.mark.parametrize(
    ("first", "second", "saving"),
    [
        ([4, 12], [4, 4], 2),
        ([4, 12], [4, 99], None),  # It misses the target in the slow seed.
        ([4, 12], [4, None], None),  # Its run of that seed fails.
        ([4, 12], [4], 1),  # It was run with one seed.
        ([6, 99], [3, 12], 2),
    ],
)
def test_the_saving_is_over_the_same_seeds(first, second, saving):
    folders = []
    for name, seeds in (("a", first), ("b", second)):
        for seed, reaches in enumerate(seeds):
            folders.append(f"{name}/seed_{seed}")
            if reaches:
                made_up(folders[-1], reaches, random_seed=seed)
    row = report_tables.to_target(comparison(*folders), Question(0.9))[1]
    assert (row["uplink_saving"], row["seeds"]) == (saving, len(second))


def test_only_variants_with_the_same_held_out_rows_and_columns_are_ranked_together():
    rows = pd.RangeIndex(200)
    table = pd.DataFrame({"a": rows % 7, "b": rows % 11, "y": rows % 2})
    table.to_csv("t.csv", index=False)
    table.to_csv("moved.csv", index=False)
    table.assign(a=rows % 5).to_csv("other.csv", index=False)
    variants = {
        "a": [],
        "b": ["--partition=iid", "--num_blocks=2", "--test_fraction=0.2", "--data=moved.csv"],
        "c": ["--drop_columns=b"],
        "d": ["--split=ordered"],
        "e": ["--validation_fraction=0.1"],
        "f": ["--data=other.csv"],
    }
    for name, own in variants.items():
        made_up(f"{name}/seed_0", manifest=job("--data=t.csv", *own).folder.manifest)
    groups = comparable.groups(comparison(*(f"{name}/seed_0" for name in variants)))
    assert ["".join(v.name for v in g.variants) for g in groups] == ["ab", "c", "d", "e", "f"]
    assert "--drop_columns b" in groups[1].title
    with pytest.raises(UserError, match="cannot choose --test_fraction"):
        planned(["--grid=test_fraction=0.1,0.5"])


def test_each_group_has_its_own_tables(capsys):
    made_up("runs/a"), made_up("runs/b", reaches=9, test_fraction=0.5)
    report.main(["runs", "--output_dir=out"])
    for name, variant in (("to_target", "a"), ("to_target_2", "b")):
        table = pd.read_csv(f"out/tables/{name}.csv")
        assert table[["variant", "uplink_saving"]].to_numpy().tolist() == [[variant, 1]]
    for text in (capsys.readouterr().out, pathlib.Path("out/report.html").read_text()):
        assert "Data 2: --test_fraction 0.5" in text


def rows_of(*parts):
    return {row.tobytes() for x, _ in parts for row in x}


def test_a_model_is_not_tested_on_rows_that_it_was_trained_on(monkeypatch):
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    first = job(*SMALL, "--model=linear", "--total_rounds=2", "--output_dir=first")
    first.train()
    shutil.copy("first/model.keras", "moved.keras")
    (record,) = sources.trained_rows("moved.keras", sources.of(first.plan))
    assert record == first.data.trained
    # Release 0.1.0 saved the same model without the record.
    shutil.copytree(SAMPLE, "old")
    run.models.exportable(first.model.model_fn(), first.data).save("old/model.keras")
    for model in ("moved.keras", "old/model.keras"):
        again = job(f"--model={model}", "--random_seed=1")
        assert rows_of(again.data.test) == rows_of(first.data.test)
    with pytest.raises(UserError, match="trained on 180 of the 180 validation rows"):
        job("--model=moved.keras", "--validation_fraction=0.1")
    leaky = job("--model=moved.keras", "--random_seed=1", "--nokeep_split")
    assert rows_of(leaky.data.test) & rows_of(*first.data.clients.values())


@pytest.mark.parametrize("split", ["random", "ordered", "clients"])
def test_trained_rows_are_known_in_a_table_that_has_grown(split):
    rows = pd.RangeIndex(300)
    table = pd.DataFrame({"site": rows % 10, "x": rows, "y": rows**2 % 17 + 0.5})
    options = {"client_column": "site", "split": split, "standardize": False}
    first = fed_data.load(table[:200], **options)
    second = fed_data.load(table, seed=1, trained=[first.trained], **options)
    assert len(second.test[1]) == 60
    assert not rows_of(second.test) & rows_of(*first.clients.values())
    with pytest.raises(UserError, match="trained on 160 of the 200 test rows"):
        fed_data.load(table[200:], test=table[:200], trained=[first.trained])


TEXT = (SAMPLE / "metrics.csv").read_text()
HEADER, *ROWS = TEXT.splitlines(keepends=True)


def history_of(content):
    folder = pathlib.Path("r")
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)
    (folder / "metrics.csv").write_text(content)
    return results.load([folder]).first.history


def test_metrics_cut_anywhere_are_refused_or_give_the_same():
    whole = history_of(TEXT)
    for length in range(0, len(TEXT), 3):
        try:
            found = history_of(TEXT[:length])
        except UserError as error:
            assert "metrics.csv is not as the run wrote it" in str(error)
        else:
            pd.testing.assert_frame_equal(found, whole, rtol=1e-4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (HEADER, "has no rounds"),
        (HEADER + ROWS[0] + ROWS[2], "lacks 1 of rounds 0 to 2, the first being 1"),
        (TEXT.replace("1.2611604", "\0" * 9), "line 3 has NUL bytes"),
        (TEXT.replace("1.2611604", "odd?"), "line 3, column 'train_loss', has 'odd"),
        (HEADER + "looks good\n" + "".join(ROWS), "line 2, column 'round'"),
        (HEADER + ROWS[0] + "".join(ROWS), "line 3 has no round of its own"),
        (TEXT.replace("0.80501", "0.90501"), "last test_accuracy is 0.905"),
    ],
    ids=range(7),
)
def test_damaged_metrics_are_refused_with_the_cause(content, cause):
    with pytest.raises(UserError, match=cause):
        history_of(content)


def test_metrics_saved_again_give_the_same():
    saved = "\ufeff" + HEADER + ",,\n" + "\n".join(reversed(ROWS)).rstrip()
    pd.testing.assert_frame_equal(history_of(saved), history_of(TEXT))
    noted = TEXT.replace("test_auc", "test_auc,remarks").replace("10400,\n", "10400,,slow\n")
    assert "slow" in noted
    pd.testing.assert_frame_equal(history_of(noted), history_of(TEXT))


def test_cut_clients_are_refused():
    folder = shutil.copytree(SAMPLE, pathlib.Path("r"))
    (folder / "clients.csv").write_text((SAMPLE / "clients.csv").read_text()[:140])
    with pytest.raises(UserError, match="clients.csv .* ends at round 1 of 2"):
        results.load([folder]).first.clients("round", "examples")


def test_a_run_that_resumes_with_cut_metrics_says_so(monkeypatch):
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    folder = shutil.copytree(SAMPLE, pathlib.Path("r"))
    (folder / "metrics.csv").write_text(HEADER + ROWS[0] + ROWS[1][:9])
    summary = job(*SMALL, "--model=linear", "--output_dir=r", "--total_rounds=20").train()
    assert summary["rounds_not_logged"] == 2
    assert summary["total_bytes"] == 20 * (10416 + 10400)
    assert results.load([folder]).first.reached(0.1) is None


def test_rounds_logged_by_the_last_release_get_their_total_on_resuming():
    folder = shutil.copytree(SAMPLE, pathlib.Path("r"))
    sink = logs.sinks(
        types.SimpleNamespace(path=folder, manifest=run_folder.read_manifest(folder))
    )[0]
    sink.open(3)
    sink.close()
    assert list(pd.read_csv(folder / "metrics.csv")["total_bytes"][1:]) == [20816, 41632]


def test_a_sink_drops_what_a_crash_left_and_keeps_a_note(tmp_path):
    path = tmp_path / "m.csv"
    sink = simple_fedavg.CsvSink(path)
    path.write_bytes(b"round,a\r\n1,5\r\n0,4\r\n\0\0\0,7\r\n3,8\r\n4")
    sink.open(2)
    sink.close()
    assert path.read_text() == "round,a\n1,5\n0,4\n"
    path.write_text("round,a\n0,4\nmy note\n")
    with pytest.raises(UserError, match="line 3 is no round"):
        sink.open(1)
    assert "my note" in path.read_text()
