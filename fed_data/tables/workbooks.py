"""Reads Excel's workbooks. A sheet is then parsed as the CSV file that it would be saved as."""

import csv
import dataclasses
import datetime
import io
import itertools
import re
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import python_calamine as calamine

from fed_core.errors import UserError
from fed_data import unpacking
from fed_data.ambiguity import AmbiguityError
from fed_data.options import Options
from fed_data.phrases import as_text, key, listing
from fed_data.tables import csv_files, formulas
from fed_data.tables.formulas import Place
from fed_data.tables.sheets import Sheet, TrainingTable, expected_keys

SUFFIXES = (".xlsx", ".xlsm", ".xls")
MAX_CELLS = 30_000_000  # From A1 to a sheet's last row and column, empty ones included.
_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Za-z]+)(\d+)["'][^>/]*>""")
_SHARED = re.compile(rb"""t=["']s["'][^>]*>\s*<(?:\w+:)?v>(\d+)""")
_STRING_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")
_UNCALCULATED = "#UNCALCULATED!"
_DAMAGE = (
    *(calamine.CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError),
    *(EOFError, KeyError, NotImplementedError),
)


def read(path: Path, options: Options, trained_on: TrainingTable | None = None) -> Sheet:
    """Returns the sheet that `options` names, or the only one, or the only one with the label."""
    try:
        if is_packed := zipfile.is_zipfile(path):  # An .xls is not, and has 17 million cells.
            _check_size(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            name, others = _choice(path, book, options, trained_on)
            grid = book.get_sheet_by_name(name, load_merged_cells=True)
            rows = grid.to_python(False, preserve_errors=True, empty_as_none=True)
        if not options.legacy_reading:
            _mark(rows, formulas.in_xlsx(path, name) if is_packed else formulas.in_xls(rows))
            _unmerge(rows, grid.merged_cell_ranges)
            rows = [list(map(_duration_as_seconds, cells)) for cells in rows]
    except _DAMAGE as error:
        raise UserError(f"{path} is not an Excel workbook ({error}); save it again.") from error
    decimal, text = options.decimal or ".", io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(c, decimal) for c in r] for r in rows)
    del rows, grid
    stated = dataclasses.replace(options, decimal=decimal)
    content = text.getvalue().replace("\r", "").encode()
    sheet = csv_files.parse(path, content, ",", options.skip_rows or 0, stated, trained_on)
    if _UNCALCULATED.encode() in content:
        _refuse_uncalculated(sheet, options, trained_on)
    notes = [f"Sheet: {name}; not read: {listing(others)}."] if others else []
    # A number that was typed as text has its writer's decimal mark, which a workbook does not keep.
    return sheet._replace(decimal=options.decimal, notes=(*notes, *sheet.notes))


