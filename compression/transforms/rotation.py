"""Random rotations of a vector in blocks, which make any input look Gaussian.

A block of a·b values gets two rounds of random signs and a Walsh-Hadamard transform, since one
round is biased on sparse input. The transform is the Kronecker product of an a × a and a b × b
matrix. Where a is no power of two, the Hartley matrix stands in: it is as symmetric and
orthogonal, and exists at every size, so a vector needs next to no padding. A short vector is one
block and gets a Haar matrix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.linalg

from compression.transforms import chunks, draws
from fed_core.imports import tf

_HAAR_UP_TO = 128
_CHUNK = 56 * 1024  # Values that are rotated at a time: two copies fit in a core's own cache.


@dataclasses.dataclass(frozen=True)
class Blocks:
    """`count` blocks of a·b values. All blocks turn alike under one key."""

    count: int
    a: int
    b: int

    @classmethod
    def covering(cls, size: int, target: int, *, tight: bool = False) -> Self:
        """Returns blocks of about `target` values, a power of four, that pad `size` little.

        `tight` searches more widely for the least padding, at some cost in speed.
        """
        if size <= _HAAR_UP_TO:
            return cls(1, size, 1)
        b = 2 ** (min(size, target).bit_length() - 1 >> 1)
        most = max(1, size // target)
        if most >= 128 and not tight:
            return cls(math.ceil(size / target), b, b)
        counts = range(most, most // 2 if tight else most * 3 // 4, -1)
        options = [cls(count, math.ceil(size / (count * b)), b) for count in counts]
        return min(options, key=lambda blocks: blocks.size)

    @property
    def width(self) -> int:
        return self.a * self.b

    @property
    def size(self) -> int:
        return self.count * self.width

    def rotate(
        self, values: tf.Tensor, key: tf.Tensor, then: Callable[[tf.Tensor], Any] = tf.identity
    ) -> Any:
        """Returns `then` of the rotated blocks, which are rows. It must treat each row alone."""
        rows = tf.reshape(values, [-1, self.width])
        if self.b == 1:
            return then(rows @ self._haar(key))
        first, mix = self._rounds(key)
        return self._in_chunks(lambda rows: then(mix(rows * first)), rows)

    def restore(
        self, arrays: Any, key: tf.Tensor, to_rows: Callable[[Any], tf.Tensor] = tf.identity
    ) -> tf.Tensor:
        """Undoes `rotate` on `to_rows(arrays)`, where each of `arrays` has a row for each block."""
        if self.b == 1:
            return tf.matmul(to_rows(arrays), self._haar(key), transpose_b=True)
        first, mix = self._rounds(key)
        return self._in_chunks(lambda arrays: mix(to_rows(arrays)) * first, arrays)

    def _haar(self, key: tf.Tensor) -> tf.Tensor:
        q, r = tf.linalg.qr(draws.normal(key, draws.Stream.ROTATION, [self.a, self.a]))
        return q * tf.where(tf.linalg.diag_part(r) < 0, -1.0, 1.0)

    def _rounds(self, key: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """Returns the first signs, and the map of rows by H·diag(second signs)·H.

        That map is its own inverse. It takes four matrix products, or three where many small
        blocks repay multiplying out the two a × a factors and the signs between them.
        """
        a, b, width = self.a, self.b, self.width
        first, second = tf.unstack(draws.signs(key, draws.Stream.ROTATION, [2, width]))
        down, across = tf.constant(_transform(a)), tf.constant(_transform(b))
        second = tf.reshape(second, [b, 1, a])
        is_repaid = self.count >= a and a * width <= _CHUNK
        middle = tf.reshape(down * second, [-1, a]) @ down if is_repaid else None

        def mix(rows: tf.Tensor) -> tf.Tensor:
            mixed = tf.matmul(across, tf.reshape(rows, [-1, b]), transpose_b=True)
            if is_repaid:
                mixed = tf.reshape(mixed, [b, -1, a]) @ tf.reshape(middle, [b, a, a])
            else:
                mixed = tf.reshape(tf.reshape(mixed, [-1, a]) @ down, [b, -1, a]) * second
                mixed = tf.reshape(mixed, [-1, a]) @ down
            mixed = tf.matmul(tf.reshape(mixed, [b, -1]), across, transpose_a=True)
            return tf.reshape(mixed, [-1, width])

        return first, mix

    def _in_chunks(self, function: Callable[[Any], Any], arrays: Any) -> Any:
        return chunks.map_rows(function, arrays, max(1, _CHUNK // self.width))


@functools.cache
def _transform(n: int) -> np.ndarray:
    if n.bit_count() == 1:
        matrix = scipy.linalg.hadamard(n)
    else:
        angles = 2 * np.pi / n * np.outer(range(n), range(n))
        matrix = np.cos(angles) + np.sin(angles)
    return (matrix / np.sqrt(n)).astype(np.float32)
