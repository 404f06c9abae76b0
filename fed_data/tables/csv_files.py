"""Parses delimited text into a sheet, and refuses a layout that would be misread."""

import collections
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fed_core.errors import UserError
from fed_data import text_files
from fed_data.ambiguity import AmbiguityError
from fed_data.options import Options
from fed_data.phrases import key, listing
from fed_data.tables import amounts, columns, features, older_rounding, row_roles
from fed_data.tables.domain_entries import NONE_LEFT_OUT, Domains, is_text
from fed_data.tables.row_roles import Record
from fed_data.tables.sheets import Sheet, TrainingTable, expected_keys, label_key

_HEAD = 1000  # The rows that decide the header and the decimal mark.
_CELLS_AT_ONCE = 2**19  # Bounds the memory that the parser needs.
_AS_TEXT = {"dtype": str, "na_values": [""]}
_SEPARATOR_LINE = re.compile(rb'"?sep=(.)"?[ ,;\t]*\n', re.IGNORECASE)  # As Excel reads it.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # As 1,234 and 1.234: either mark may group.
_QUOTED_STARTS = re.compile(rb'".*\n"')
_MARKED = re.compile(r"\d[.,]\d")
_DECIMAL = re.compile(r"^ *([-+]?\d*[.,]\d+(?:[eE][-+]?\d+)?) *$", re.MULTILINE)


def read(path: Path, options: Options, trained_on: TrainingTable | None = None) -> Sheet:
    """Returns the rows, indexed by their numbers in the file. Only plain numbers are converted."""
    encoding = options.encoding or ("utf-8" if options.reads_by_domains else None)
    text, notes = text_files.read(path, encoding, trained_on.encoding if trained_on else None)
    content, skip = text.encode(), options.skip_rows or 0
    del text
    if stated := _SEPARATOR_LINE.match(content):
        separator, skip = stated[1].decode(), max(skip, 1)
    else:
        present = [mark for mark in "\t;|," if mark.encode() in content] or [","]
        separator = max(present, key=lambda mark: _agreement(_records(path, content, mark, skip)))
    sheet = parse(path, content, separator, skip, options, trained_on)
    return sheet._replace(notes=(*notes, *sheet.notes))


def parse(
    path: Path,
    content: bytes,
    separator: str,
    skip: int,
    options: Options,
    trained_on: TrainingTable | None,
) -> Sheet:
    """Reads UTF-8 text below its first `skip` rows. With `trained_on`, all cells stay text."""
    records = lambda: _records(path, content, separator, skip)
    head = list(itertools.islice(records(), _HEAD))
    if not head:
        raise UserError(f"{path} is empty; export it again, or remove it.")
    expected = expected_keys(options, trained_on)
    if trained_on and not options.column_names and not row_roles.names_all(head, expected):
        options = dataclasses.replace(options, column_names=tuple(trained_on.header))
    top = row_roles.top(head, options, expected)
    if _has_row_names(content, top):
        top = top._replace(names=["", *top.names])
    names, start = top.names, top.start
    # A separator before a space is punctuation, unless the file's own separators have one too.
    is_spaced = f"{separator} ".encode() in content[: content.find(b"\n")]
    divider = re.compile(re.escape(separator) + ("" if is_spaced else "(?! )"))
    check = lambda rows: _check_rows(path, rows, len(names), divider)
    remarks = check(top.body)
    decimal = options.decimal or _decimal(path, top, separator, options, trained_on)
    if decimal == "," and not options.decimal and options.reads_by_domains:
        problem = "seems to have decimal commas, and `domains` takes nothing from the rows"
        raise AmbiguityError(f"{path} {problem}; give the `decimal` mark.", decimal=",")

    rest = lambda: (record for record in records() if record[0] >= start)

    def chunks_of(conversions: Mapping[str, Any]) -> Iterator[pd.DataFrame]:
        return pd.read_csv(
            io.BytesIO(content),
            sep=separator,
            decimal=decimal or ".",
            names=range(len(names)),
            **conversions,
            keep_default_na=False,
            skiprows=start - 1,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            chunksize=1 + _CELLS_AT_ONCE // len(names),
        )

    try:
        chunks = chunks_of(_AS_TEXT if trained_on else _conversions(top, options))
        if options.legacy_reading:
            chunks = map(_rounded_as_before, chunks, chunks_of(_AS_TEXT))
        frame = _stacked([c.dropna(how="all") if c[0].hasnans else c for c in chunks])
    except pd.errors.ParserError as error:
        check(rest())
        raise UserError(f"{path} is not a table: {str(error).strip()}") from error
    frame.index += start
    # pandas pads a short row, cuts a long one that starts a chunk, and reads the rows between two
    # stray quotes as a cell. Where none of these can have happened, the slow check is spared.
    separators = (len(names) - 1) * (start - 1 + len(frame))
    if frame[len(names) - 1].hasnans or content.count(separator.encode()) != separators:
        remarks = check(rest())

    without = lambda rows: frame.drop(rows, errors="ignore") if len(rows) else frame
    frame = without(remarks)
    frame = without(headers := row_roles.repeated_headers(frame, names))
    frame = without(totals := row_roles.totals(path, frame))
    if options.reads_by_domains and (strays := [*top.units, *headers, *totals]):
        raise UserError(
            f"{path}, row {strays[0]} seems to hold units, a header or totals. {NONE_LEFT_OUT}"
        )
    skipped = {
        "titles or notes": top.skipped + top.units + remarks,
        "repeated headers": headers,
        "totals": totals,
    }
    notes = [
        f"Skipped as {what}: {path.name}, row {listing(rows)}."
        for what, rows in skipped.items()
        if len(rows)
    ]
    frame.columns = pd.Index(names)
    return Sheet(str(path), frame, None, decimal, top.has_header, tuple(notes))


