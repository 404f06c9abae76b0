import json
import os
import subprocess
import sys

import pytest
from command_line import planned

from experiments import cli, compare
from fed_core.errors import UserError


def with_no_reader(*args, cwd=None):
    """Runs Python with both outputs in a pipe whose reader has gone, and returns its status."""
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        return subprocess.run([sys.executable, *args], stdout=pipe, stderr=pipe, cwd=cwd).returncode


def test_a_run_finishes_when_nobody_reads_its_output(tmp_path):
    args = "--model=linear", "--total_rounds=2", "--output_dir=r"
    assert with_no_reader("-m", "experiments.train", *args, cwd=tmp_path) == 0
    assert json.loads((tmp_path / "r/summary.json").read_text())["rounds"] == 2
    assert (tmp_path / "r/report.html").exists() and (tmp_path / "r/model.keras").exists()


@pytest.mark.parametrize("binary", ["compare", "predict", "report"])
def test_a_closed_pipe_changes_no_exit_status(binary):
    call = lambda arg: with_no_reader("-m", f"experiments.{binary}", arg)
    assert (call("--help"), call("--unknown")) == (0, 1)


def parsed(command):
    return cli.parse(compare.FLAGS, command.split())[0]


@pytest.mark.parametrize(
    ("command", "name", "expected"),
    [
        ("--domains=a=0:1 --domains b=x|y", "domains", ["a=0:1", "b=x|y"]),
        ('--drop_columns="a,b" --lean -drop_columns=c,"a,b"', "drop_columns", ["a,b", "c"]),
        ("--missing=a --missing= --missing=b", "missing", ["b"]),
        ("--blocks=day:6-17 --blocks=night:18-5", "blocks", "day:6-17,night:18-5"),
        ("--flagfile=f", "seeds", ["1", "2"]),
        ("--flagfile f --seeds=3 --seeds=4", "seeds", ["3", "4"]),
    ],
)
def test_a_repeated_list_keeps_all_its_items(command, name, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f").write_text("--seeds=1\n--seeds=2\n")
    assert parsed(command)[name] == expected


def test_two_headers_are_refused():
    with pytest.raises(UserError, match="--column_names is given twice"):
        parsed("--column_names=a,b --column_names=a,c")


def test_a_variant_s_list_replaces_the_base_s_and_two_grids_of_a_flag_are_one():
    grids = "--grid=batch_size=1,2", "--grid=batch_size=2,3"
    plan = planned(["--seeds=0", "--missing=a", "--variant=v: --missing=b", *grids])
    found = [(entry.config.missing, entry.config.batch_size) for entry in plan]
    assert found == [(("b",), 1), (("b",), 2), (("b",), 3)]
