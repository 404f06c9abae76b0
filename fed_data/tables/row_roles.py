"""Finds what surrounds a table's data: titles, the header, units, repeated headers and totals."""

import collections
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.options import Options
from fed_data.phrases import key
from fed_data.tables import amounts
from fed_data.tables.columns import MISSING
from fed_data.tables.sheets import label_key

_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?", re.IGNORECASE)
SUMMARY = re.compile(
    rf"{_TOTAL.pattern}|(averages?|avg|mean|median|overall|count|std|minimum|maximum)[.:]?",
    re.IGNORECASE,
)
NO_EXAMPLE = "marks a row of totals or averages, which is not an example; remove all such rows."
_NEAR = 20  # The rows in which the header is looked for, and that show which columns are numbers.

Record = tuple[int, list[str]]  # A row's number, as a spreadsheet shows it, and its cells.


class Top(NamedTuple):
    """The header of a table, and its first rows of data."""

    names: list[str]
    body: list[Record]  # The first rows of data.
    start: int  # The number of the first.
    skipped: list[int]  # The rows above it, besides the header and the units.
    units: list[int]  # The row of units below the header, if there is one.
    has_header: bool


def top(head: list[Record], options: Options, expected: Collection[str]) -> Top:
    """Finds the header among a file's first rows, preferring a row with an `expected` name."""
    usual = collections.Counter(_filled(cells) for _, cells in head).most_common(1)[0][0]
    least = min(usual, max(2, usual - 1))  # One name may be blank: that of an index.
    wide = [index for index, (_, cells) in enumerate(head[:100]) if _filled(cells) >= least] or [0]
    names = list(options.column_names)
    if names:
        label = label_key(list(map(key, names)), options)
        first = next((i for i, (_, cells) in enumerate(head) if len(cells) > 1), 0)
        if len(head[first][1]) == len(names) - 1 and label not in expected:  # Rows to predict.
            names = [name for name in names if key(name) != label]
        has_header = list(map(key, head[first][1])) == list(map(key, names))
    elif _is_numbered([head[index][1] for index in wide[:2]], options):
        first, has_header = wide[0], False
        names = [str(number + 1) for number in range(len(head[first][1]))]
    else:
        place = options.label_column or ""
        if options.reads_by_domains and place.isdecimal() and int(place) <= usual:
            raise UserError(
                f"`label_column={place!r}` may be a name or a place, and `domains` takes nothing "
                "from the rows. Give `column_names`."
            )
        first = _header(head, wide, options, expected)
        names, has_header = [cell.strip() for cell in head[first][1]], True
    skipped, body = [number for number, _ in head[:first]], head[first + has_header :]
    units = [body.pop(0)[0]] if _are_units(body[:_NEAR], names, options) else []
    return Top(names, body, body[0][0] if body else head[-1][0] + 1, skipped, units, has_header)


def _header(
    head: list[Record], wide: list[int], options: Options, expected: Collection[str]
) -> int:
    """Returns the first `wide` row that has an `expected` name and repeats none, or else the first.

    A name repeats in a row that groups the columns, above their own names.
    """
    with_y = {tuple(cells) for _, cells in head if "y" in cells or "Y" in cells}
    if len(with_y) > 1 and not (options.label_column or options.legacy_reading):
        expected = {*expected} - {"y"}  # It means yes.
    for index in wide[:_NEAR]:
        cells = head[index][1]
        may_be_header = _are_distinct(cells) if index == wide[0] else _are_names(cells)
        if may_be_header and any(key(cell) in expected for cell in cells):
            return index
    return wide[0]


def names_all(head: list[Record], expected: Collection[str]) -> bool:
    """Whether one of the first rows is a header with all these keys."""
    rows = (cells for _, cells in head[:_NEAR])
    return any({*map(key, cells)} >= {*expected} and _are_names(cells) for cells in rows)


def repeated_headers(frame: pd.DataFrame, names: list[str]) -> pd.Index:
    """Returns the rows that repeat the header, as in files that were joined end to end."""
    named = [index for index, name in enumerate(names) if name]
    if len(named) < 2 or frame[named[-1]].dtype.kind != "O":
        return frame.index[:0]
    last = frame[named[-1]]
    spellings = [word for word in last.unique() if key(word) == key(names[named[-1]])]
    if not spellings:
        return frame.index[:0]
    rows = frame.loc[last.isin(spellings), named]
    header = [key(names[index]) for index in named]
    same = [[key(str(cell).lstrip("\ufeff")) for cell in row] == header for row in rows.to_numpy()]
    return rows.index[np.array(same, bool)]


def totals(path: Path, frame: pd.DataFrame) -> pd.Index:
    """Returns the last rows, if they are called totals or averages and their numbers agree."""
    end, marked = len(frame), None
    while end > 2 and (column := _summary_column(frame, end - 1)) is not None:
        end, marked = end - 1, column
    if marked is not None:
        numbers = frame.apply(pd.to_numeric, errors="coerce").astype(float)
        above = numbers.iloc[:end].dropna(axis=1, how="all")
        claimed = numbers[above.columns].iloc[end]
        if not np.isclose(claimed, [above.sum(), above.mean()], 0.01, 0).any():
            cell = frame[marked].iloc[end]
            raise UserError(
                f"{path}, row {frame.index[end]}, column {marked + 1}: {cell!r} {NO_EXAMPLE}"
            )
    return frame.index[end:]


def _summary_column(frame: pd.DataFrame, row: int) -> int | None:
    for column, cell in enumerate(frame.iloc[row]):
        # Past the first column, a word such as "average" is more likely a category.
        marks = _TOTAL if column else SUMMARY
        if marks.fullmatch(str(cell).strip()) and (frame[column] == cell).sum() == 1:
            return column
    return None


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _numeric(cells: list[str]) -> list[bool]:
    return [bool(amounts.marks(cell.strip())) and not cell.strip()[-1].isalpha() for cell in cells]


def _are_names(cells: list[str]) -> bool:
    return not any(_numeric(cells)) and _are_distinct(cells)


def _are_distinct(cells: list[str]) -> bool:
    return len(set(filter(None, cells))) == _filled(cells)


def _is_numbered(rows: list[list[str]], options: Options) -> bool:
    """Whether the file has no header, and `label_column` is a column's number."""
    place, first = options.label_column or "", [cell.strip() for cell in rows[0]]
    if not (place.isdecimal() and 1 <= int(place) <= len(first)):
        return False
    numbers = [int(cell) for cell in first if cell.isdecimal()]
    counts_up = place in first and numbers == sorted(set(numbers))  # As a header of numbers does.
    return not counts_up and (any(_numeric(first)) or not any(_numeric(rows[-1])))


def _are_units(body: list[Record], names: list[str], options: Options) -> bool:
    """Whether the first row is units: it has no number, and words above numeric columns."""
    if len(body) < 3 or any(_numeric(first := body[0][1])):
        return False
    gaps = {*MISSING, *(entry.rpartition("=")[2] for entry in options.missing)}
    unread = (options.client_column, *options.drop_columns, *options.categorical_columns)
    columns = zip(names, first, zip(*(cells for _, cells in body[1:])))
    over_numbers = (
        all(_numeric(list(below)))
        for name, cell, below in columns
        if cell.strip() not in gaps
        and not re.fullmatch(r"(?i)[-+\d.,e]*\d|true|false", cell.strip())
        and key(name) not in map(key, unread)
    )
    return sum(over_numbers) > 1
