import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fed_data
from fed_core.errors import UserError
from fed_data.tables import csv_files

HEADER = "site,age,dose,diet,outcome\n"
ROWS = [
    f"{'AB'[i % 2]},{30 + i},{i / 4 + 0.1},{['meat', 'fish', 'none'][i % 3]},{'ny'[i % 5 > 1]}\n"
    for i in range(20)
]
TABLE = HEADER + "".join(ROWS)
COLUMNS = {"client_column": "site", "label_column": "outcome"}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return fed_data.load(path, **COLUMNS | options)

    return load


def rows_of(data):
    parts = data.clients | {"test": data.test}
    return {name: (x.tolist(), y.tolist()) for name, (x, y) in parts.items()}


def cell(row, column, value):
    """Returns the table with another value in a row, numbered as in a spreadsheet."""
    rows = [line.split(",") for line in TABLE.splitlines()]
    rows[row - 1][rows[0].index(column)] = value
    return "".join(",".join(cells) + "\n" for cells in rows)


def test_a_table_is_read_and_described(load):
    data = load(cell(4, "dose", "?"), split="ordered", standardize=False)
    x, y = data.clients["A"]
    mean = np.mean([i / 4 + 0.1 for i in range(16) if i != 2])
    np.testing.assert_allclose(x[:2], [[30, 0.1, 0, 1, 0], [32, mean, 0, 0, 1]], rtol=1e-6)
    assert (y[:2].tolist(), data.class_names) == ([0, 1], ("n", "y"))
    for fact in ("2 clients", "16 training rows", "4 test rows", "diet (3)", "mean: dose (1)"):
        assert fact in data.description


SAVED_AGAIN = {
    "semicolons and decimal commas": (TABLE.replace(",", ";").replace(".", ","), {}),
    "quoted decimal commas": (re.sub(r"(\d)\.(\d+)", r'"\1,\2"', TABLE), {"decimal": ","}),
    "tabs": (TABLE.replace(",", "\t"), {}),
    "CRLF and a byte-order mark": ("\ufeff" + TABLE.replace("\n", "\r\n"), {}),
    "old Mac line ends": (TABLE.replace("\n", "\r"), {}),
    "header case and spaces": (" Site , AGE,Dose ,diet,Outcome \n" + "".join(ROWS), {}),
    "spaces around values": (TABLE.replace(",", " , "), {}),
    "all quoted": (re.sub(r"[^,\n]+", r'"\g<0>"', TABLE), {}),
    "blank rows": ("\n" + HEADER + "\n" + " \n".join(ROWS) + ",,,,\n\n", {}),
    "an empty last column": (TABLE.replace("\n", ",\n"), {}),
    "an index column": (pd.read_csv(io.StringIO(TABLE)).to_csv(), {}),
    "a title": ("Trial 7\n\n" + TABLE, {"skip_rows": 2}),
    "no header": ("".join(ROWS), {"column_names": HEADER}),
    "names beside a header": (TABLE, {"column_names": HEADER}),
    "UTF-16": (TABLE.encode("utf-16"), {"encoding": "utf-16"}),
    "a row with no label": (TABLE + "A,99,1.5,fish,\n", {}),
}


@pytest.mark.parametrize("name", SAVED_AGAIN)
def test_a_table_saved_again_gives_the_same_rows(load, name):
    content, options = SAVED_AGAIN[name]
    assert rows_of(load(content, **options)) == rows_of(load(TABLE))


def with_column(values):
    return (
        HEADER[:-1] + ",z\n" + "".join(f"{ROWS[i % 20][:-1]},{v}\n" for i, v in enumerate(values))
    )


REFUSED = {
    r"t.csv, row 7, column 'dose': 'high' is a word": cell(7, "dose", "high"),
    r"row 9, column 'age': 'old'": cell(7, "age", "old").replace(HEADER, HEADER + "\n\n"),
    r"row 5, column 'dose': 'inf' is not finite": cell(5, "dose", "inf"),
    r"row 6, column 'diet': '4' is a number in a column of words": cell(6, "diet", "4"),
    r"row 3, column 'site': an empty cell names no client": cell(3, "site", ""),
    r"row 22, column 1: 'Total' marks a row of totals": TABLE + "Total,7,4,,\n",
    r"row 4 has 6 columns": cell(4, "dose", "1,5"),
    r"row 1202 has 3 columns": HEADER + "".join(ROWS) * 60 + "A,31,2",
    r"row 1202 has 6 columns": HEADER + "".join(ROWS) * 60 + "A,31,2,5,fish,y\n",
    r"row 2, column 2: '1,234' may be a fraction or thousands": "site;n;outcome\nA;1,234;y\n",
    r"several columns named 'age'": TABLE.replace("dose", " age"),
    r"column 3 has values but no name": TABLE.replace("dose", ""),
    r"names 'outcome', which is no column.*`column_names`": "".join(ROWS),
    r"t.csv is empty": "\n",
    r"t.csv has no rows": HEADER,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_doubtful_table_is_refused_with_the_place(load, message):
    with pytest.raises(UserError, match=message):
        load(REFUSED[message])


def test_a_stray_word_is_found_past_the_parser_s_first_chunk(load):
    with pytest.raises(UserError, match="row 140002, column 'age': 'x'"):
        load(HEADER + "".join(ROWS) * 7000 + "A,x,1,fish,y\n")


@given(st.lists(st.text(st.characters(blacklist_categories="CZM"), min_size=1), max_size=4))
def test_ids_stay_text(tmp_path_factory, drawn):
    ids = {"007", "7", "7.0", "NA", "O'Brien", "=1+1", "<script>", 'a,"b"'}
    ids |= {name for name in drawn if name.isascii()}
    path = tmp_path_factory.mktemp("ids") / "t.csv"
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("id", "x", "y"), *((n, "a", y) for n in ids for y in "ny")])
    assert set(fed_data.load(path, client_column="id", alike_clients="keep").clients) == ids


