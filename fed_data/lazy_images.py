"""Images that stay whole numbers, on disk or in memory, until their rows are asked for."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fed_data.encoders import Scaler

_PIECE_BYTES = 2**24


class LazyImages:
    """A float32 array of images that is read lazily, when it is indexed or given to `np.asarray`.

    Args:
        raw: Gives uint8 or uint16 images for an array of row numbers.
        rows: Which of its rows these are.
        scaler: Scales the pixels, and has the shape of an example.
    """

    dtype = np.dtype(np.float32)

    def __init__(self, raw: Any, rows: np.ndarray, scaler: Scaler) -> None:
        self._raw, self._rows, self._scaler = raw, rows, scaler
        self.shape = (len(rows), *scaler.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes, self.bits = self.size * self.dtype.itemsize, 8 * raw.dtype.itemsize

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> np.ndarray:
        first, *others = index if isinstance(index, tuple) else (index,)
        if first is Ellipsis:
            return self[:][index]
        rows = self._rows[first]
        images = self._scaled(self._raw[rows.ravel()]).reshape(*rows.shape, *self.shape[1:])
        return images[(*[slice(None)] * rows.ndim, *others)] if others else images

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"LazyImages(shape={self.shape})"

    def subset(self, rows: slice | np.ndarray) -> "LazyImages":
        """Returns some of the rows, still unread."""
        return LazyImages(self._raw, self._rows[rows], self._scaler)

    def flat(self) -> "LazyImages":
        """Returns the same images, each as a vector."""
        vectors = dataclasses.replace(self._scaler, shape=(math.prod(self.shape[1:]),))
        return LazyImages(self._raw, self._rows, vectors)

    def _scaled(self, raw: np.ndarray) -> np.ndarray:
        (mean,), (scale,) = self._scaler.mean, self._scaler.scale
        if mean % 1 or scale % 1 or max(abs(mean), abs(scale)) > 2**16:
            return self._scaler(raw)
        # For small whole numbers float32 gives exactly the scaler's result, several times faster.
        centered = np.subtract(raw, mean, dtype=np.float32) if mean else raw
        return np.divide(centered, scale, dtype=np.float32)


def subset(array: Any, rows: slice | np.ndarray) -> Any:
    """Returns rows of an array, or of lazy images without reading them."""
    return array.subset(rows) if isinstance(array, LazyImages) else array[rows]


def piece_rows(array: Any) -> int:
    """Returns how many rows of this array make about 16 MB of floats."""
    return max(1, _PIECE_BYTES // (4 * math.prod(array.shape[1:]) or 1))


def pieces(array: Any) -> Iterator[np.ndarray]:
    """Yields all the rows, a piece at a time."""
    step = piece_rows(array)
    return (array[start : start + step] for start in range(0, len(array), step))
