"""Tables as they are saved: encodings, titles, packed files, workbooks and Parquet."""

import csv
import datetime
import gzip
import io
import lzma
import struct
import zipfile

import arro3.core
import arro3.io
import numpy as np
import pandas as pd
import pytest

import fed_data
from fed_core.errors import UserError
from fed_data import unpacking
from fed_data.readers import files

HEADER = "site,age,share,label\n"
BODY = "".join(
    f"{['Genève', 'Zürich', 'Bern'][i % 3]},{20 + i},{i / 8},{'ny'[i % 2]}\n" for i in range(40)
)
TABLE = HEADER + BODY
FRAME = pd.read_csv(io.StringIO(TABLE))


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return files.read(tmp_path / name, None, fed_data.Options(**options))

    return read


def workbook(merged=(), settings="", **sheets):
    """Returns an .xlsx file. A sheet is rows of values, or XML. A cell of bytes is XML too."""
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    links = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"

    def xml(rows):
        def body(value):
            if isinstance(value, datetime.timedelta):
                return f' s="1"><v>{value / datetime.timedelta(1)}</v>'
            if isinstance(value, bytes):
                return value.decode()
            is_text = isinstance(value, str)
            return f' t="inlineStr"><is><t>{value}</t></is>' if is_text else f"><v>{value}</v>"

        cells = lambda n, row: "".join(f'<c r="{c}{n}"{body(v)}</c>' for c, v in zip("ABCD", row))
        return "".join(f'<row r="{n}">{cells(n, row)}</row>' for n, row in enumerate(rows, 1))

    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        listed = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
        book = f'<workbook {space} xmlns:r="{links}"><sheets>{listed}</sheets>{settings}</workbook>'
        archive.writestr("xl/workbook.xml", book)
        link = f'<Relationship Id="{{}}" Type="{links}/{{}}" Target="{{}}.xml"/>'.format
        linked = "".join(link(name, "worksheet", f"worksheets/{name}") for name in sheets)
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{linked}</Relationships>")
        root = link("book", "officeDocument", "xl/workbook")
        styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="46"/></cellXfs>'  # 46 is [h]:mm:ss.
        archive.writestr("xl/styles.xml", f"<styleSheet {space}>{styles}</styleSheet>")
        ranges = "".join(f'<mergeCell ref="{cells}"/>' for cells in merged)
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        for name, rows in sheets.items():
            data = f"<sheetData>{rows if isinstance(rows, str) else xml(rows)}</sheetData>"
            data += f"<mergeCells>{ranges}</mergeCells>"
            archive.writestr(f"xl/worksheets/{name}.xml", f"<worksheet {space}>{data}</worksheet>")
    return content.getvalue()


def old_workbook(rows):
    """Returns an .xls file of one sheet. A cell "" is a formula whose saved result is no text."""
    record = lambda kind, body=b"": struct.pack("<HH", kind, len(body)) + body
    begin = lambda part: record(0x809, struct.pack("<HH12x", 0x600, part))

    def cell(row, column, value):
        place = struct.pack("<HHH", row, column, 0)
        if value == "":
            return record(0x6, place + struct.pack("<B5xH6xHBH", 3, 0xFFFF, 3, 0x1E, 1))
        if isinstance(value, str):
            return record(0x204, place + struct.pack("<HB", len(value), 0) + value.encode())
        return record(0x203, place + struct.pack("<d", value))

    book = lambda at: begin(5) + record(0x85, struct.pack("<I2xBxc", at, 1, b"S")) + record(0xA)
    cells = (cell(r, c, value) for r, row in enumerate(rows) for c, value in enumerate(row))
    stream = book(len(book(0))) + begin(0x10) + b"".join(cells) + record(0xA)
    # A compound file: its header, the table of its sectors, its directory, and the stream.
    end, free = 0xFFFFFFFE, 0xFFFFFFFF
    header = bytes.fromhex("d0cf11e0a1b11ae1") + struct.pack("<16x5H6x", 0x3E, 3, 0xFFFE, 9, 6)
    header += struct.pack("<10I", 0, 1, 1, 0, 4096, end, 0, end, 0, 0)
    sectors = struct.pack("<10I", 0xFFFFFFFD, end, *range(3, 10), end)
    entry = lambda name, *fields: struct.pack(
        "<64sHBx3I36xIQ", name.encode("utf-16-le"), 2 * len(name) + 2, *fields
    )
    directory = entry("Root Entry", 5, free, free, 1, end, 0)
    directory += entry("Workbook", 2, free, free, free, 2, 4096)
    tables = header.ljust(512, b"\xff") + sectors.ljust(512, b"\xff")
    return tables + directory.ljust(512, b"\0") + stream.ljust(4096, b"\0")


