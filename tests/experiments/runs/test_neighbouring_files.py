"""Files that differ in one cell give a private model of one form, and the same other rows."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from command_line import config
from hypothesis import example, given, settings
from hypothesis import strategies as st

from experiments import models
from experiments.runs import planning, predictions, sources
from fed_core.errors import UserError
from fed_core.imports import keras

ROWS = np.arange(48)
SITES = ROWS % 3
COLUMNS = {  # Each has cells that could be read in two ways, and the domain of its name.
    "cost": ([f"{1000 + 7 * i:,}" for i in ROWS], "cost=0:2000"),
    "dose": ([f"{1 + i / 8:.3f}" for i in ROWS], "dose=0:9"),
    "share": (["0"] * 48, "share=0:9"),
    "code": (["01", "1"] * 24, "code=01|1|x|é"),
    "grade": (["1", "2", "3"] * 16, "grade=0|1|2|3"),
    "day": (
        [f"{1 + i % 2}/{1 + i % 3}/2020" for i in ROWS],
        "day.days=18000:19000,day.month=1|2|3|4,day.weekday=Mon|Tue|Wed|Thu|Fri|Sat|Sun,day.hour=0|9",
    ),
}
LABELS = {"label=0|1|2": [0, 1] * 24, "label=01|1|x": ["01", "1"] * 24, "label=0:9": ROWS % 5}
CELLS = st.sampled_from(
    [
        *("", "NA", "0", "2", "-1", "0.5", "1,23", "1,234", "5%", "$5", "5 kg", "007", "1e30"),
        *("x", "é", "True", "Total", "label", "13/1/2020", "1/13/2020", "1/2/2020 9:00"),
    ]
)
FORMATS = st.sampled_from(["", "--decimal=,", "--missing=-1,2", "--nostandardize"])


def prepared(path, *args):
    """Returns a private run's data, its model, and its settings with all their defaults."""
    asked = config(f"--data={path}", "--dp=example", "--noise_multiplier=1", *args)
    data = sources.load(sources.of(asked), asked.random_seed)
    model = models.choose(asked.model, data)
    return data, model, planning.resolve(asked, data, model)


def public_parts(data, model, resolved):
    """Returns all that decides the model, but for the rows that it is trained on."""
    encoder = vars(data.encoder), data.class_names, data.target_mean, data.target_scale
    sizes = {name: x.shape for name, (x, _) in data.clients.items()}
    unused = {"metric": None}  # It judges the model, and a private run chooses nothing by it.
    return encoder, data.kind, sizes, model.name, resolved.values() | unused


def changed_rows(first, second):
    """Counts the rows that differ in their features or their label, or in where they went."""
    count = 0
    for one, other in zip(*([*data.clients.values(), data.test] for data in (first, second))):
        differ = [(a != b).reshape(len(a), -1).any(1) for a, b in zip(one, other, strict=True)]
        count += np.any(differ, 0).sum()
    return count


def saved_form(data, model, _):
    """Returns the exported model's configuration."""
    keras.backend.clear_session()
    config = models.exportable(model.model_fn(), data).to_json()
    return json.loads(re.sub(r'"shared_object_id": \d+', '"shared": 0', config))


def neighbours(folder, name, label, row, cell, *args, separator=","):
    """Returns the runs of a table of one feature and a label, without and with the cell."""
    feature = name if name in COLUMNS else "share"
    cells, domain = COLUMNS[feature]
    table = pd.DataFrame({"site": SITES, feature: cells, "label": LABELS[label]}, dtype=object)
    args += ("--client_column=site", f"--domains={domain},{label}")
    args += ("--date_order=mdy",) * (name == "day")
    runs = []
    for value in (table.loc[row, name], cell):
        table.loc[row, name] = value
        table.to_csv(folder / "t.csv", index=False, sep=separator)
        runs.append(prepared(folder / "t.csv", *filter(None, args)))
    return runs


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.sampled_from([*COLUMNS, "label"]),
    st.sampled_from(list(LABELS)),
    st.sampled_from([0, 20, 47]),
    CELLS,
    FORMATS,
    st.sampled_from(",;"),
)
@example("cost", "label=0|1|2", 20, "1,23", "", ",")
@example("day", "label=0|1|2", 20, "13/1/2020", "", ",")
@example("code", "label=0|1|2", 20, "x", "", ",")
@example("label", "label=01|1|x", 20, "x", "", ",")
@example("label", "label=0:9", 20, "", "", ",")
@example("label", "label=0:9", 20, "1e30", "", ",")
@example("share", "label=0|1|2", 20, "5%", "--missing=-1,2", ",")
def test_one_cell_of_a_table_changes_only_its_own_row(
    tmp_path_factory, name, label, row, cell, flag, separator
):
    folder = tmp_path_factory.mktemp("table")
    try:
        first, second = neighbours(folder, name, label, row, cell, flag, separator=separator)
    except UserError:
        return  # A file that is refused gives no model.
    assert public_parts(*first) == public_parts(*second)
    assert changed_rows(first[0], second[0]) <= 1


@pytest.mark.parametrize("name, cell", [("share", "5%"), ("code", "x"), ("day", "1/13/2020")])
def test_one_cell_changes_nothing_in_the_exported_model_but_weights(tmp_path, name, cell):
    first, second = neighbours(tmp_path, name, "label=0|1|2", 20, cell)
    assert changed_rows(first[0], second[0]) == 1
    assert saved_form(*first) == saved_form(*second)


@pytest.mark.parametrize("high, shape", [(255, (12, 5, 1)), (300, (12, 5))])
@pytest.mark.parametrize("value", [256, -1, 0.5])
def test_the_declared_range_tells_pictures_from_a_table(tmp_path, high, shape, value):
    x, runs = np.random.default_rng(0).uniform(0, 200, (48, 12, 5)), []
    for x[20, 0, 0] in (200, value):
        np.savez(tmp_path / "a.npz", x=x, y=ROWS % 2, client=SITES)
        runs.append(prepared(tmp_path / "a.npz", f"--domains=*=0:{high},label=0|1"))
    assert public_parts(*runs[0]) == public_parts(*runs[1])
    assert changed_rows(runs[0][0], runs[1][0]) == 1 and runs[1][0].test[0].shape[1:] == shape


@pytest.mark.parametrize(
    "content, label, message",
    [
        ("w;y\n0,5;0\n1,5;1\n", "y", "give the --decimal mark"),
        ("w,y\n1,0\n2,\n3,1\n", "y", "row 3, column 'y': an empty cell is no label"),
        ("w,y\n1,0\n2,1\n3,0\nTotal,1\n", "y", "row 5 seems to hold units, a header or totals"),
        ("w,y\n13/1/2020,0\n14/1/2020,1\n", "y", "give --date_order"),
        ("w,y\n1,0\né,1\n", "y", "not utf-8 text"),
        ("0,1,2\n5,5,1\n", "2", "may be a name or a place"),
    ],
)
def test_what_only_the_rows_could_tell_is_asked_for(tmp_path, content, label, message):
    (tmp_path / "t.csv").write_text(content, "cp1252")
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / "t.csv", "--domains=*=0:9,label=0|1", f"--label_column={label}")


def test_a_private_model_predicts_percentages(tmp_path):
    _, (data, model, _) = neighbours(tmp_path, "share", "label=0|1|2", 20, "5%")
    exported = models.exportable(model.model_fn(), data)
    rows = predictions.read(exported, tmp_path / "t.csv", {}, {"missing": None})
    assert rows.inputs["share"][19:22].tolist() == [0, 0.05, 0]
