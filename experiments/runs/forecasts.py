"""Applies a model of time-series windows to new rows."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.tables.new_rows import NewRows
from fed_data.windows import Window

Columns = dict[str, np.ndarray]


def of_rows(predict: Callable[[NewRows], Columns], rows: NewRows, window: Window) -> Columns:
    """Returns each row's `prediction` from the rows before it, and its `forecast` of a later one.

    Both are empty where the series has too few rows so far. `predict` takes whole windows. As in
    training, a window that has the label's past skips the rows with no label.
    """
    labelled = rows.labelled if window.horizon else np.ones(len(rows.series), bool)
    kept = np.flatnonzero(labelled)
    history = Window(window.length, 0).history(rows.series[kept])
    history = kept[history[history[:, 0] >= 0]]
    if not len(history):
        raise UserError(
            f"The model takes windows of {window.length:,} rows"
            f"{' with a label' * bool(window.horizon)}, and no client here has as many."
        )
    inputs, ends = {name: column[history] for name, column in rows.inputs.items()}, history[:, -1]
    ahead = {}
    for name, values in predict(rows._replace(inputs=inputs, cells=rows.cells.iloc[ends])).items():
        ahead[name] = np.full(len(labelled) + 1, "", object)  # Row -1 is the empty one at the end.
        ahead[name][ends] = values
    earlier = _window_ends(rows.series, labelled, window.horizon)
    forecast = {"forecast": ahead["prediction"][:-1]} if window.horizon else {}
    return {name: values[earlier] for name, values in ahead.items()} | forecast


def _window_ends(series: np.ndarray, labelled: np.ndarray, horizon: int) -> np.ndarray:
    """Returns the labelled row that each row is predicted from, or -1.

    Rows with no label count on from the last that has one, so only `horizon` of them are in reach.
    """
    place = pd.Series(labelled).groupby(series).cumsum().to_numpy()
    gap = pd.Series(~labelled).groupby([series, place]).cumsum().to_numpy()
    places = pd.MultiIndex.from_arrays([series[labelled], place[labelled]])
    found = places.get_indexer(pd.MultiIndex.from_arrays([series, place + gap - horizon]))
    return np.where((found >= 0) & (gap <= horizon), np.flatnonzero(labelled)[found], -1)
