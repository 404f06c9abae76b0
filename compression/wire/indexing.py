"""Finding, taking and placing single values of a vector, by TensorFlow's fastest CPU kernels.

Its usual ops copy a row for each index. With rows of one value, `tf.gather` takes twice as long
as `take`, `tf.scatter_nd` 15 times as long as `place`, and `tf.cumsum` twice as long as
`running_sum`. Positions are int32.
"""

from typing import TypeAlias

import numpy as np

from fed_core.imports import tf

Count: TypeAlias = int | tf.Tensor
_ROW = 16


def find(mask: tf.Tensor) -> tf.Tensor:
    """Returns the rising positions at which a boolean vector is true."""
    return tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)


def take(values: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Returns the values of a vector at `positions`, in the shape of those."""
    return tf.gather_nd(values, tf.expand_dims(positions, -1))


def place(values: tf.Tensor, positions: tf.Tensor, size: Count) -> tf.Tensor:
    """Returns zeros, but for `values` at distinct `positions`. A scalar goes to all of them."""
    values = tf.convert_to_tensor(values)
    placed = tf.raw_ops.SparseToDense(
        sparse_indices=tf.cast(positions, tf.int64),
        output_shape=tf.cast([size], tf.int64),
        sparse_values=values,
        default_value=tf.zeros([], values.dtype),
        validate_indices=False,  # They need not rise. Their bounds are checked in any case.
    )
    return tf.reshape(placed, [size])


def others(positions: tf.Tensor, size: Count) -> tf.Tensor:
    """Returns the rising positions below `size` that are not among `positions`."""
    return find(~place(True, positions, size))


def running_sum(values: tf.Tensor) -> tf.Tensor:
    """Returns the cumulative sums of an int32 vector: within short rows by a matrix product."""
    size = tf.size(values)
    padded = tf.concat([values, tf.zeros([-size % _ROW], tf.int32)], 0)
    rows = tf.reshape(tf.cast(padded, tf.float64), [-1, _ROW])
    within = tf.cast(rows @ np.triu(np.ones((_ROW, _ROW))), tf.int32)
    before = tf.cumsum(tf.slice(within, [0, _ROW - 1], [-1, 1]), exclusive=True)
    return tf.reshape(within + before, [-1])[:size]
