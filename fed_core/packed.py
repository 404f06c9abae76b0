"""Matrices of any shapes in one vector, and a loop over them.

A Python loop over a model's tensors adds its ops to the graph once for each tensor, and tracing and
compiling take about a millisecond an op. The body of this loop is traced once, at any depth.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from fed_core.imports import tf


class Matrices:
    """The layout of matrices that follow one another in a vector, each row by row.

    Attributes:
        shapes: The (rows, columns) of each.
        size: The length of the vector.
    """

    def __init__(self, shapes: Sequence[tuple[int, int]]) -> None:
        self.shapes = list(shapes)
        self._bounds = np.cumsum([0, *map(math.prod, self.shapes)], dtype=np.int64)
        self.size = int(self._bounds[-1])

    def __len__(self) -> int:
        return len(self.shapes)

    def take(self, vector: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        """Returns one of the matrices. From a stack of vectors, it returns a stack of matrices."""
        start, stop = tf.unstack(tf.gather(self._bounds, [index, index + 1]))
        shapes = np.int32([[*vector.shape[:-1], *shape] for shape in self.shapes])
        return tf.reshape(vector[..., start:stop], tf.gather(shapes, index))


def join(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the values of tensors of one type as a vector."""
    flat = tf.constant([-1])
    return tf.concat([tf.reshape(tensor, flat) for tensor in tensors], 0)


def split(values: tf.Tensor, shapes: Sequence[tf.TensorShape]) -> list[tf.Tensor]:
    """Undoes `join`, and drops any values that follow."""
    flat, sizes = tf.reshape(values, [-1]), [shape.num_elements() for shape in shapes]
    starts = itertools.accumulate(sizes, initial=0)  # Unlike tf.split, most slices copy nothing.
    return [tf.reshape(tf.slice(flat, [i], [n]), s) for i, n, s in zip(starts, sizes, shapes)]


def for_each(
    count: int, function: Callable[[tf.Tensor], Sequence[tf.Tensor]], sizes: Sequence[int | None]
) -> list[tf.Tensor]:
    """Returns each float32 result of `function` as a vector, joined over the indices below `count`.

    `sizes` has the length of each of those vectors, or None where that is not known.
    """

    def step(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple:
        pairs = zip(arrays, function(index), strict=True)
        return index + 1, [array.write(index, tf.reshape(part, [-1])) for array, part in pairs]

    empty = [tf.TensorArray(tf.float32, count, infer_shape=False) for _ in sizes]
    start = tf.constant(0), empty
    _, arrays = tf.while_loop(lambda index, _: index < count, step, start, parallel_iterations=1)
    return [tf.ensure_shape(array.concat(), [size]) for array, size in zip(arrays, sizes)]
