"""A nest of float tensors as one vector, and the valid clients' vectors as a matrix."""

from collections.abc import Callable
from typing import Any

from fed_core.imports import tf


def size(like: Any) -> int:
    """Returns the number of values in a nest of tensors or specs."""
    return sum(leaf.shape.num_elements() for leaf in tf.nest.flatten(like))


def join(value: Any) -> tf.Tensor:
    """Returns all the values in order, in float64 if any is, and otherwise in float32."""
    leaves = tf.nest.flatten(value)
    dtype = tf.float64 if any(leaf.dtype == tf.float64 for leaf in leaves) else tf.float32
    return tf.concat([tf.reshape(tf.cast(leaf, dtype), [-1]) for leaf in leaves], 0)


def split(vector: tf.Tensor, like: Any) -> Any:
    """Undoes `join`, into the structure, shapes and dtypes of a nest of tensors or specs."""
    leaves = tf.nest.flatten(like)
    parts = tf.split(vector, [size(leaf) for leaf in leaves])
    shaped = [tf.cast(tf.reshape(p, leaf.shape), leaf.dtype) for p, leaf in zip(parts, leaves)]
    return tf.nest.pack_sequence_as(like, shaped)


def over_valid(
    combine: Callable[[tf.Tensor], tf.Tensor], rows: tf.Tensor, valid: tf.Tensor
) -> tf.Tensor:
    """Returns `combine` applied to the valid rows, or zeros if no row is valid."""

    def combined() -> tf.Tensor:
        chosen = tf.cond(tf.reduce_all(valid), lambda: rows, lambda: tf.boolean_mask(rows, valid))
        return combine(chosen)

    result = tf.cond(tf.reduce_any(valid), combined, lambda: tf.zeros(rows.shape[1:], rows.dtype))
    return tf.ensure_shape(result, rows.shape[1:])
