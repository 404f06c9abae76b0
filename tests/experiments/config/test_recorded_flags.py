"""Folders of release 0.1.0, and of today, outlive new flags and changed defaults."""

import dataclasses
import json
import math
import pathlib
import shutil

import pandas as pd
import pytest
from command_line import config, planned

from experiments import compare
from experiments.comparisons import training
from experiments.config import settings
from experiments.folders import run_folder
from experiments.migrations import old_flags
from experiments.reporting import results
from experiments.runs import planning, run
from fed_core.errors import UserError
from fed_core.imports import keras

SAMPLE = pathlib.Path(__file__).parents[1] / "run_v1"
COMMAND = [
    "--num_clients=4",
    "--model=linear",
    "--total_rounds=2",
    "--noprogress",
]  # It made SAMPLE.


@pytest.fixture(autouse=True)
def no_report(monkeypatch, tmp_path):
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def later_release(monkeypatch):
    """Calling it adds three flags, and changes a plain default and one that follows the data."""

    def upgrade():
        like, before = settings.OPTIONS["progress"], old_flags._before
        added = {"opt_in": (False, False), "better": (True, False), "place": (False, True)}
        for name, (default, free) in added.items():
            option = dataclasses.replace(like, name=name, default=default, free=free)
            monkeypatch.setitem(settings.OPTIONS, name, option)
            monkeypatch.setattr(settings.Settings, name, default, raising=False)
        decay = dataclasses.replace(settings.OPTIONS["weight_decay"], default=0.5)
        monkeypatch.setitem(settings.OPTIONS, "weight_decay", decay)
        monkeypatch.setattr(old_flags, "_before", lambda *run: before(*run) | {"better": False})
        monkeypatch.setattr(old_flags, "_FREE", old_flags._FREE | {"place"})
        monkeypatch.setattr(planning, "_ROUNDS_PER_EVAL", 7)

    return upgrade


def job(*args, **later):
    """`later` has the values of flags that a later release adds."""
    given = config(*args)
    return run.Run(given.with_values(later | {"set_by_user": given.set_by_user | later.keys()}))


def begun(*args):
    """Returns the folder of a run that was stopped before its first round."""
    started = job(*args)
    with started.folder.claimed(""):
        return started.folder.path


def test_the_first_release_s_folder_is_found_and_trains_as_it_did():
    folder = shutil.copytree(SAMPLE, pathlib.Path("runs/digits-0123abcd"))
    shutil.rmtree(folder / "checkpoints")
    (folder / "summary.json").unlink()
    again = job(*COMMAND)
    assert again.folder.path == folder
    again.train()
    then, now = (pd.read_csv(path / "metrics.csv") for path in (SAMPLE, folder))
    columns = then.columns.drop("seconds")
    pd.testing.assert_frame_equal(now[columns], then[columns], rtol=1e-3)


@pytest.mark.parametrize("made_by", ["the first release", "this one"])
@pytest.mark.parametrize("place", [[], ["--output_dir=runs/digits-0123abcd"]])
def test_a_later_release_resumes_with_the_old_values(later_release, made_by, place):
    folder = pathlib.Path("runs/digits-0123abcd")
    if made_by == "this one":
        begun(*COMMAND, f"--output_dir={folder}")
    else:
        shutil.copytree(SAMPLE, folder)
    later_release()
    resumed = job(*COMMAND, *place, place=True)
    assert resumed.folder.path == folder
    assert resumed.older_defaults == {"better": False, "weight_decay": 0, "rounds_per_eval": 10}
    assert job(*COMMAND, "--output_dir=new").plan.better
    assert job(*COMMAND, opt_in=True).folder.path != folder
    with pytest.raises(UserError, match="--better was False and is now True"):
        job(*COMMAND, f"--output_dir={folder}", better=True)


@pytest.mark.parametrize("flag", ["--compression=drive", "--client_learning_rate=0.7"])
@pytest.mark.parametrize("records_defaults", [True, False])
def test_a_flag_that_was_given_is_not_taken_for_a_default(flag, records_defaults):
    folder = begun(*COMMAND, flag)
    if not records_defaults:
        saved = json.loads((folder / "run.json").read_text())
        del saved["defaulted"], saved["derived"]
        (folder / "run.json").write_text(json.dumps(saved))
    assert job(*COMMAND).folder.path != folder == job(*COMMAND, flag).folder.path
    with pytest.raises(UserError, match=flag.replace("=", " was ")):
        job(*COMMAND, f"--output_dir={folder}")


def test_a_comparison_keeps_its_folder_and_its_defaults(later_release):
    folder = pathlib.Path("runs/compare-e8f7d447")  # What release 0.1.0 named it.
    shutil.copytree(SAMPLE, folder / "a/seed_0")
    listed = {"variant": "a", "point": {}, "seed": 0, "folder": "a/seed_0", "error": None}
    run_folder.write(folder / "comparison.json", {"runs": [listed]})
    later_release()
    entries = planned([*COMMAND, "--variant=a:"])
    assert training._folder(entries) == folder
    compare.main([*COMMAND, "--variant=a:", "--seeds=0,1"])
    (variant,) = results.load([folder]).variants
    assert [(r.flags["better"], r.flags["weight_decay"]) for r in variant.runs] == [(False, 0)] * 2


def test_a_run_of_the_first_release_goes_on_without_its_model_s_compiled_loss(tmp_path):
    layers = keras.layers
    model = keras.Sequential([layers.Dense(10, None, True, "zeros", input_dim=64)])
    model.compile(loss="categorical_hinge", loss_weights=[50.0])
    model.save(tmp_path / "m.keras")
    command = [*COMMAND, "--model=m.keras", "--output_dir=old"]
    folder = begun(*command)
    saved = run_folder.read(folder / "run.json")
    assert saved.pop("own_loss")
    run_folder.write(folder / "run.json", saved)
    job(*command).train()
    cross_entropy_of_equal_logits = pytest.approx(math.log(10), rel=1e-5)
    assert pd.read_csv(folder / "metrics.csv").test_loss[0] == cross_entropy_of_equal_logits
    assert not job(*command, "--total_rounds=3").plan.own_loss
    new = job(*command, "--output_dir=new").plan
    assert new.own_loss
    assert not old_flags.joining(new, run_folder.read_manifest(folder)).own_loss