def _has_row_names(content: bytes, top: row_roles.Top) -> bool:
    """Whether each row begins with a quoted name that the header lacks, as R writes a table."""
    rows = [cells for _, cells in top.body]
    if not top.has_header or {len(cells) for cells in rows} != {len(top.names) + 1}:
        return False
    are_distinct = len({cells[0] for cells in rows}) == len(rows)
    return are_distinct and any(cells[-1] for cells in rows) and bool(_QUOTED_STARTS.match(content))


def _conversions(top: row_roles.Top, options: Options) -> dict[str, Any]:
    """Tells pandas which columns to leave as they are written, and what marks a missing value."""
    keys = [key(name) for name in top.names]
    ids = key(options.client_column or "")
    as_written = {ids, *map(key, options.categorical_columns)}
    for place, name in enumerate(top.names):
        # As a number, a code would lose its leading zeros, and a long id might be rounded.
        cells = [cells[place] for _, cells in top.body if len(cells) > place]
        are_long_ids = features.names_ids(name, options) and any(len(cell) > 15 for cell in cells)
        if are_long_ids or features.has_leading_zeros((c for c in cells if c[:1] == "0"), options):
            as_written.add(key(name))
    if (label := label_key(keys, options)) in keys:
        place = keys.index(label)
        spellings = {cells[place] for _, cells in top.body if len(cells) > place}
        if options.task == "classification" or len(spellings) <= 4:  # It may be classes.
            as_written.add(label)
    if options.reads_by_domains:  # Whether 01 is 1 must not depend on the other cells.
        others = [name for name in top.names if key(name) != label]
        domains = Domains(options, others)
        as_written |= {key(name) for name in others if is_text(domains.of(name))}
        as_written |= {label} if is_text(domains.of_label) else set()
    gaps: Any = [*columns.MISSING, *options.missing]
    if ids and ids in keys:  # NA is an id like any other.
        gaps = {i: [""] if name == ids else gaps for i, name in enumerate(keys)}
    dtype = {i: str for i, name in enumerate(keys) if name and name in as_written}
    return {"dtype": dtype, "na_values": gaps}


def _rounded_as_before(chunk: pd.DataFrame, text: pd.DataFrame) -> pd.DataFrame:
    for place, numbers in chunk.select_dtypes("float").items():
        # Whole numbers were parsed exactly, even where a gap then made floats of them.
        if not text[place][numbers.notna()].str.fullmatch(r"[-+\d ]{1,19}").all():
            chunk[place] = older_rounding.applied(numbers.to_numpy(), text[place].tolist())
    return chunk


def _stacked(chunks: list[pd.DataFrame]) -> pd.DataFrame:
    """Joins a column at a time: `pd.concat` of whole frames holds three copies of them."""
    chunks = [chunk for chunk in chunks if len(chunk)] or chunks
    if len(chunks) == 1:
        return chunks[0]
    joined = {i: pd.concat([chunk[i] for chunk in chunks]) for i in chunks[0]}
    return pd.DataFrame(joined, copy=False)


