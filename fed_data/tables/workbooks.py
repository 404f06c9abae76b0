"""Reads Excel's workbooks. A sheet is then parsed as the CSV file that it would be saved as."""

import csv
import dataclasses
import io
import itertools
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import python_calamine as calamine

from fed_core.errors import UserError
from fed_data import unpacking
from fed_data.ambiguity import AmbiguityError
from fed_data.options import Options
from fed_data.phrases import as_text, key, listing
from fed_data.tables import csv_files
from fed_data.tables.sheets import Sheet, TrainingTable, expected_keys

SUFFIXES = (".xlsx", ".xlsm", ".xls")
MAX_CELLS = 30_000_000  # From A1 to a sheet's last row and column, empty ones included.
_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Za-z]+)(\d+)["'][^>/]*>""")
_SHARED = re.compile(rb"""t=["']s["'][^>]*>\s*<(?:\w+:)?v>(\d+)""")
_STRING_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")
_DAMAGE = (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


def read(path: Path, options: Options, trained_on: TrainingTable | None = None) -> Sheet:
    """Returns the sheet that `options` names, or the only one, or the only one with the label."""
    try:
        if zipfile.is_zipfile(path):  # The older .xls is not packed, and has 17 million cells.
            _check_size(path)
        with calamine.CalamineWorkbook.from_path(path) as book:
            name, others = _choice(path, book, options, trained_on)
            rows = book.get_sheet_by_name(name).to_python(False, preserve_errors=True)
    except _DAMAGE as error:
        raise UserError(f"{path} is not an Excel workbook ({error}); save it again.") from error
    decimal, text = options.decimal or ".", io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(c, decimal) for c in r] for r in rows)
    del rows
    stated = dataclasses.replace(options, decimal=decimal)
    content = text.getvalue().replace("\r", "").encode()
    sheet = csv_files.parse(path, content, ",", options.skip_rows or 0, stated, trained_on)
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
        heads = {name: book.get_sheet_by_name(name).to_python(nrows=100) for name in names}
        names = [name for name in names if heads[name]] or names[:1]
        expected = expected_keys(options, trained_on)
        cells = lambda name: map(key, itertools.chain(*heads[name]))
        found = [name for name in names if not set(expected).isdisjoint(cells(name))] or names
    if len(found) > 1:
        largest = max(found, key=lambda name: sum(map(len, heads[name])))
        raise AmbiguityError(
            f"{path} has the sheets {listing(found, 20)}; name the `sheet`.", sheet=largest
        )
    return found[0], [name for name in names if name != found[0]]


def _cell(value: Any, decimal: str) -> str:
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
                    columns = max([columns, *map(_column_number, set(letters))])
                    size += sum(lengths.get(int(index), 0) for index in _SHARED.findall(text))
                    rest = piece[-1000:]
            unpacking.check(path, size, limit)
            if rows * columns > MAX_CELLS:
                raise UserError(
                    f"{path} has a sheet of {rows:,} rows and {columns:,} columns, and may have "
                    f"{MAX_CELLS:,} cells. Delete any cell far from the table, or save it as CSV."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters.upper()[::-1]))
