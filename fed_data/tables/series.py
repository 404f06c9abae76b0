"""Checks that a table's rows can be cut into windows: they must be in the order of time."""

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.tables import dates
from fed_data.tables.columns import TableColumn

_CLOCK_CHANGE = pd.Timedelta(hours=1)  # Local time goes back this far when summer ends.


def check_order(columns: list[tuple[TableColumn, str]], series: np.ndarray) -> None:
    """Refuses dates that go backwards within a series. `columns` has (column, date order) pairs.

    Of several columns of dates, one that moves forward is enough.
    """
    errors: list[UserError] = []
    for column, order in columns:
        times = pd.Series(dates.read(column, order or None)[0])
        behind = times.groupby(series).cummax() - times
        if (back := (behind > _CLOCK_CHANGE).to_numpy()).any() or _mostly_back(times, series):
            rows = back if back.any() else (behind > pd.Timedelta(0)).to_numpy()
            problem = (
                "is earlier than a row above it, and windows take each client's rows in order. "
                "Sort them from the oldest, or name each row's series in `client_column`."
            )
            errors.append(column.error(rows, problem))
        elif (times.groupby(series).diff() > pd.Timedelta(0)).any():
            return
    if errors:
        raise errors[0]


def times_repeat(columns: list[tuple[TableColumn, str]]) -> bool:
    """Whether many rows share their times, as those of several series do."""
    times = {place: dates.read(c, order or None)[0] for place, (c, order) in enumerate(columns)}
    return bool(times) and pd.DataFrame(times).duplicated().mean() > 0.25


def _mostly_back(times: pd.Series, series: np.ndarray) -> bool:
    """Whether times often go backwards: in reversed or shuffled rows, not at a clock change."""
    return (times.groupby(series).diff() < pd.Timedelta(0)).mean() > 0.25
