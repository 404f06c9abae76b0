"""Windows over series of rows, each of which predicts the label of a later row.

A series is split in order before it is cut into windows, and a window goes with the row whose
label it predicts. It looks only back, so no training window holds a value of a held-out row.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Window(NamedTuple):
    """A window of `length` rows, whose last row is `horizon` rows before the predicted one."""

    length: int
    horizon: int

    def history(self, series: np.ndarray) -> np.ndarray:
        """Returns the rows of each row's window, oldest first; -1 before its series begins."""
        order = np.argsort(series, kind="stable")
        starts = np.searchsorted(series[order], series[order])
        places = np.arange(len(order))[:, np.newaxis] - self.horizon + np.arange(1 - self.length, 1)
        result = np.empty(places.shape, np.int64)
        result[order] = np.where(places >= starts[:, np.newaxis], order[places.clip(0)], -1)
        return result


def series(size: int, owners: np.ndarray | None, is_test: np.ndarray | None = None) -> np.ndarray:
    """Numbers each row's series: one for each client, and another in a separate test set."""
    clients = np.zeros(size, np.int64) if owners is None else pd.factorize(owners)[0]
    return 2 * clients + (0 if is_test is None else is_test)
