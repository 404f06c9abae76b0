import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import config

import compression
import fed_data
from experiments.config import data_messages, fields
from experiments.config.data_options import DataOptions
from experiments.config.settings import OPTIONS
from experiments.runs import sources
from fed_core.errors import UserError


def test_importing_the_flags_is_light():
    code = "import sys, experiments.config.settings; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_option_is_a_flag():
    options = {field.name for field in dataclasses.fields(fed_data.Options)}
    options.remove("base")  # It follows from --model.
    assert set(fields.declared(DataOptions)) == options | {
        "dataset",
        "data_dir",
        "data",
        "test_data",
    }


def test_an_empty_source_makes_way_for_the_other():
    assert config("--dataset=digits", "--dataset=", "--data=a.csv").data


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--data=a.csv", "--dataset=digits"], "remove it"),
        (["--test_data=a.csv"], "needs --data"),
        (["--data="], "--data is empty"),
        (["--dataset="], "--dataset is empty"),
        (["--data=a.csv", "--client_column="], "--client_column is empty"),
        (["--data=a.csv", "--test_data="], "--test_data is empty"),
        (["--dataset=mnist"], "must be one of"),
        (["--label_column=y"], "--label_column has no effect on the dataset digits"),
        (["--data_dir=."], "no effect on digits"),
        (["--partition=natural"], "names no clients"),
        (["--num_blocks=11"], "--num_blocks=11 is more than the 10 labels"),
        (["--task=regression"], "is a class"),
    ],
)
def test_useless_flags_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        sources.load(sources.of(config(*arguments)), seed=0)


def test_the_flags_offer_every_codec_and_every_option_in_the_table():
    options = {option for row in compression.METHODS.values() for option in row.options}
    assert options <= set(OPTIONS)
    assert set(compression.METHODS) <= set(re.findall(r"\w+", OPTIONS["compression"].help))


def test_python_reads_keywords_and_the_command_line_reads_flags():
    with pytest.raises(UserError, match="`num_blocks=11` is more"):
        fed_data.load_dataset("digits", num_blocks=11)
    text = "`task='regression'` `test` `drop_columns=['a b', 'c,d']` `own` `task=?`"
    assert data_messages.with_flag_names(text) == (
        "--task=regression --test_data --drop_columns='a b,\"c,d\"' `own` `task=?`"
    )


def test_fed_data_names_no_flag():
    sources = Path(fed_data.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if re.search(r"--[a-z{]", path.read_text())]
