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
from typing import Self

import numpy as np
import scipy.linalg

from compression.transforms import draws
from fed_core.imports import tf

_HAAR_UP_TO = 128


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

    def rotate(self, values: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Returns the rotated blocks, one in each row."""
        rows = tf.reshape(values, [-1, self.width])
        if self.b == 1:
            return rows @ self._haar(key)
        first, second = self._signs(key)
        return self._mix(rows * first, second)

    def restore(self, rows: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Undoes `rotate`."""
        if self.b == 1:
            return tf.matmul(rows, self._haar(key), transpose_b=True)
        first, second = self._signs(key)
        return self._mix(rows, second) * first

    def _haar(self, key: tf.Tensor) -> tf.Tensor:
        q, r = tf.linalg.qr(draws.normal(key, draws.Stream.ROTATION, [self.a, self.a]))
        return q * tf.where(tf.linalg.diag_part(r) < 0, -1.0, 1.0)

    def _signs(self, key: tf.Tensor) -> list[tf.Tensor]:
        return tf.unstack(draws.signs(key, draws.Stream.ROTATION, [2, self.width]))

    def _mix(self, rows: tf.Tensor, signs: tf.Tensor) -> tf.Tensor:
        """Returns rows·H·diag(signs)·H, which is its own inverse.

        It takes three matrix products and no transposition: the two a × a factors and the signs
        between them are multiplied out first.
        """
        a, b = self.a, self.b
        outer, inner = _transform(b), _transform(a)
        middle = tf.reshape(inner * tf.reshape(signs, [b, 1, a]), [-1, a]) @ inner
        mixed = tf.matmul(outer, tf.reshape(rows, [-1, b]), transpose_b=True)
        mixed = tf.reshape(mixed, [b, -1, a]) @ tf.reshape(middle, [b, a, a])
        mixed = tf.matmul(tf.reshape(mixed, [b, -1]), outer, transpose_a=True)
        return tf.reshape(mixed, [-1, self.width])


@functools.cache
def _transform(n: int) -> np.ndarray:
    if n.bit_count() == 1:
        matrix = scipy.linalg.hadamard(n)
    else:
        angles = 2 * np.pi / n * np.outer(range(n), range(n))
        matrix = np.cos(angles) + np.sin(angles)
    return (matrix / np.sqrt(n)).astype(np.float32)
