"""Reads the file of `--client_speeds`: a CSV with a column of ids, and one for each speed."""

import math
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd

from fed_core.errors import UserError
from fed_data.options import Options
from fed_data.phrases import as_text, listing
from fed_data.tables import columns, csv_files
from fed_data.tables.sheets import Sheet

SPEEDS = ("uplink_mbps", "downlink_mbps", "examples_per_second")
_THOUSANDS = r"[1-9]\d{0,2},\d{3}"  # In any other number, a comma can only be the decimal mark.

Table = dict[str, dict[str, float | None]]


def read(
    source: Path | pd.DataFrame, needed: Collection[str], allowed: Collection[str] = ()
) -> Table:
    """Returns the speeds that the file has columns for, by client id. An empty cell is None.

    Args:
        source: The file, or its table.
        needed: The client ids that must have a row.
        allowed: Other ids that may have one.
    """
    table: Table = {}
    if isinstance(source, pd.DataFrame):
        path, id_column = "the DataFrame", _id_column("the DataFrame", list(source.columns))
        sheet = Sheet(path, source.assign(**{id_column: source[id_column].map(as_text)}))
    else:
        path, id_column = str(source), _id_column(str(source), list(_sheet(source, None).frame))
        sheet = _sheet(source, id_column)
    frame = sheet.frame[[id_column, *sheet.frame.columns.drop(id_column)]]
    names, known = list(map(_key, frame.columns[1:])), {*needed, *allowed}
    composed = {unicodedata.normalize("NFC", id_): id_ for id_ in sorted(known)}
    for number, (written, *cells) in zip(frame.index, frame.itertuples(index=False)):
        where = f"--client_speeds: {path}, row {number}"
        if pd.isna(written):
            raise UserError(f"{where} has no id; fill it in, or remove the row.")
        # Our own CSV files put an apostrophe before an id that a spreadsheet would run.
        id_ = next((i for i in (written, written.removeprefix("'")) if i in known), written.strip())
        id_ = id_ if id_ in known else composed.get(unicodedata.normalize("NFC", id_), id_)
        if id_ in table:
            raise UserError(f"{where} repeats the id {id_!r}; keep one of its rows.")
        table[id_] = {n: _speed(where, n, cell, sheet.decimal) for n, cell in zip(names, cells)}
    wrong = {
        "names clients that the data does not have": [id_ for id_ in table if id_ not in known],
        "has no row for these clients": [id_ for id_ in needed if id_ not in table],
    }
    if found := [f"{what}: {listing(map(repr, ids))}" for what, ids in wrong.items() if ids]:
        raise UserError(
            f"--client_speeds: {path} {', and '.join(found)}. Give each training client one row, "
            f"under its id as clients.csv shows it."
        )
    return table


def _sheet(path: Path, id_column: str | None) -> Sheet:
    """Reads the file with the ids as text, and drops columns that have no name and no value."""
    try:
        sheet = csv_files.read(path, Options(client_column=id_column))
    except OSError as error:
        raise UserError(f"--client_speeds: cannot read {path}: {error.strerror}.") from None
    except UserError as error:
        raise UserError(
            f"--client_speeds: {error} No option applies to this file: it must be UTF-8, with its "
            f"header first."
        ) from None
    frame = sheet.frame
    return sheet._replace(
        frame=frame.loc[:, (frame.columns != "") | frame.notna().any().to_numpy()]
    )


def _key(name: str) -> str:
    return columns.key(name).replace(" ", "_")


def _id_column(path: str, names: list[str]) -> str:
    keys = list(map(_key, names))
    others = [name for name, key in zip(names, keys) if key not in SPEEDS]
    if len(others) != 1 or not all(keys) or len(keys) < 2 or len(set(keys)) < len(keys):
        raise UserError(
            f"--client_speeds: {path} has the columns {listing(map(repr, names))}. It needs one "
            f"for the id, and one or more of {', '.join(SPEEDS)}, each once, and no others."
        )
    return others[0]


def _speed(where: str, name: str, cell: Any, decimal: str | None) -> float | None:
    if pd.isna(cell) or not str(cell).strip():
        return None
    # A column with one bad cell is all text, and its good cells still have their decimal mark.
    text = str(cell).strip()
    if decimal == "," or (decimal is None and not re.fullmatch(_THOUSANDS, text)):
        text = text.replace(",", ".")
    speed = pd.to_numeric(text, errors="coerce")
    if not 0 < speed < math.inf:
        raise UserError(f"{where} has {str(cell)!r} as {name}; write a plain number above 0.")
    return float(speed)
