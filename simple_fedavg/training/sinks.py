"""The record of each round, and the sinks that log it."""

import csv
import io
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fed_core import files
from fed_core.errors import UserError
from fed_core.tables import cell, open_csv

Row = dict[str, Any]

_log = logging.getLogger(__name__)


class Record(NamedTuple):
    """What one round produced. Round 0 is the start: it has test scores only.

    Attributes:
        row: `round`, the reduced metrics, `seconds`, and any test scores.
        ids: The cohort's ids, in its order.
        metrics: The process's own metrics, unreduced.
    """

    row: Row
    ids: Sequence[Any]
    metrics: Mapping[str, Any]


def scalars(metrics: Mapping[str, Any], prefix: str = "") -> Row:
    """Returns the scalars of nested metrics in one dict: `train: {loss}` becomes `train_loss`."""
    row: Row = {}
    for key, value in metrics.items():
        if isinstance(value, Mapping):
            row |= scalars(value, f"{prefix}{key}_")
        elif np.isscalar(value):
            row[f"{prefix}{key}"] = value
        elif getattr(value, "shape", None) == ():
            row[f"{prefix}{key}"] = np.asarray(value)[()]
    return row


class Sink:
    """The base class of loggers that a `Trainer` calls with each round's `Record`.

    Unlike a plain function, a sink is told where a run starts, so it can drop the records of rounds
    that a resumed run repeats.
    """

    def open(self, first_round: int) -> None:
        """Prepares for records from `first_round` on, and drops any stored ones of those rounds."""

    def __call__(self, record: Record) -> None:
        """Takes one record."""

    def sync(self) -> None:
        """Makes all records so far survive a crash. It is called before each checkpoint."""

    def close(self) -> None:
        """Releases any resources, when the run ends."""


class CsvSink(Sink):
    """Writes a CSV file with no lost or repeated row, however often the run is killed.

    Args:
        path: The file.
        columns: The columns to put first. Others are added as they appear.
        rows: Gives a record's rows, each with a `round`. By default there is one: `record.row`.
        upgrade: Brings a row of text that the file already has up to date, when a run resumes.
    """

    def __init__(
        self,
        path: str | os.PathLike,
        columns: Sequence[str] = ("round",),
        rows: Callable[[Record], Sequence[Row]] = lambda record: [record.row],
        upgrade: Callable[[Row], Row] = dict,
    ) -> None:
        self._path, self._rows, self._upgrade = Path(path), rows, upgrade
        self._columns = dict.fromkeys(["round", *columns])
        self._file: IO[str] = io.StringIO()

    def open(self, first_round: int) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if first_round and not self._path.exists():
            _log.warning("%s is missing; it starts again at round %d.", self._path, first_round)
        self._rewrite(before=first_round)

    def __call__(self, record: Record) -> None:
        rows = self._rows(record)
        if rows and rows[0].keys() - self._columns.keys():
            self._columns.update(dict.fromkeys(rows[0]))
            self._rewrite(before=record.row["round"])
        csv.writer(self._file).writerows([cell(row.get(c)) for c in self._columns] for row in rows)
        self._file.flush()

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, before: int) -> None:
        """Rewrites the file with the current columns, keeping the rounds before `before`."""
        self._file.close()
        kept = self._earlier_rows(before) if before and self._path.exists() else ()
        with files.replacing(self._path) as partial, open_csv(partial, "w") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(map(self._upgrade, kept))
        self._file = open_csv(self._path, "a")

    def _earlier_rows(self, before: int) -> Iterator[Row]:
        """Returns the rows before that round, without a half-written one; adopts their columns."""
        damaged = f"{self._path} is not as the run wrote it"
        lines = self._path.read_bytes().splitlines(keepends=True)
        whole = (line for line in lines if b"\0" not in line and line.endswith((b"\n", b"\r")))
        try:
            reader = csv.DictReader(io.StringIO(b"".join(whole).decode("utf-8-sig"), newline=""))
        except UnicodeDecodeError:
            raise UserError(f"{damaged}. Save it as UTF-8, or remove it.") from None
        if "round" not in (reader.fieldnames or ["round"]):
            raise UserError(f"{damaged}. Save it with commas, or remove it.")
        self._columns = dict.fromkeys([*(reader.fieldnames or ()), *self._columns])

        def is_earlier(row: Row) -> bool:
            if None in row or not (row["round"] or "").strip().isdecimal():
                raise UserError(f"{damaged}: line {reader.line_num} is no round. Remove that line.")
            return int(row["round"]) < before

        return (row for row in reader if any(row.values()) and is_earlier(row))
