"""Computes on the rows of large arrays a few at a time, so that they stay in the cache."""

from collections.abc import Callable
from typing import Any

from fed_core.imports import tf


def map_rows(function: Callable[[Any], Any], arrays: Any, size: int) -> Any:
    """Returns `function(arrays)`, for nests of tensors and a function that treats each row alone.

    It is given up to `size` rows at a time, or all of them if their number is not known.
    """
    count = tf.nest.flatten(arrays)[0].shape[0]
    if count is None or count <= size:
        return function(arrays)
    whole = (count - 1) // size

    def on_rows(start: int | tf.Tensor, rows: int) -> Any:
        def cut(array: tf.Tensor) -> tf.Tensor:
            rest = array.shape[1:].as_list()
            return tf.slice(array, [start] + [0] * len(rest), [rows, *rest])

        return function(tf.nest.map_structure(cut, arrays))

    def step(index: tf.Tensor, lists: list[tf.TensorArray]) -> tuple:
        parts = tf.nest.flatten(on_rows(index * size, size))
        return index + 1, [found.write(index, part) for found, part in zip(lists, parts)]

    last = on_rows(whole * size, count - whole * size)
    ends = tf.nest.flatten(last)
    lists = [
        tf.TensorArray(end.dtype, whole + 1, infer_shape=False).write(whole, end) for end in ends
    ]
    _, lists = tf.while_loop(lambda index, _: index < whole, step, (0, lists))
    joined = [tf.reshape(found.concat(), [count, *e.shape[1:]]) for found, e in zip(lists, ends)]
    return tf.nest.pack_sequence_as(last, joined)