def parquet(frame):
    typed = lambda c: arro3.core.Array(c.tolist(), arro3.core.DataType.string())
    columns = {name: typed(c) if c.dtype.kind == "O" else c.to_numpy() for name, c in frame.items()}
    arro3.io.write_parquet(arro3.core.Table.from_pydict(columns), content := io.BytesIO())
    return content.getvalue()


ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
SAVED = {
    "cp1252.csv": (TABLE.encode("cp1252"), "Encoding: Windows-1252"),
    "utf16.txt": (TABLE.replace(",", "\t").encode("utf-16"), "Encoding: UTF-16"),
    "unmarked.csv": (TABLE.encode("utf-16-le"), "Encoding: utf-16-le"),
    "a.csv.gz": (gzip.compress(TABLE.encode()), ""),
    "a.TSV.XZ": (lzma.compress(TABLE.replace(",", "\t").encode()), ""),
    "sep.csv": ("sep=;\n" + TABLE.replace(",", ";").replace(".", ","), ""),
    "title.csv": ("Trial 7\n\nBy:,us,,\n" + TABLE + "Source: ours\n", "title.csv, row 1, 3, 45"),
    "groups.csv": ("who,who,what,what\n" + HEADER + ",years,part,\n" + BODY, "1, 3"),
    "joined.csv": (TABLE.replace("Genève,50", f"\ufeff{HEADER}Genève,50"), "repeated headers"),
    "totals.csv": (TABLE + "Total,1580,,\nMean,39.5,,\n", "totals: totals.csv, row 42, 43"),
    "a.xlsx": (workbook(About=[["Ours"]], Data=[["Trial 7"], *ROWS]), "Data; not read: About"),
    "described.xlsx": (
        workbook(Notes=[[name, "Its meaning"] for name in FRAME], Data=ROWS),
        "Notes",
    ),
    "two_levels.xlsx": (
        workbook(
            ["A1:A2", "B1:C1", "D1:D2"],
            Data=[["site", "who", "", "label"], ["", "age", "share", ""], *ROWS[1:]],
        ),
        "titles or notes: two_levels.xlsx, row 1.",
    ),
    "from_r.csv": (
        FRAME.to_csv(quoting=csv.QUOTE_NONNUMERIC, index_label=False).replace("\n0,", '\n"0",'),
        "Left out the nameless first column",
    ),
    "a.parquet": (parquet(FRAME), ""),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_saved_another_way_is_the_same_and_the_summary_says_how(read, name):
    content, note = SAVED[name]
    found = read(name, content, client_column="site")
    pd.testing.assert_frame_equal(found.x, FRAME[["age", "share"]].astype(float))
    assert (found.owners.tolist(), found.y.tolist()) == (FRAME.site.tolist(), FRAME.label.tolist())
    assert note in " ".join(found.notes)


@pytest.mark.parametrize(
    "content, numbers",
    [
        ('z,y\n"1,234",n\n5,y\n', [1234, 5]),
        ('z,w,y\n"1,234","0,5",n\n5,"1,5",y\n', [1.234, 5]),
        ("z;w;y\n1.234;12,5%;n\n5;1,5%;y\n", [1234, 5]),
    ],
)
def test_two_numbers_settle_the_file_s_decimal_mark(read, content, numbers):
    assert read("a.csv", content).x.z.tolist() == numbers


def test_a_sentence_with_commas_may_span_lines_or_end_in_a_break(read):
    cells = ["Well, I lost it.\n", "\nNo, not that", "Hi, there\nBye"]
    found = read("a.csv", "text,y\n" + "".join(f'"{cell}",n\n' for cell in cells))
    assert found.x.text.tolist() == [cell.strip() for cell in cells]
    for gap in ("", " "):
        with pytest.raises(UserError, match="row 2, column 1: a quote"):
            read("a.csv", 'text,y\n"a,n\nb,y\n",n\n'.replace(",", f",{gap}"))


def test_the_sheet_is_asked_for_where_several_have_the_label(read):
    book = workbook(Old=ROWS[:9], New=ROWS)
    with pytest.raises(UserError, match="has the sheets Old, New; name the `sheet`"):
        read("a.xlsx", book)
    assert len(read("a.xlsx", book, sheet="old").y) == 8
    with pytest.raises(UserError, match="`sheet` has no effect"):
        read("a.csv", TABLE, sheet="Old")


def test_a_workbook_s_durations_are_seconds_and_merged_cells_share_their_value(read):
    rows = [["AB"[i // 3] * (i % 3 == 0), datetime.timedelta(hours=9 * i), "n"] for i in range(6)]
    book = workbook(["A1:C1", "A3:A5", "A6:A8"], Data=[["Title"], ["ward", "stay", "y"], *rows])
    x = read("a.xlsx", book).x
    assert x.to_dict("list") == {"ward": [*"AAABBB"], "stay": [9 * 3600 * i for i in range(6)]}
    assert read("a.xlsx", book, legacy_reading=True).x.ward.isna().sum() == 4


def test_a_merged_cell_is_in_the_rows_that_hold_anything_else(read):
    rows = [
        ["ward", "age", "y"],
        ["A"],
        ["", 1, "n"],
        ["", 2, "y"],
        ["B", 3, "n"],
        [],
        ["C", 4, "y"],
    ]
    x = read("a.xlsx", workbook(["A2:A4", "A5:A6", "B5:B6", "C5:C6"], Data=rows)).x
    assert x.to_dict("list") == {"ward": [*"AABC"], "age": [1, 2, 3, 4]}


@pytest.mark.parametrize("hours", [1, 9])
@pytest.mark.parametrize("form", ["{}:30:00".format, lambda h: datetime.timedelta(hours=h + 0.5)])
def test_durations_saved_as_text_are_seconds(read, form, hours):
    content = "stay,y\n" + "".join(f'"{form(hours * i)}",n\n' for i in range(40))
    assert read("a.csv", content).x.stay.tolist() == [3600 * hours * i + 1800 for i in range(40)]
    if hours == 9:
        assert read("a.csv", content, legacy_reading=True).x.select_dtypes(float).empty


def test_durations_in_the_format_of_a_time_are_not_read_as_dates(read):
    stays = ["01:30:00"] * 24 + ["1900-01-01 06:30:00"] * 16  # As calamine gives them.
    with pytest.raises(UserError, match=r"row 26.* is a date among times. Format durations as \[h"):
        read("a.csv", "stay,y\n" + "".join(f"{stay},n\n" for stay in stays))


@pytest.mark.parametrize("saved", ["", "<v/>", "<v></v>", "<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused(read, saved):
    def book(*values, settings='<calcPr fullCalcOnLoad="1"/>'):
        rows = [[1, f"><f>A2-1</f>{value}".encode(), "n"] for value in values]
        return workbook((), settings, About=[["Ours"]], Data=[["kg", "bmi", "y"], *rows])

    with pytest.raises(UserError, match="row 2, column 'bmi' has a formula that was never"):
        read("a.xlsx", book(saved, saved))
    assert list(read("a.xlsx", book(saved, saved), drop_columns="bmi").x) == ["kg"]
    assert read("a.xlsx", book("<v>0</v>", "<v>2</v>")).x.bmi.tolist() == [0, 2]
    assert read("a.xlsx", book("<v>0</v>", settings="")).x.bmi.tolist() == [0]


def test_empty_text_is_a_formula_s_result_only_if_it_was_saved(read):
    def book(saved):
        rows = [[1, f' t="str"><f>A2</f>{value}'.encode(), "n"] for value in ("<v>hi</v>", saved)]
        return workbook(Data=[["kg", "flag", "y"], *rows])

    assert read("a.xlsx", book("<v></v>")).x.flag.isna().tolist() == [False, True]
    with pytest.raises(UserError, match="row 3, column 'flag' has a formula that was never"):
        read("a.xlsx", book(""))


def test_rows_of_nothing_but_uncalculated_formulas_do_not_vanish(read):
    book = workbook(Data=[["kg", "y"], [1, "n"], [b"><f>A2</f>", b"><f>B2</f>"]])
    with pytest.raises(UserError, match="row 3, column 'kg' has a formula that was never"):
        read("a.xlsx", book)
    with pytest.raises(UserError, match="The header of .* has a formula that was never"):
        read("a.xlsx", workbook(Data=[[b"><f>Raw!A1</f>"] * 2] * 3))


def test_an_xls_file_s_column_of_formulas_with_no_result_is_refused(read):
    book = lambda last: old_workbook([["kg", "bmi", "y"], [1, "", "n"], [2, last, "y"]])
    with pytest.raises(UserError, match="row 2, column 'bmi' has a formula that was never"):
        read("a.xls", book(""))
    assert read("a.xls", book(7)).x.fillna(0).to_dict("list") == {"kg": [1, 2], "bmi": [0, 7]}


def test_a_row_that_says_y_for_yes_is_no_header(read):
    content = "comment,happy\n" + "".join(f"ward {i} was cold,{'ny'[i % 2]}\n" for i in range(40))
    with pytest.raises(UserError, match="`label_column` is needed.* the columns comment, happy"):
        read("a.csv", content)


def test_names_that_differ_only_in_case_are_two_columns(read):
    content = "b,B,c,y\n1,2,5,n\n3,4,6,y\n"
    assert read("a.csv", content).x.to_dict("list") == {"b": [1, 3], "B": [2, 4], "c": [5, 6]}
    found = read("a.csv", content, label_column="B", drop_columns="C", missing="b=3")
    assert found.y.tolist() == [2, 4] and list(found.x) == ["b", "y"] and found.x.b.isna()[1]


def test_rows_that_are_wider_than_the_header_are_not_shifted(read):
    for content in ("id,y\n1,n,5\n2,y,6\n", '"id","y"\n"1","n",\n"2","y",\n'):
        with pytest.raises(UserError, match="row 2 has 3 columns"):
            read("a.csv", content)


SHARD = '{"users": ["a"], "user_data": {"a": {"x": [%s], "y": [1]}}}'


@pytest.mark.parametrize(
    "content, problem",
    [
        ("[" * 200_000 + "]" * 200_000, "nested too deeply"),
        ('[{"age": 1}]', "no object with users and user_data. If it is a table, save it as CSV"),
        ('{"age": 1}\n{"age": 2}', "line 2 is malformed"),
        (SHARD % ("[" * 99 + "]" * 99), "'x' must be numbers"),
        (SHARD % 10**400, "'x' must be numbers"),
    ],
    ids=range(5),
)
def test_other_json_is_refused_in_a_line(read, content, problem):
    with pytest.raises(UserError, match=f"a.json.*{problem}"):
        read("a.json", content)


def test_a_census_pair_needs_only_its_label(tmp_path):
    (tmp_path / "a.data").write_text(BODY.replace(",", ", "))
    (tmp_path / "a.test").write_text("|1x3 Cross validator\n" + BODY.replace("\n", ".\n")[:-1])
    (tmp_path / "a.names").write_text("What the columns mean.")
    found = files.read(tmp_path, None, fed_data.Options(label_column="4"))
    assert found.is_test.tolist() == [False] * 40 + [True] * 40 and found.owners is None
    assert found.y.tolist() == ["n", "y"] * 40 and list(found.x) == ["1", "2", "3"]
    with pytest.raises(UserError, match=r"No training row has the label n\., y\., but for"):
        fed_data.load(tmp_path, label_column="4", categorical_columns="4")


def zeros():
    np.savez_compressed(content := io.BytesIO(), x=np.zeros((999, 99)), y=np.arange(999) % 2)
    return content.getvalue()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv.gz", gzip.compress(TABLE.encode() * 50)),
        ("a.xlsx", workbook(Data=ROWS * 9)),
        ("a.parquet", parquet(pd.concat([FRAME] * 50))),
        ("a.npz", zeros()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch, name, content):
    monkeypatch.setattr(unpacking, "MAX_TABLE_BYTES", 20_000)
    monkeypatch.setattr(unpacking, "MAX_ARRAY_BYTES", 20_000)
    with pytest.raises(UserError, match=f"{name} unpacks to more than"):
        read(name, content)


def test_a_cell_far_from_the_table_takes_no_memory(read):
    rows = "".join(f'<row><c r="{at}"><v>1</v></c></row>' for at in ("A1", "XFD1048576"))
    with pytest.raises(UserError, match="1,048,576 rows and 16,384 columns"):
        read("a.xlsx", workbook(Data=rows))


def test_a_shared_string_counts_at_each_use(read):
    rows = "".join(f'<row><c r="A{n}" t="s"><v>0</v></c></row>' for n in range(1, 4000))
    with zipfile.ZipFile(content := io.BytesIO(workbook(Data=rows)), "a") as archive:
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 30_000}</t></si></sst>")
    with pytest.raises(UserError, match="unpacks to more than 100 MB"):
        read("a.xlsx", content.getvalue())


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.parquet"])
def test_a_file_that_was_cut_short_is_named(read, name):
    with pytest.raises(UserError, match=f"{name} (cannot be unpacked|is not)"):
        read(name, SAVED[name][0][:-30])
