"""Reads a column of dates or times, and divides it into the parts that are features and blocks."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fed_data.ambiguity import are_few
from fed_data.tables.columns import TableColumn

FEATURES = ("days", "month", "weekday", "hour")
PARTS = (*FEATURES, "season")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_SEASONS = ("winter", "spring", "summer", "autumn")  # Northern, from December, three months each.

# Formats of a date whose fields are joined by "-". Under "" are those that show their own order.
_FORMATS = {
    "": ("%Y-%m-%d", "%d-%b-%Y", "%d-%b-%y", "%b-%d-%Y", "%Y-%m", "%m-%Y", "%b-%Y", "%Y-%b"),
    "dmy": ("%d-%m-%Y", "%d-%m-%y"),
    "mdy": ("%m-%d-%Y", "%m-%d-%y"),
    "ymd": ("%y-%m-%d",),
}
_MONTH = (
    r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?\b"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_LOOKS = re.compile(
    rf"{_WEEKDAY}(\d{{1,4}}(?P<mark>[-/.])\d\d?(?P=mark)\d{{1,4}}|\d\d?[ -]{_MONTH}\.?[ -]\d{{2,4}}"
    rf"|{_MONTH}\.? \d\d?,? \d{{4}}|{_MONTH}\.?[-/ ']+\d{{2,4}}|\d{{1,4}}[-/ ]{_MONTH}\.?"
    r"|\d\d?/(19|20)\d\d|\d{4}[-/]\d\d|\d\d?:\d\d(:\d\d)?)(,?[T ].*)?",
    re.IGNORECASE,
)
# A time zone is ignored, since the local hour is what tells day from night.
_SPLIT = re.compile(
    rf"{_WEEKDAY}(?P<date>[^:]*?)(?:(?:^|,?[T\s])(?P<h>[01]?\d|2[0-3]):(?P<m>[0-5]\d)"
    r"(?::(?P<s>[0-5]\d(?:\.\d+)?))?\s?(?P<half>[ap]m)?\s?(?:z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?",
    re.IGNORECASE,
)
# Digits alone, as 20240320 or 20240320153000.
_COMPACT = re.compile(
    r"((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(?:T?([01]\d|2[0-3])([0-5]\d)([0-5]\d)?)?"
)
_OVER_A_DAY = re.compile(r"(2[5-9]|[3-9]\d|[1-9]\d\d+|\d+ days?, \d\d?):\d\d:[\d.]+")
_NO_DATE = "1970-1-1"
# What nanoseconds can count. Any other year is a typo, or a code such as 9999-12-31 for "no end".
_FIRST_YEAR, _LAST_YEAR = 1678, 2261
_SAMPLE = 200


def holds_dates(column: TableColumn) -> bool:
    """Whether most of a column's values look like dates or times."""
    if column.cells.dtype.kind in "biufM":
        return column.cells.dtype.kind == "M"
    return _most_match(column, _LOOKS) and not _holds_durations(column)


def _holds_durations(column: TableColumn) -> bool:
    """Whether more than a few cells are too long for a time of day, as 30:15:00 is."""
    too_long = column.rows([bool(word and _OVER_A_DAY.fullmatch(word)) for word in column.words])
    return bool(too_long.any()) and not are_few(too_long)


def holds_compact_dates(column: TableColumn) -> bool:
    """Whether most of a column's values are dates written in digits alone, such as 20240320."""
    if column.cells.dtype.kind in "biuf":  # A quick test spares most numbers a conversion to text.
        first = column.cells.dropna().iloc[:_SAMPLE].to_numpy(float)
        if not any(_COMPACT.fullmatch(f"{number:.0f}") for number in first[first > 19e6]):
            return False
    return _most_match(column, _COMPACT)


def _most_match(column: TableColumn, form: re.Pattern) -> bool:
    """Whether most of the first distinct values have this form, or most of their rows do."""
    votes = [bool(word) and (1 if form.fullmatch(word) else -1) for word in column.words[:_SAMPLE]]
    counts = np.bincount(column.codes + 1)[1 : len(votes) + 1]
    return sum(votes) > 0 or (not column.options.legacy_reading and counts @ votes > 0)


def read(column: TableColumn, order: str | None) -> tuple[pd.DatetimeIndex, str]:
    """Returns each row's local time, and the field order used: "dmy", "mdy", "ymd" or "" if clear.

    Dates that do not show their order, as 2024-01-31 does, must be in `order` if that is given.
    A time with no date is on 1 January 1970.
    """
    if column.cells.dtype.kind == "M":
        return pd.DatetimeIndex(column.cells).tz_localize(None), ""
    fields = [_fields(word) for word in column.words]
    places, days = pd.factorize(np.array([day for day, _ in fields], object))
    seconds = np.array([seconds for _, seconds in fields], float)
    present = np.array([word is not None for word in column.words], bool)

    readings = {name: _days(days, formats)[places] for name, formats in _FORMATS.items()}
    is_read = {name: found.notna() & ~np.isnan(seconds) for name, found in readings.items()}
    misfits = {name: column.rows(present & ~own) for name, own in is_read.items()}
    name = _order(column, order, misfits)
    if name != order:
        _check_rivals(column, name, readings, misfits)
    bare = column.rows([day == _NO_DATE for day, _ in fields])
    dated = column.rows(present) & ~bare
    if bare.any() and dated.any() and not column.options.legacy_reading:
        # Excel takes a duration in the format h:mm for a time, and from 24 hours for a day of 1900.
        hint = " Format durations as [h]:mm:ss." if 1900 in readings[name].year else ""
        if bare.sum() < dated.sum():
            raise column.odd_cells_error(bare, f"is a time among dates.{hint}")
        raise column.odd_cells_error(dated, f"is a date among times.{hint}")
    times = readings[name] + pd.to_timedelta(seconds, "s")
    return times.take(column.codes, allow_fill=True, fill_value=pd.NaT), name


