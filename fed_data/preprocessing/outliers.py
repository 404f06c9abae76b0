"""Finds outliers, such as a mistyped 9999, and keeps one column from dwarfing the others.

A value is an outlier, or stray, by its distance from the column's median. Let `edge` be the largest
distance among the other values, and `bulk` the upper quartile of the distances that are not 0. A
value is an outlier beyond `edge * max(3, edge / bulk)`, which is more lenient for long tails.
"""

import numpy as np

from fed_data.encoders import Limits

_LEAST_VALUES = 20  # Fewer do not show what is usual.
_SAMPLE = 10_000  # Values from which the median and the quartile are taken.
_MAX_SCALED = 20.0  # The largest standardized value of a training row.
_MAX_CLIENT_RMS = 5.0  # The largest root mean square of a client's standardized values.
_BATCH_SIZE = 10  # A client with fewer rows counts as having this many.


def limits(values: np.ndarray, share: float) -> Limits:
    """Returns a column's limits. At most `share` of its values, or 3, are taken for outliers."""
    values = values[~np.isnan(values)]
    if len(values) < _LEAST_VALUES:
        return Limits(-np.inf, -np.inf, np.inf, np.inf)
    center = float(np.median(_sample(values)))
    every = np.abs(values - center)
    distances = every[every > 0]
    if not len(distances):  # A constant column is not scaled.
        return Limits(center - _MAX_SCALED, center, center, center + _MAX_SCALED)
    sample = _sample(distances)
    # Counts and codes have few distinct values, so a large ratio between two of them is common.
    least_ratio = 3 if len(sample) >= 50 and len(np.unique(sample)) >= 10 else 10
    suspects = max(0, min(max(3, int(share * len(values))), len(distances) - _LEAST_VALUES))
    edges = np.sort(np.partition(distances, -suspects - 1)[-suspects - 1 :])
    with np.errstate(over="ignore"):
        reaches = edges * np.maximum(least_ratio, edges / np.quantile(sample, 0.75))
    reach = float(reaches[np.argmax(np.append(edges[1:] > reaches[:-1], True))])
    usual = values[every <= reach]
    return Limits(center - reach, float(usual.min()), float(usual.max()), center + reach)


def least_scales(clients: list[np.ndarray], mean: np.ndarray) -> np.ndarray:
    """Returns the smallest scale of each column at which no row or client is extreme.

    A flag that is set in 2 of 40,000 rows would be standardized to 141. SGD must then take tiny
    steps on every client, or it diverges on those two.
    """
    least = np.zeros_like(mean)
    for rows in clients:
        squares = np.fmax(np.square(rows - mean), 0)  # A missing value is the mean.
        of_rows = squares.max(0) / _MAX_SCALED**2
        of_client = squares.sum(0) / (max(len(rows), _BATCH_SIZE) * _MAX_CLIENT_RMS**2)
        least = np.maximum(least, np.maximum(of_rows, of_client))
    return np.sqrt(least)


def _sample(values: np.ndarray) -> np.ndarray:
    if len(values) <= _SAMPLE:
        return values
    return values[np.random.default_rng(0).integers(len(values), size=_SAMPLE)]