def _records(path: Path, content: bytes, separator: str, skip: int) -> Iterator[Record]:
    """Yields the rows that are not blank."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    rows = enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1)
    number = 0
    try:
        for number, cells in rows:
            if number > skip and any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        raise UserError(f"{path}, row {number + 1}: {error}; is a quote left open?") from error


def _agreement(records: Iterator[Record]) -> int:
    """Returns how many of the first rows a separator divides into the same number of cells."""
    widths = collections.Counter(len(cells) for _, cells in itertools.islice(records, 30))
    return max((count for width, count in widths.items() if width > 1), default=0)


def _check_rows(
    path: Path, records: Iterable[Record], width: int, divider: re.Pattern
) -> list[int]:
    """Refuses rows of the wrong width. Returns the rows of footnotes: last lines of one cell."""
    remarks: list[Record] = []
    for number, cells in records:
        for column, cell in enumerate(cells if "\n" in "".join(cells) else ()):
            # Between stray quotes lies at least a row, and the last line stops at this column.
            last = (cell.rstrip("\n") if column else cell).rpartition("\n")[2]
            in_all, in_last = (len(divider.findall(text)) for text in (cell, last))
            holds_rows = in_all >= width - 1 and in_last == column
            if "\n" in cell and (holds_rows or len(cells) != width):
                raise UserError(
                    f"{path}, row {number}, column {column + 1}: a quote makes one cell of this "
                    "and the following lines, which look like rows. Remove the quote, or double it "
                    'inside quotes, as in "15""". If it is one cell, remove its line breaks.'
                )
        if len(cells) == 1 < width:
            remarks.append((number, cells))
        elif remarks or len(cells) != width:
            number, cells = remarks[0] if remarks else (number, cells)
            raise UserError(
                f"{path}, row {number} has {len(cells)} columns, not the {width} that are named. "
                "Check the header or `column_names`, quote values that hold the separator, and "
                "remove notes between the rows."
            )
    return [number for number, _ in remarks]


def _decimal(
    path: Path,
    top: row_roles.Top,
    separator: str,
    options: Options,
    trained_on: TrainingTable | None,
) -> str | None:
    """Returns the decimal mark, or None if too few numbers show it. Raises if it is ambiguous."""
    joined = "\n".join(cell for _, cells in top.body for cell in cells)
    plain = _DECIMAL.findall(joined)
    shown = collections.Counter(
        ".," if _GROUPED.fullmatch(number) else ".,"["," in number] for number in plain
    )
    if (mark := _settled(shown, options)) and mark != separator:
        return mark
    # Then numbers in any form, such as 1.234,5 or 12,5%, in the columns that are read as numbers.
    unread = {
        *map(key, (options.client_column, *options.drop_columns, *options.categorical_columns))
    }
    places = [index for index, name in enumerate(top.names) if key(name) not in unread]
    shown.clear()
    for column_cells in zip(
        *([cells[i] for i in places] for _, cells in top.body if len(cells) > 1)
    ):
        if not _MARKED.search("\n".join(column_cells)):
            continue
        parsed = {cell: amounts.parse(cell, ".") for cell in {*map(str.strip, column_cells)}}
        numbers = [cell for cell, amount in parsed.items() if amount and not amount.is_lettered]
        if len(numbers) >= len(parsed.keys() - {*columns.MISSING}) - 1:
            marks = {cell: amounts.marks(cell) for cell in numbers if "." in cell or "," in cell}
            shown.update(marks.get(cell.strip(), "") for cell in column_cells)
    if mark := _settled(shown, options):
        return mark
    grouped = filter(_GROUPED.fullmatch, plain)
    doubtful = next((number for number in grouped if "," in number or separator == ";"), None)
    if trained_on and trained_on.decimal and (doubtful or shown[trained_on.decimal]):
        return trained_on.decimal
    if doubtful and separator != ",":
        row, cells = next(record for record in top.body if doubtful in "".join(record[1]))
        column = next(i for i, cell in enumerate(cells, 1) if doubtful in cell)
        raise AmbiguityError(
            f"{path}, row {row}, column {column}: {doubtful!r} may be a fraction or thousands. "
            "Give the `decimal` mark.",
            decimal="," if separator == ";" else ".",
        )
    return "." if separator == "," else None


def _settled(shown: Mapping[str, int], options: Options) -> str | None:
    """Returns the decimal mark that more numbers show than a few typos could.

    `shown` counts the numbers that are such only under ".", only under ",", and under both.
    """
    if options.legacy_reading:
        return next((mark for mark in ".," if shown[mark]), None)
    lead = shown["."] - shown[","]
    return ".,"[lead < 0] if abs(lead) >= max(2, shown[".,"] / 50) else None