def _order(column: TableColumn, given: str | None, misfits: dict[str, np.ndarray]) -> str:
    """Returns an order that fits every row. `misfits` marks the rows that each does not fit."""
    fitting = [name for name, rows in misfits.items() if not rows.any()]
    is_binding = given and not column.options.legacy_reading
    allowed = [given or "", ""] if is_binding else list(misfits)
    nearest = min(allowed, key=lambda name: (misfits[name].sum(), name != given))
    if nearest in fitting:
        return nearest
    rows, problem = misfits[nearest], "is not a date or a time in a form that the whole column has."
    if fitting:
        problem = f"is not a date in the order {given}."
        if not are_few(rows):
            raise column.ambiguity_error(rows, problem, date_order=fitting[0])
    raise column.odd_cells_error(rows, problem)


def _check_rivals(
    column: TableColumn,
    name: str,
    readings: dict[str, pd.DatetimeIndex],
    misfits: dict[str, np.ndarray],
) -> None:
    """Refuses an order that the user did not give, unless the cells leave no doubt of it."""
    options = column.options
    for other, rows in misfits.items():
        swapped = column.rows(readings[other].notna() & (readings[other] != readings[name]))
        choice = f"Give `date_order`: {name} or {other}."
        if swapped.any() and not rows.any():
            problem = f"is a date whose day and month could be swapped. {choice}"
            raise column.ambiguity_error(swapped, problem, date_order=name)
        if swapped.any() and are_few(rows) and not options.legacy_reading:
            problem = f"is a date in the order {name}, which hardly another row shows. {choice}"
            raise column.ambiguity_error(rows, problem, date_order=name)
    if name and options.reads_by_domains:
        problem = "is a date whose order `domains` does not take from the rows; give `date_order`."
        raise column.ambiguity_error(column.cells.notna().to_numpy(), problem, date_order=name)


def varying_parts(times: pd.DatetimeIndex) -> list[str]:
    """Returns the parts to use as features: `days`, and month, weekday or hour if they vary."""
    known = times.dropna()
    return ["days", *(p for p in FEATURES[1:] if len(part(known, p).categories) > 1)]


def part(times: pd.DatetimeIndex, name: str) -> Any:
    """Returns `days` since 1970 as numbers, or another part as categories in the cycle's order."""
    if name == "days":
        return ((times - pd.Timestamp(0).as_unit(times.unit)) / pd.Timedelta(days=1)).to_numpy()
    field = getattr(times, {"weekday": "day_of_week", "season": "month"}.get(name, name))
    numbers = (field % 12 // 3 if name == "season" else field).to_numpy(float)
    names: Sequence[str] = {"weekday": _WEEKDAYS, "season": _SEASONS}.get(name, ())
    if not names:
        return pd.Categorical(numbers)
    codes = np.nan_to_num(numbers, nan=-1).astype(int)
    return pd.Categorical.from_codes(codes, names).remove_unused_categories()


def _fields(word: str | None) -> tuple[str, float]:
    """Returns the text of the date, and the seconds since midnight; or NaN for other text."""
    if word and (compact := _COMPACT.fullmatch(word)):
        word = "{}-{}-{} {}:{}:{}".format(*compact.groups("00"))
    found = _SPLIT.fullmatch(word) if word else None
    if not found:
        return "", np.nan
    hour = int(found["h"] or 0)
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    seconds = 3600 * hour + 60 * int(found["m"] or 0) + float(found["s"] or 0)
    return found["date"] or _NO_DATE, seconds


def _days(days: np.ndarray, formats: Sequence[str]) -> pd.DatetimeIndex:
    """Parses each date by the first format that fits it."""
    plain = pd.Index(days, dtype=object).str.lower().str.replace(_MONTH, r"\1", regex=True)
    plain = plain.str.replace(r"[-/.,' ]+", "-", regex=True)
    found = pd.DatetimeIndex([pd.NaT] * len(days))
    for form in formats:
        if found.hasnans:
            found = found.where(found.notna(), pd.to_datetime(plain, format=form, errors="coerce"))
    return found.where((found.year >= _FIRST_YEAR) & (found.year <= _LAST_YEAR)).as_unit("ns")
