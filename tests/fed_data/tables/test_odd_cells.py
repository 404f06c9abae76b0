"""One cell never decides how the others are read, and a code for a gap is never an amount."""

import re

import numpy as np
import pandas as pd
import pytest

import fed_data
from fed_core.errors import UserError
from fed_data import ambiguity
from fed_data.encoders import Reading
from fed_data.readers import files
from fed_data.tables import new_rows
from fed_data.tables.sheets import Sheet

ROWS = range(200)
THOUSANDS = [f"{1000 + 7 * i:,}" for i in ROWS]
DAYS = [f"{1 + i % 12}/{1 + i % 7}/2020" for i in ROWS]
AMOUNTS = [20 + i % 50 for i in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(columns, **options):
        pd.DataFrame({"y": ["n", "y"] * 100} | columns).to_csv(tmp_path / "t.csv", index=False)
        return ambiguity.read_or_explain(
            lambda given: files.read(tmp_path / "t.csv", None, given), fed_data.Options(**options)
        )

    return read


def with_cell(cells, odd):
    return [*cells[:20], odd, *cells[21:]]


@pytest.mark.parametrize(
    "name, cells, odd, options",
    [
        ("cost", THOUSANDS, "1,23", {}),
        ("day", DAYS, "13/1/2020", {"date_order": "mdy"}),
        ("day", ["2020-01-05"] * 200, "soon", {}),
        ("day", [f"2020-01-{1 + i % 28}" for i in ROWS], "12:30", {}),
        ("day", ["2020-01-05 03:04:05.123456789"] * 200, "9999-12-31", {}),
        ("day", DAYS, "1/1/0202", {"date_order": "mdy"}),
        ("age", AMOUNTS, "5%", {}),
        ("code", [f"{i % 20:03}" for i in ROWS], "$5", {}),
        ("zip", [98000 + i % 9 for i in ROWS], "9800.5", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_odd_cell_is_named_and_the_others_are_read_as_without_it(
    read, name, cells, odd, options
):
    with pytest.raises(UserError, match=re.escape(f"row 22, column '{name}': '{odd}'")) as raised:
        read({name: with_cell(cells, odd)}, **options)
    assert raised.value.fix == {"missing": [f"{name}={odd}"]}
    mended = read({name: with_cell(cells, odd)}, **options, **raised.value.fix).x
    pd.testing.assert_frame_equal(mended.drop(20), read({name: cells}, **options).x.drop(20))


@pytest.mark.parametrize(
    "odd, fix", [("045", {"numeric_ids": "amounts"}), ("05", {"categorical_columns": ["z"]})]
)
def test_one_leading_zero_does_not_make_codes(read, odd, fix):
    with pytest.raises(UserError, match=f"row 22, column 'z': '{odd}' has a leading") as raised:
        read({"z": with_cell(AMOUNTS, odd)})
    assert raised.value.fix == fix


def test_an_order_of_dates_is_neither_taken_from_one_cell_nor_overridden(read):
    with pytest.raises(UserError, match="row 22, column 'day': '13/1/2020'.*`date_order`"):
        read({"day": with_cell(DAYS, "13/1/2020")})
    days = [f"{1 + i % 28}/3/2020" for i in ROWS]
    assert read({"day": days}).reading.dates == {"day": "dmy"}
    with pytest.raises(UserError, match="'13/3/2020' is not a date in the order mdy"):
        read({"day": days}, date_order="mdy")


@pytest.mark.parametrize("labels", [[0, 1], [1, 2, 3, 4], [0.25, 0.75]])
def test_one_label_does_not_make_a_regression(labels):
    y = with_cell(labels * 50, 0.5)
    with pytest.raises(UserError, match="row 20: the label 0.5 is unlike the others"):
        fed_data.load(pd.DataFrame({"x": 1, "y": y}))


def test_one_value_does_not_make_a_table_of_pictures_or_several_labels_of_one():
    x, y = np.full((200, 6, 5), 200.0), np.eye(2)[np.arange(200) % 2]
    x[20, 0, 0] = 256
    with pytest.raises(UserError, match="as pictures do, except in row 20"):
        fed_data.load((x, y))
    y[30] = 1
    with pytest.raises(UserError, match="one-hot, except in row 30"):
        fed_data.load((x[:, 0], y))


@pytest.mark.parametrize("low, high, code", [(-5, 35, -200), (600, 2000, -200), (1, 5, 99)])
@pytest.mark.parametrize("name", ["z", "y"])
def test_a_code_for_a_gap_is_named(read, low, high, code, name):
    values = np.where(np.arange(200) % 8 == 3, code, np.linspace(low, high, 200))
    with pytest.raises(UserError, match=f"row 5, column '{name}': '{code}.* 25 rows") as raised:
        read({"x": 1, name: values})
    assert raised.value.fix == {"missing": [f"{name}={code}"]}
    for options, count in ((raised.value.fix, 0), ({"outliers": "keep"}, 25)):
        found = read({"x": 1, name: values}, **options)
        assert np.sum((found.y if name == "y" else found.x.z) == code) == count


@pytest.mark.parametrize("values", [range(-1, 99), range(-200, 0, 2), range(100), [0, 5, 99, 99]])
def test_an_amount_that_is_spelled_like_a_code_is_an_amount(read, values):
    assert read({"z": np.resize(values, 200)}).x.z.notna().all()


def test_an_older_run_s_table_is_read_as_it_was(read):
    columns = {
        "cost": with_cell(THOUSANDS, "1,23"),
        "day": with_cell(DAYS, "13/1/2020"),
        "zip": [98000 + i % 9 for i in ROWS],
        "z": [-200, *AMOUNTS[1:-1], -200],
    }
    found = read(columns, date_order="mdy", legacy_reading=True)
    assert found.x.loc[0, ["cost", "zip", "z"]].tolist() == [1, 98000, -200]
    assert found.reading.dates == {"day": "dmy"}


@pytest.mark.parametrize("distinct", [20, 200])
def test_no_free_text_is_quoted(distinct):
    comments = [f"ward {i % distinct} was cold and loud" for i in ROWS]
    comments += ["My ward is 4B", "my ward is 4b"]
    frame = pd.DataFrame({"comment": comments, "y": ["n", "y"] * 101})
    assert "ward" not in fed_data.load(frame, split="ordered").description


def test_a_model_s_column_is_not_filled_by_its_twin():
    inputs = new_rows.Inputs({"b": False, "B": False}, {}, Reading())
    frame, options = pd.DataFrame({"B": [2], "b": [1]}), fed_data.Options()
    assert new_rows.read([Sheet("t", frame)], inputs, options).inputs == {"b": [1], "B": [2]}
    with pytest.raises(UserError, match="lacks the column 'B'"):
        new_rows.read([Sheet("t", frame[["b"]])], inputs, options)
