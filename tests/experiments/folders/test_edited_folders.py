"""Runs that were extended, or whose files or plug-ins are not as they should be."""

import json
import shutil

import pytest

from experiments import compare, train
from experiments.reporting import report_text, results
from experiments.runs import run
from fed_core.errors import UserError

BLOCKS = ["--model=linear", "--num_blocks=2", "--rounds_per_block=2", "--noprogress"]


@pytest.fixture(autouse=True)
def no_report(monkeypatch, tmp_path):
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)


def summary(folder, rounds):
    train.main([*BLOCKS, f"--output_dir={folder}", f"--total_rounds={rounds}"])
    return json.loads((folder / "summary.json").read_text()) | {"seconds_per_round": None}


def test_a_run_that_is_extended_or_has_lost_files(tmp_path):
    straight, extended = tmp_path / "straight", tmp_path / "extended"
    summary(extended, 3)
    assert summary(extended, 6) == summary(straight, 6)

    (extended / "model.keras").unlink()
    summary(extended, 6)
    assert (extended / "model.keras").exists()

    saved_again = (extended / "metrics.csv").read_text().replace(",", ";")
    (extended / "metrics.csv").write_text(saved_again)
    with pytest.raises(UserError, match="Save it with commas"):
        summary(extended, 7)
    assert (extended / "metrics.csv").read_text() == saved_again

    other = shutil.copytree(straight, tmp_path / "other")
    manifest = json.loads((other / "run.json").read_text())
    manifest["flags"]["label_column"], manifest["held_out"] = "another", "other rows"
    (other / "run.json").write_text(json.dumps(manifest))
    assert "different data or labels" in report_text.warnings(results.load([straight, other]))[0]


def test_compression_that_cannot_work_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / "half.py").write_text(
        "import compression\nclass Half(compression.Codec):\n    write = lambda _, x, seed: x\n"
    )
    with pytest.raises(UserError, match="must define write and read.*check_codec"):
        train.main(["--compression=half.py:Half"])
    with pytest.raises(UserError, match="Variant 'b': downlink_bits"):
        compare.main(["--variant=a:", "--variant=b: --downlink_bits=100"])
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("flag", ["model", "compression", "output_dir"])
def test_an_empty_value_is_refused(flag):
    with pytest.raises(UserError, match=f"--{flag} is empty"):
        train.main([f"--{flag}="])
