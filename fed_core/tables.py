"""Writes CSV files that are safe to open in a spreadsheet, and formats byte counts."""

import csv
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from tqdm import tqdm

from fed_core import files

# A spreadsheet reads a cell that starts with one of these as a formula. An apostrophe escapes it.
_ACTIVE = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def cell(value: Any) -> Any:
    """Returns a CSV cell: text is escaped, and a float32 gets its shortest exact digits."""
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_ACTIVE) else value
    return str(value) if isinstance(value, np.floating) else value


def open_csv(path: Path, mode: str) -> IO[str]:
    """Opens a file as the `csv` module needs it."""
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Writes a whole table at once, with every column that some row has."""
    columns = list(dict.fromkeys(itertools.chain(*rows)))
    with files.replacing(path) as partial, open_csv(partial, "w") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, columns))
        writer.writerows([cell(row.get(column)) for column in columns] for row in rows)


def format_bytes(count: float) -> str:
    """Returns a size such as `1.25 MB`, in powers of 1,000."""
    size = tqdm.format_sizeof(count)
    return f"{count:.0f} B" if size[-1].isdigit() else f"{size[:-1]} {size[-1]}B"