def _choice(
    path: Path, book: Any, options: Options, trained_on: TrainingTable | None
) -> tuple[str, list]:
    """Returns the name of the sheet to read, and those of the others."""
    names = [s.name for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    found = [name for name in names if key(name) == key(options.sheet or name)]
    if not found:
        raise UserError(f"{path} has no `sheet` {options.sheet!r}; it has {listing(names, 20)}.")
    if len(found) > 1:
        grids = ((name, book.get_sheet_by_name(name, load_merged_cells=False)) for name in names)
        heads = {name: grid.to_python(nrows=100) for name, grid in grids}
        names = [name for name in names if heads[name]] or names[:1]
        expected = expected_keys(options, trained_on)
        cells = lambda name: map(key, itertools.chain(*heads[name]))
        found = [name for name in names if not set(expected).isdisjoint(cells(name))] or names
        pairs = itertools.permutations(found, 2)
        notes = {one for one, other in pairs if _explains(heads[one], heads[other], expected)}
        found = [name for name in found if name not in notes] or found
    if len(found) > 1:
        largest = max(found, key=lambda name: sum(map(len, heads[name])))
        raise AmbiguityError(
            f"{path} has the sheets {listing(found, 20)}; name the `sheet`.", sheet=largest
        )
    return found[0], [name for name in names if name != found[0]]


def _explains(notes: list[list], table: list[list], expected: Collection[str]) -> bool:
    """Whether a column of one sheet lists the label and most other names in another's header."""
    headers = ({*map(key, cells)} - {""} for cells in table)
    header = next((names for names in headers if not names.isdisjoint(expected)), set())
    listed = (header.intersection(map(key, cells)) for cells in zip(*notes))
    return any(2 * len(names) > len(header) > 1 for names in listed)


def _mark(rows: list[list], uncalculated: list[Place]) -> None:
    """Marks these cells. calamine's grid ends at the last value, so they may lie beyond it."""
    if uncalculated:
        height, width = (1 + max(places) for places in zip(*uncalculated))
        width = max(width, len(rows[0]) if rows else 0)
        rows += ([] for _ in range(height - len(rows)))
        for cells in rows:
            cells += [None] * (width - len(cells))
    for row, column in uncalculated:
        rows[row][column] = _UNCALCULATED


def _unmerge(rows: list[list], ranges: list[tuple[Place, Place]]) -> None:
    """Gives each cell of a merged range its value, in the rows that hold anything else.

    So a title stays one cell, and a record whose cells all span two rows stays one row.
    """
    for (top, left), (bottom, right) in ranges:
        for cells in rows[top : bottom + 1]:
            others = itertools.chain(cells[:left], cells[right + 1 :])
            if left < len(cells) and any(cell not in (None, "") for cell in others):
                cells[left : right + 1] = [rows[top][left]] * len(cells[left : right + 1])


def _duration_as_seconds(value: object) -> object:
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


def _refuse_uncalculated(sheet: Sheet, options: Options, trained_on: TrainingTable | None) -> None:
    """Raises if a column that is read has a formula with no value."""
    problem = (
        "has a formula that was never calculated. Open the workbook in a spreadsheet program, "
        "recalculate and save it"
    )
    if _UNCALCULATED in sheet.frame:
        raise UserError(f"The header of {sheet.name} {problem}.")
    for name, cells in sheet.frame.items():
        is_read = key(name) not in map(key, options.drop_columns)
        is_read = key(name) in map(key, trained_on.columns) if trained_on else is_read
        if is_read and len(rows := cells.index[cells.astype(str) == _UNCALCULATED]):
            raise UserError(
                f"{sheet.name}, row {rows[0]}, column {name!r} {problem}; or name the column in "
                "`drop_columns`."
            )


def _cell(value: Any, decimal: str) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return as_text(value).replace(".", decimal)
    return value.value if isinstance(value, calamine.CellError) else str(value)


def _check_size(path: Path) -> None:
    """Refuses a workbook too large for calamine, which holds a sheet as a dense grid."""
    unpacking.check_zip(path, limit := unpacking.table_limit(path))
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if not any(name.lower().endswith("workbook.xml") for name in names):
            raise zipfile.BadZipFile("it has no workbook.xml")
        shared = (archive.read(name) for name in names if "sharedstrings" in name.lower())
        lengths = dict(enumerate(map(len, _STRING_END.split(b"".join(shared)))))
        for name in names:
            rows, columns, size, rest = 0, 0, 0, b""
            with archive.open(name) as file:
                while piece := file.read(2**22):
                    text = rest + piece
                    letters, numbers = list(zip(*_CELL.findall(text))) or ((), ())
                    rows = max([rows, *map(int, set(numbers))])
                    columns = max([columns, *map(formulas.column_number, set(letters))])
                    size += sum(lengths.get(int(index), 0) for index in _SHARED.findall(text))
                    rest = piece[-1000:]
            unpacking.check(path, size, limit)
            if rows * columns > MAX_CELLS:
                raise UserError(
                    f"{path} has a sheet of {rows:,} rows and {columns:,} columns, and may have "
                    f"{MAX_CELLS:,} cells. Delete any cell far from the table, or save it as CSV."
                )
