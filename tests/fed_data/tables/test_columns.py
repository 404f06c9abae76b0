"""What a column becomes. These stop before standardization, which takes most of a load's time."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fed_data
from fed_core.errors import UserError
from fed_data import ambiguity
from fed_data.partitioning import blocks
from fed_data.readers import files
from fed_data.tables import amounts, table_examples
from fed_data.tables.sheets import Sheet

NAN = np.nan


def examples(columns, **options):
    frame = pd.DataFrame(columns)
    if "label" not in frame:
        frame["label"] = np.resize(["n", "y"], len(frame))
    sheets = lambda given: [Sheet("t", frame, None, given.decimal)]
    read = lambda given: table_examples.examples("t", sheets(given), [], given)
    return ambiguity.read_or_explain(read, fed_data.Options(**options))


@pytest.mark.parametrize(
    "cells, decimal, numbers",
    [
        (["20%", "7.5 %", "0", "-1%", ""], None, [0.2, 0.075, 0, -0.01, NAN]),
        (["$1,234.50", "($7)", "-$2", "$-3", "9"], None, [1234.5, -7, -2, -3, 9]),
        (["1.234,5 €", "12\u00a0000 €", "−3 €"], ",", [1234.5, 12000, -3]),
        (["1'234", "12,34,567", "１２"], ".", [1234, 1234567, 12]),
        ([f"{n} kg" for n in range(6)], None, range(6)),
        ([f"CHF {n}.5" for n in range(6)], None, np.arange(6) + 0.5),
    ],
)
def test_amounts_are_numbers(cells, decimal, numbers):
    frame = pd.DataFrame({"z": cells, "label": "n"})
    found = table_examples.examples("t", [Sheet("t", frame, None, decimal)], [], fed_data.Options())
    np.testing.assert_array_equal(found.x.z, numbers)
    assert f"Read as numbers: z ({cells[0]})." in found.notes


@given(st.integers(-(10**12), 10**12), st.sampled_from(["", "€", " %"]))
def test_a_grouped_number_is_read_back_under_either_mark(cents, unit):
    english = f"{cents / 100:,.2f}{unit}"
    german = english.translate(str.maketrans(",.", ".,"))
    value = pytest.approx(cents / (10_000 if "%" in unit else 100), rel=1e-15)
    assert amounts.parse(english, ".").value == value == amounts.parse(german, ",").value
    assert amounts.parse(english, ",").value is amounts.parse(german, ".").value is None


def test_a_mark_of_a_gap_is_not_the_percentage_of_its_value():
    found = examples({"z": ["30%", "0.3"]}, missing=["z=0.3"])
    np.testing.assert_array_equal(found.x.z, [0.3, NAN])
    assert not found.sentinels


def test_each_file_has_its_own_decimal_mark():
    frame = pd.DataFrame({"z": ["1,234", None], "label": ["n", "y"]})
    sheets = [Sheet("a", frame, None, "."), Sheet("b", frame, None, ",")]
    found = table_examples.examples("t", sheets, [], fed_data.Options())
    np.testing.assert_array_equal(found.x.z, [1234, NAN, 1.234, NAN])


@pytest.mark.parametrize(
    "cells, problem, fix",
    [
        (["20%", "0.3", "5%"], "'0.3' is not in %", {"missing": ["z=0.3"]}),
        (["$5", "€5", "$6"], "'€5' is not in \\$", {"missing": ["z=€5"]}),
        (["1,234", "5"], "may be a fraction or thousands", {"decimal": "."}),
        (["1,5", "5"], "no number with the decimal mark '.'", {"decimal": ","}),
        (["01/02/2024", "03/04/2024"], "could be swapped", {"date_order": "dmy"}),
        (["2024-02-30", "2024-02-03"], "'2024-02-30' is not a date", {"missing": ["z=2024-02-30"]}),
        (["Jan-20", "Feb-20"], "is not a date", {"categorical_columns": ["z"]}),
        ([[1], [2]], "is not one value", {"drop_columns": ["z"]}),
    ],
)
def test_what_is_ambiguous_is_refused_with_a_fix(cells, problem, fix):
    with pytest.raises(ambiguity.AmbiguityError, match=problem) as raised:
        examples({"z": cells})
    assert raised.value.fix == fix


def test_all_doubts_are_named_with_options_that_pass():
    columns = {
        "site": ["Bern", "bern", "Genf", "Genf"] * 5,
        "age": ["old", *range(19)],
        "day": ["01/02/2024", "03/04/2024"] * 10,
        "dose": [-1, np.inf, *range(18)],
        "label": [1, 2, 3, 4] * 5,
    }
    given = {"client_column": "site", "missing": ["dose=-1"]}
    with pytest.raises(
        ambiguity.AmbiguityError, match="'site'.*'age'.*'day'.*'dose'.*label"
    ) as raised:
        fed_data.load(pd.DataFrame(columns), **given)
    assert raised.value.fix == {
        "alike_clients": "merge",
        "missing": ["dose=-1", "age=old", "dose=inf"],
        "date_order": "dmy",
        "task": "classification",
    }


def test_spellings_are_one_category_unless_the_column_is_declared():
    cells = ["Male", "Male", "male", "MALE.", "Zoë", "Zoë", "Zoe\u0308", None]
    found = examples({"z": cells, "label": ["yes", "Yes", "yes", "no"] * 2})
    assert found.x.z.tolist()[:7] == ["Male"] * 4 + ["Zoë"] * 3
    assert set(found.y) == {"no", "yes"} and "'Yes' as 'yes' in label" in " ".join(found.notes)
    declared = examples({"z": cells}, categorical_columns="z")
    assert list(declared.x.z.cat.categories) == ["MALE.", "Male", "Zoë", "male"]


def test_client_ids_that_are_alike_are_merged_or_kept():
    columns = {"c": ["1", "1.0", "007", "7", "Bern", "Bern", "bern"], "z": range(7)}
    with pytest.raises(UserError, match="'1' and '1.0', 'Bern' and 'bern'"):
        examples(columns, client_column="c")
    owners = lambda how: examples(columns, client_column="c", alike_clients=how).owners.tolist()
    assert owners("merge") == ["1", "1", "007", "7", "Bern", "Bern", "Bern"]
    assert owners("keep") == columns["c"]


FORMS = ["%Y-%m-%dT%H:%M:%S+02:00", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%a, %d %B %Y %H:%M"]
MOMENTS = st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1))


@given(MOMENTS, st.sampled_from([*FORMS, None]))
def test_a_date_in_any_form_gives_the_same_features(moment, form):
    times = [moment.replace(second=0, microsecond=0), *[datetime.datetime(2024, 1, 31, 23, 5)] * 2]
    x = examples({"t": [time.strftime(form) if form else time for time in times] + [None]}).x
    days = [(time - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1) for time in times]
    np.testing.assert_allclose(x["t.days"], [*days, NAN], atol=1e-9)
    if times[0].weekday() != 2:
        assert x["t.weekday"].tolist()[:2] == [times[0].strftime("%a"), "Wed"]


def test_the_order_of_a_date_s_fields_is_the_user_s():
    months = lambda order: examples({"t": ["01/02/2024", "03/04/2024"]}, date_order=order).x
    assert months("dmy")["t.month"].tolist() == [2, 4]
    assert months("mdy")["t.month"].tolist() == [1, 3]
    with pytest.raises(UserError, match="`date_order` has no effect"):
        examples({"z": [1, 2]}, date_order="dmy")


@pytest.mark.parametrize(
    "part, grouped, names, phases",
    [
        ("weekday", None, ["Mon", "Fri", "Sun"], [2, 0, 1]),
        ("season", None, ["winter", "spring", "autumn"], [0, 2, 1]),
        ("month", None, ["3", "9", "12"], [2, 1, 0]),
        ("hour", "day:6-17,night:18-5", ["day", "night"], [1, 0, 1]),
        ("weekday", "rest:Sat|Sun,work:Mon|Fri", ["rest", "work"], [0, 1, 1]),
    ],
)
def test_a_part_of_a_date_is_the_block(part, grouped, names, phases):
    options = {"block_column": f"When.{part}", "blocks": grouped}
    found = examples(
        {"when": ["2023-12-31 23:00", "2024-09-02 09:30", "2024-03-01 05:59"]}, **options
    )
    assigned, named = blocks.assign(found, found.y, ("n", "y"), fed_data.Options(**options))
    assert (named, assigned.tolist()) == (names, phases)


def test_a_passenger_list_needs_only_its_label():
    rows = np.arange(600)
    columns = {
        "PassengerId": rows + 1,
        "Name": [f"Smith{i}, {'Mr' if i % 2 else 'Mrs'}. Jo" for i in rows],
        "Ticket": [f"PC {17000 + i}" if i % 4 == 0 else str(113000 + i) for i in rows],
        "Cabin": [f"C{i % 90}" if i % 5 == 0 else "" for i in rows],
        "Boat": np.resize(["1", "2", "13", "D", ""], 600),
        "port_id": rows % 280,
        "paid": rows,
    }
    found = examples(columns)
    assert list(found.x) == ["Name", "Cabin", "Boat", "port_id", "paid"]
    assert (found.reading.texts, found.reading.embedded) == (["Name"], ["port_id"])
    assert "Left out as ids: PassengerId, Ticket." in found.notes
    amounts = examples(columns, numeric_ids="amounts").x
    assert amounts.PassengerId.dtype == amounts.port_id.dtype == float


def test_codes_with_leading_zeros_and_dates_in_digits_are_no_amounts(tmp_path):
    rows = ["01234,20240320,20000000,y", "99501,20240321,20150000,n", "02134,,19990101,y"] * 4
    (path := tmp_path / "t.csv").write_text("\n".join(["zip,day,price,label", *rows]))
    read = lambda **options: files.read(path, None, fed_data.Options(**options)).x
    x = read()
    assert list(x) == ["zip", "day.days", "day.weekday", "price"]
    assert list(x.zip[:3]) == ["01234", "99501", "02134"] and x.price[1] == 20150000
    np.testing.assert_equal(x["day.days"][:3].to_numpy(), [19802, 19803, NAN])
    assert list(x["day.weekday"][:2]) == ["Wed", "Thu"]
    assert list(read(numeric_ids="amounts").iloc[0]) == [1234, 20240320, 20000000]


@pytest.mark.parametrize("name", ["ZIP Code", "zip", "homeZipCode", "post_code", "PLZ"])
def test_postcodes_are_categories(name):
    columns = {name: [98001, 98002, 98040] * 4, "zip_population": [900, 800, 700] * 4}
    x = examples(columns).x
    assert list(x[name].cat.categories) == ["98001", "98002", "98040"]
    assert x.zip_population.dtype == examples(columns, numeric_ids="amounts").x[name].dtype == float
