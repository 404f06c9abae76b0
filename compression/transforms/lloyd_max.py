"""EDEN's quantizer, which `Eden` and `LowRank` share: the best levels for a Gaussian."""

import functools
import math
from typing import TypeAlias

import numpy as np
from scipy import special

from compression.transforms import draws
from compression.wire import indexing
from fed_core.imports import tf

MAX_WIDTH = 8
# EDEN's relative error on a long vector, by width in bits. Width 0 is not used.
ERRORS = np.array([0, 0.5708, 0.1331, 0.03578, 0.009592, 0.002511, 6.45e-4, 1.64e-4, 4.12e-5])
# Symbols are looked up in even cells over ±5σ, as searching is slow.
_REACH, _CELLS = 5, 8192

Width: TypeAlias = int | tf.Tensor  # A tensor has a width for each row.


def quantize(z: tf.Tensor, width: Width) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the index of the level nearest to each standard normal value, and that level."""
    if isinstance(width, int) and width == 1:
        symbols = tf.cast(z >= 0, tf.float32)
        return symbols, levels(symbols, width)
    cell = tf.clip_by_value(z * (_CELLS / (2 * _REACH)) + _CELLS // 2, 0, _CELLS - 1)
    found = indexing.take(_tables()[0], tf.cast(cell, tf.int32) + (width - 1) * _CELLS)
    return tf.math.real(found), tf.math.imag(found)


def levels(symbols: tf.Tensor, width: Width) -> tf.Tensor:
    """Returns the levels that symbols stand for."""
    table = _tables()[1]
    if isinstance(width, int) and width == 1:
        return (tf.cast(symbols, tf.float32) - 0.5) * (2 * table[1])
    return indexing.take(table, tf.cast(symbols, tf.int32) + (2**width - 2))


def standardize(y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row over its root mean square, and that as a column."""
    rms = tf.math.reduce_euclidean_norm(y, 1, keepdims=True) / math.sqrt(y.shape[1])
    return y * tf.math.reciprocal_no_nan(rms), rms


def scale(z: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    """Returns ‖z‖²/⟨z, q⟩ for each standardized row: the factor that makes q unbiased."""
    return tf.math.reciprocal_no_nan(tf.reduce_mean(z * q, 1, keepdims=True))


def to_bfloat16(scales: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Rounds float32 scales stochastically, which keeps the estimate unbiased."""
    noise = tf.cast(draws.uniform(key, draws.Stream.SCALES, tf.shape(scales)) * 2**16, tf.int32)
    high_half = tf.bitwise.right_shift(tf.bitcast(scales, tf.int32) + noise, 16)
    return tf.bitcast(tf.cast(high_half, tf.int16), tf.bfloat16)


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """Returns each cell's symbol + i·level and each symbol's level, for one width after another.

    As a complex number, one look-up gives both.
    """
    centres = (np.arange(_CELLS) + 0.5) * (2 * _REACH / _CELLS) - _REACH
    points = [_lloyd(2**width) for width in range(1, MAX_WIDTH + 1)]
    symbols = [np.searchsorted((p[1:] + p[:-1]) / 2, centres) for p in points]
    cells = [found + 1j * p[found] for found, p in zip(symbols, points)]
    return np.concatenate(cells, dtype=np.complex64), np.concatenate(points, dtype=np.float32)


def _lloyd(count: int) -> np.ndarray:
    """Lloyd's iteration, from the asymptotically best levels. Payloads fix the result."""
    points = np.sqrt(3) * special.ndtri((np.arange(count) + 0.5) / count)
    for _ in range(200):
        edges = np.concatenate([[-np.inf], (points[1:] + points[:-1]) / 2, [np.inf]])
        density = np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
        points = -np.diff(density) / np.diff(special.ndtr(edges))
    return points
