"""Joins sheets into one table, and finds the columns that the options name."""

import collections
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.options import Options
from fed_data.phrases import key, listing
from fed_data.tables.column_keys import LABEL_NAMES, ColumnKeys
from fed_data.tables.columns import Facts, TableColumn

_UNNAMED = re.compile(r"unnamed: [\d.]+")  # What pandas calls a nameless column that it has read.


class Sheet(NamedTuple):
    """One file's table, or one DataFrame. Its index has the rows' names in messages."""

    name: str
    frame: pd.DataFrame
    client: str | None = None  # Whose rows these are, unless a column says.
    decimal: str | None = None  # The decimal mark, if that is known.
    has_header: bool = True
    notes: tuple[str, ...] = ()


class TrainingTable(NamedTuple):
    """What is known of a model's training table, when a table to predict is read."""

    columns: Sequence[str]  # Those that the model takes.
    # These are used only where the new file is ambiguous.
    header: Sequence[str] = ()
    decimal: str | None = None
    encoding: str | None = None


def label_key(keys: Collection[str], options: Options) -> str:
    """Returns the key of the label's name, or an empty one."""
    return key(options.label_column or next((name for name in LABEL_NAMES if name in keys), ""))


def expected_keys(options: Options, trained_on: TrainingTable | None) -> Collection[str]:
    """Returns the keys of names by which a table's header is recognized."""
    labels = [options.label_column] if options.label_column else LABEL_NAMES
    return set(map(key, trained_on.columns if trained_on else labels))


class Table:
    """Sheets concatenated into one table. Columns are matched by name, in any order and case.

    Attributes:
        key: Gives the key of a column's name.
        names: Each column's name as it is first written, by its key.
        facts: What reading the columns has decided so far.
    """

    def __init__(
        self, sheets: Sequence[Sheet], num_train: int, options: Options, wanted: Iterable[str] = ()
    ) -> None:
        """`wanted` are the columns that a trained model takes."""
        self.key = ColumnKeys(wanted, *(sheet.frame.columns for sheet in sheets))
        self._options = options
        self.notes = [note for sheet in sheets for note in sheet.notes]
        self.facts: Facts = collections.defaultdict(list)
        self.sheets = [_named(sheet, options, self.notes) for sheet in sheets]
        self.names = {self.key(n): str(n) for s in self.sheets[::-1] for n in s.frame.columns}
        self._keys = [list(map(self.key, sheet.frame.columns)) for sheet in self.sheets]
        pairs = zip(self.sheets, self._keys)
        frames = [sheet.frame.set_axis(keys, axis=1) for sheet, keys in pairs]
        filled = [frame for frame in frames if len(frame)] or frames
        self.frame = filled[0] if len(filled) == 1 else pd.concat(filled)
        self._num_train, self._decimals = num_train, [sheet.decimal for sheet in sheets]
        self._place(np.repeat(np.arange(len(sheets)), [len(frame) for frame in frames]))
        self._marks: dict[str, list[str]] = collections.defaultdict(list)
        for entry in options.missing:
            owner, _, mark = entry.rpartition("=")
            self._marks[self.key(owner)].append(mark)

    def find(self, option: str, name: str | None) -> str:
        """Returns the key of the column that an option names."""
        if name is not None and self.key(name) in self.names:
            return self.key(name)
        problem = "is needed" if name is None else f"names {name!r}, which is no column"
        first = self.sheets[0]
        raise UserError(
            f"`{option}` {problem}. {first.name} has the columns {listing(first.frame.columns, 40)}"
            ". If that is not its header, give `column_names`, or the label's place, as in "
            f"`label_column='{len(first.frame.columns)}'`."
        )

    def check_alike(self, optional: Collection[str], client: str | None) -> None:
        """Refuses a sheet that lacks a column of another. Test rows need no client."""
        for index, (sheet, keys) in enumerate(zip(self.sheets, self._keys)):
            excused = {*keys, *optional, client if index >= self._num_train else None}
            if lacking := [name for name in self.names if name not in excused]:
                absent = (self.names[name] for name in lacking)
                other = next(s.name for s, own in zip(self.sheets, self._keys) if lacking[0] in own)
                raise UserError(
                    f"{sheet.name} lacks the column {listing(map(repr, absent))} of {other}. "
                    "Add it, name it in `drop_columns`, or move away the stray file."
                )

    def check_filled(self, wanted: str) -> None:
        """Refuses a training or a test set that has no rows, and notes any other such sheet."""
        count = self._num_train
        for rows, part in (
            (~self.is_test, self.sheets[:count]),
            (self.is_test, self.sheets[count:]),
        ):
            if part and not rows.any():
                raise UserError(f"{listing(sheet.name for sheet in part)} has no rows {wanted}.")
        if len(idle := np.setdiff1d(np.arange(len(self.sheets)), self.files)):
            names = listing(self.sheets[index].name for index in idle)
            self.notes.insert(0, f"Left out, having no rows: {names}.")

    def column(self, name: str, *, is_needed: bool = False) -> TableColumn:
        """Returns the column of this key."""
        gaps = (*self._marks[""], *self._marks[name])
        where = (self.locate, self.files, self._decimals, self.is_test)
        how = (self.facts, self._options, gaps, is_needed)
        return TableColumn(self.names[name], self.frame[name], *where, *how)

    def keep(self, rows: np.ndarray) -> None:
        """Leaves out all but the marked rows."""
        self.frame = self.frame[rows]
        self._place(self.files[rows])

    def _place(self, files: np.ndarray) -> None:
        self.files, self.is_test = files, files >= self._num_train
        # `locate` outlives the table, and is not to keep its cells in memory.
        names, numbers = [sheet.name for sheet in self.sheets], self.frame.index
        self.locate = lambda row: f"{names[files[row]]}, row {numbers[row]}"


def _named(sheet: Sheet, options: Options, notes: list[str]) -> Sheet:
    """Drops unnamed columns that are empty or an index, and refuses any other unnamed column."""
    frame = sheet.frame
    flagged = (options.label_column, options.client_column, options.block_column)
    wanted = set(map(key, (*flagged, *options.drop_columns, *options.categorical_columns)))
    keys = ["" if _UNNAMED.fullmatch(k) and k not in wanted else k for k in map(key, frame.columns)]
    counts = collections.Counter(str(n).strip() for n, k in zip(frame.columns, keys) if k)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(
            f"{sheet.name} has several columns named {repeated[0]!r}; rename them. If the file has "
            "no header, give `column_names`."
        )
    for index in (i for i, name in enumerate(keys) if not name and frame.iloc[:, i].notna().any()):
        if any(keys[:index]) or not frame.iloc[:, index].is_unique:
            raise UserError(
                f"{sheet.name}, column {index + 1} has values but no name; name or remove it. If "
                "the header is not the first row, give `skip_rows`."
            )
        notes.append("Left out the nameless first column, which numbers the rows.")
    return sheet if all(keys) else sheet._replace(frame=frame.loc[:, [bool(k) for k in keys]])