def test_rows_without_a_label_are_counted(load):
    assert "Left out 1 row with no label" in load(cell(3, "outcome", "NA")).description


def test_marks_of_missing_values(load):
    marked = cell(7, "dose", "none").replace(",31,", ",-1,").replace(",0.1,", ",-1,")
    data = load(marked, missing=["dose=none", "age=-1"])
    assert "mean: age (1), dose (1)." in data.description
    assert "diet (3)" in data.description


def test_declared_categories_may_be_numbers_or_mixed(load):
    data = load(
        with_column(["1", "2", "3+", "2"] * 5), categorical_columns="z,age", drop_columns="dose"
    )
    assert data.encoder.categories["z"] == ("1", "2", "3+")
    assert len(data.encoder.categories["age"]) == 16


@pytest.mark.parametrize(
    "labels, options, names",
    [
        ([1, 2], {}, ("1", "2")),
        ([-1, 1], {}, ("-1", "1")),
        ([5, 20, 100], {"task": "classification"}, ("5", "20", "100")),
        ([0, 1, 3], {"task": "classification"}, ("0", "1", "2", "3")),
        ([0, 1, 4], {"label_threshold": 0}, ("at most 0", "above 0")),
        ([1, 2, 3], {"task": "regression"}, ()),
        ([1, 2, 3.5], {}, ()),
    ],
)
def test_tasks_and_classes(labels, options, names):
    data = fed_data.load(
        pd.DataFrame({"x": labels * 9, "y": labels * 9}), standardize=False, **options
    )
    assert data.class_names == names
    for (x,), y in zip(*data.test):
        if "label_threshold" in options:
            assert y == (x > 0)
        else:
            assert x == float(names[y] if names else y[0])


def test_whole_labels_need_a_task():
    with pytest.raises(UserError, match="`task='classification'`, `task='regression'`"):
        fed_data.load(pd.DataFrame({"x": range(9), "y": [1, 2, 3] * 3}))


def test_a_dataframe_s_own_types(load):
    table = pd.read_csv(io.StringIO(TABLE))
    typed = table.astype({"age": "Int64", "diet": "category", "site": "string"})
    assert rows_of(fed_data.load(typed, **COLUMNS)) == rows_of(load(TABLE))
    by_site = {site: rows.drop(columns="site") for site, rows in table.groupby("site")}
    assert list(fed_data.load(by_site, label_column="outcome").clients) == ["A", "B"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "007.csv").write_text(TABLE)
    pd.read_csv(io.StringIO(TABLE)).iloc[:, ::-1].to_csv(tmp_path / "7.TSV", sep="\t", index=False)
    return tmp_path


def test_a_folder_has_a_client_in_each_file(folder):
    for stray in ("README.md", "notes.txt", ".DS_Store", "._7.csv"):
        (folder / stray).write_bytes(b"\xff")
    (folder / "idle.csv").write_text(HEADER)
    data = fed_data.load(folder, label_column="outcome", split="ordered")
    assert list(data.clients) == ["007", "7"]
    assert rows_of(data)["007"] == rows_of(data)["7"]
    assert re.search(r"no rows: \S+idle.csv.*Not read: README.md, notes.txt", data.description)


def test_a_client_column_wins_over_file_names(folder):
    assert list(fed_data.load(folder, **COLUMNS).clients) == ["A", "B"]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("c.csv", TABLE.replace("dose", "mg"), r"lacks the column 'mg' of \S+c.csv"),
        ("c.csv", "site,age,diet,outcome\nA,1,fish,y\n", "c.csv lacks the column 'dose'"),
        ("c.csv", cell(3, "age", "x"), "c.csv, row 3, column 'age'"),
        ("7.csv", TABLE, "the same client"),
    ],
)
def test_a_file_that_differs_is_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        fed_data.load(folder, label_column="outcome")


def test_test_data_inside_the_folder_never_trains(folder):
    (folder / "held.csv").write_text(HEADER + "C,40,1,nuts,maybe\n")
    data = fed_data.load(folder, test=folder / "held.csv", **COLUMNS)
    assert sum(len(y) for _, y in data.clients.values()) == 40
    assert data.client_test["C"][0][0, 2:].tolist() == [0, 0, 0]
    assert re.search("diet=nuts.*No training row has the label maybe", data.description)


