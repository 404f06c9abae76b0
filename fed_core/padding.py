"""Spares a model the work on the padding of a batch of sequences.

Each function changes only what is computed at padded positions. So a runtime that needs fixed
shapes may replace it with its first argument, and finds it by the mark `UNPADS`.
"""

import functools
from collections.abc import Callable

from fed_core.imports import tf

PADDING = -1  # The token that fills a sequence after its end.
UNPADS = "fedlean.unpads"


def trimmed(tokens: tf.Tensor) -> tf.Tensor:
    """Drops the columns of `[rows, length]` that are all padding."""
    return _marked(_to_longest, tokens)


def packed(values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """Turns `[rows, length, ...]` into one row, with the values of the real tokens alone."""
    return _with_inverse(_pack, _unpack, values, tokens)


def unpacked(values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    """Undoes `packed`, with zeros at the padding."""
    return _with_inverse(_unpack, _pack, values, tokens)


def _to_longest(tokens: tf.Tensor) -> tf.Tensor:
    lengths = tf.reduce_sum(tf.cast(tf.not_equal(tokens, PADDING), tf.int32), 1)
    return tokens[:, : tf.maximum(tf.reduce_max(lengths), 1)]


def _pack(values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    row = tf.gather_nd(values, tf.where(tf.not_equal(tokens, PADDING)))[tf.newaxis]
    # Its shape must not promise one row, for a runtime that keeps the padding.
    return tf.compat.v1.placeholder_with_default(row, values.shape)


def _unpack(values: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
    places = tf.where(tf.not_equal(tokens, PADDING))
    shape = tf.concat([tf.shape(tokens, tf.int64), values.shape[2:]], 0)
    return tf.scatter_nd(places, values[0], shape)


def _with_inverse(
    move: Callable, back: Callable, values: tf.Tensor, tokens: tf.Tensor
) -> tf.Tensor:
    """Gives the gradient a marked function too."""
    shape = [None, None, *values.shape[2:]]

    def moved(function: Callable, values: tf.Tensor) -> tf.Tensor:
        values.set_shape(shape)
        result = _marked(function, values, tokens)
        result.set_shape(shape)
        return result

    with_gradient = tf.custom_gradient(lambda x: (moved(move, x), functools.partial(moved, back)))
    return with_gradient(values)


def _marked(function: Callable, *args: tf.Tensor) -> tf.Tensor:
    specs = (tf.TensorSpec([None, None, *arg.shape[2:]], arg.dtype) for arg in args)
    return _traced(function, *specs)(*args)


@functools.cache
def _traced(function: Callable, *specs: tf.TensorSpec) -> Callable:
    # A model's own functions are inlined as it is traced, unless they are concrete.
    marked = tf.function(function, experimental_implements=UNPADS, autograph=False)
    return marked.get_concrete_function(*specs)