def test_train_and_test_files_are_a_split_and_not_two_clients(tmp_path):
    (tmp_path / "train.csv").write_text(TABLE)
    (tmp_path / "test.csv").write_text(HEADER + ROWS[0])
    assert len(fed_data.load(tmp_path, **COLUMNS).test[1]) == 1
    with pytest.raises(UserError, match="`test_fraction` has no effect"):
        fed_data.load(tmp_path, test_fraction=0.5, **COLUMNS)
    with pytest.raises(UserError, match="with other rows"):
        fed_data.load(tmp_path / "train.csv", test=tmp_path / "train.csv", **COLUMNS)
    (tmp_path / "test.csv").write_text(HEADER)
    with pytest.raises(UserError, match="test.csv has no rows"):
        fed_data.load(tmp_path, **COLUMNS)


@pytest.mark.filterwarnings("error")
def test_a_client_may_have_no_value_in_a_column(folder):
    (folder / "c.csv").write_text(re.sub("meat|fish|none", "", TABLE))
    data = fed_data.load(folder, label_column="outcome", drop_columns="site")
    assert not data.clients["c"][0][:, 2:].any()
    assert "encoded as none: diet (20)" in data.description


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extra", [",", ",9"])
def test_chunks_change_nothing_and_hide_no_long_row(load, monkeypatch, extra):
    table = with_column(["", "", "True", "False", "True"] * 4)
    whole = rows_of(load(table))
    monkeypatch.setattr(csv_files, "_HEAD", 3)
    monkeypatch.setattr(csv_files, "_CELLS_AT_ONCE", 6)
    assert rows_of(load(table)) == whole
    for row in (6, 7):
        with pytest.raises(UserError, match=f"row {row} has 6 columns"):
            load(cell(row, "outcome", "y" + extra))


@pytest.mark.parametrize("before", [0, 1100])
@pytest.mark.parametrize("marks", [('"', '"'), ('"big', '15"'), ('"a', '"b'), ('"open', "a")])
@pytest.mark.parametrize("dropped", [(), "z"])
def test_stray_quotes_swallow_no_rows(load, before, marks, dropped):
    cells = ["a"] * (before + 3) + [marks[0], "a", marks[1]] + ["a"] * 9
    with pytest.raises(UserError, match=f"t.csv, row {before + 5}, column 6: a quote"):
        load(with_column(cells), drop_columns=dropped)


def test_a_note_may_span_lines(load):
    noted = with_column(['"Well, then.\nCall, or write."'] * 20)
    assert rows_of(load(noted, drop_columns="z")) == rows_of(load(TABLE))


@pytest.mark.parametrize(
    "codes",
    [("01", "02"), ("0250.1", "250.1"), ("250.1", "250.10"), (f"{10**17}", f"{10**17 + 1}")],
)
def test_codes_stay_as_written(load, codes):
    table = with_column(sorted(codes * 10))
    assert load(table, categorical_columns="z").encoder.categories["z"] == codes
    for task in (None, "classification"):
        assert load(table, label_column="z", task=task).class_names == codes


def test_whole_numbers_may_be_spelled_differently_in_different_files(load, tmp_path):
    with pytest.raises(UserError, match="row 4, column 'z': '1.0' is another spelling of '1'"):
        load(with_column(["1", "2", "1.0", "2"] * 5), categorical_columns="z")
    (tmp_path / "t.csv").write_text(with_column(["1", "2"] * 10))
    (tmp_path / "u.csv").write_text(with_column(["1.0", "2.0"] * 10))
    data = fed_data.load(tmp_path, categorical_columns="z", **COLUMNS)
    assert data.encoder.categories["z"] == (1, 2)
    assert fed_data.load(tmp_path, label_column="z").class_names == ("1", "2")


@pytest.mark.parametrize(
    "content, options",
    [
        (TABLE + "Average,9,9,,\n", {"client_column": None}),
        (TABLE + "Total,9,9,,\nAverage,9,9,,\n", {}),
        (cell(2, "site", "Total"), {}),
    ],
)
def test_a_summary_row_is_refused(load, content, options):
    with pytest.raises(UserError, match="marks a row of totals or averages"):
        load(content, **options)


@pytest.mark.parametrize("form", ["{}th", "Decile {}", "{}-99"])
def test_words_with_numbers_are_categories(load, form):
    assert "z (16)" in load(with_column(form.format(i) for i in range(10, 30))).description


@pytest.mark.parametrize("dropped", [(), "Unnamed: 0"])
def test_an_index_that_pandas_named_is_no_feature(load, dropped):
    again = lambda text: pd.read_csv(io.StringIO(text)).to_csv()
    assert rows_of(load(again(again(TABLE)), drop_columns=dropped)) == rows_of(load(TABLE))


def test_dropping_the_label_is_not_suggested(load):
    with pytest.raises(UserError, match=r"with `categorical_columns=\['outcome'\]`$"):
        load(cell(6, "outcome", "4"))


def test_a_folder_for_each_client_is_explained(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "data.csv").write_text(TABLE)
    with pytest.raises(UserError, match=r"in folders \(a\).*a.csv"):
        fed_data.load(tmp_path)
