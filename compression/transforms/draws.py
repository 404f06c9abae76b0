"""Random draws that an encoder and its decoder can both make, from a key of four bytes."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from compression.wire import payload
from fed_core import seeds
from fed_core.imports import tf

_COLUMNS = 1024


class Stream(enum.IntEnum):
    """Draws under one key are independent if their streams differ. Payloads fix these numbers."""

    ROTATION = 0
    ROUNDING = 1
    SELECTION = 2
    SCALES = 3
    SKETCH = 4


def key_of(seed: tf.Tensor) -> tf.Tensor:
    """Returns the int32 key of an `int64[2]` seed. Key + 1 and so on are independent of it."""
    return tf.bitcast(seeds.fold_in(seed)[0], tf.int32)[0]


def uniform(key: tf.Tensor, stream: Stream, shape: Sequence[int]) -> tf.Tensor:
    """Returns independent float32 values in [0, 1)."""
    return tf.raw_ops.StatelessRandomUniformV2(**_philox(key, stream, shape))


def dither(key: tf.Tensor, stream: Stream, size: int) -> tf.Tensor:
    """Returns pairwise independent values in [0, 1), far faster than independent ones.

    Their bits are the XOR of a row's draw and a column's. Means and variances of any sum of
    rounded values are exactly what independent draws would give.
    """
    if size <= 2 * _COLUMNS:
        return uniform(key, stream, [size])
    values = uniform(key, stream, [_COLUMNS - (-size // _COLUMNS)])
    bits = tf.bitcast(values + 1, tf.int32)  # In [1, 2), floats differ in their mantissas alone.
    rows = tf.bitwise.bitwise_and(bits[_COLUMNS:, tf.newaxis], 2**23 - 1)
    mixed = tf.bitcast(tf.bitwise.bitwise_xor(rows, bits[:_COLUMNS]), tf.float32)
    return tf.reshape(mixed - 1, [-1])[:size]


def normal(key: tf.Tensor, stream: Stream, shape: Sequence[int]) -> tf.Tensor:
    """Returns independent standard normal float32 values."""
    return tf.raw_ops.StatelessRandomNormalV2(**_philox(key, stream, shape))


def distinct(key: tf.Tensor, stream: Stream, count: int, size: int) -> tf.Tensor:
    """Returns `count` distinct int32 values below `size`, of which every set is equally likely.

    They are the first distinct ones among independent draws, so `count` should be well below
    `size`. The few keys that give too few pass the turn to the next key.
    """
    repeats = -size * math.log1p(-count / size) - count
    shape = [count + math.ceil(repeats + 5 * math.sqrt(repeats)) + 8]

    def attempt(key: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor]:
        # With 32 bits, the remainder would favour the low values of a large range.
        low, high = np.int64([0, size])
        values = tf.raw_ops.StatelessRandomUniformIntV2(
            **_philox(key, stream, shape), minval=low, maxval=high
        )
        return [key + 1, tf.unique(tf.cast(values, tf.int32))[0]]

    too_few = lambda _, found: tf.size(found) < count
    _, found = payload.repeat(too_few, attempt, [key, tf.zeros([0], tf.int32)])
    return tf.reshape(found[:count], [count])


def signs(key: tf.Tensor, stream: Stream, shape: Sequence[int]) -> tf.Tensor:
    """Returns independent values of ±1."""
    return tf.floor(2 * uniform(key, stream, shape)) * 2 - 1


def _philox(key: tf.Tensor, stream: Stream, shape: Sequence[int]) -> dict:
    # The algorithm is named because the default one depends on the device and on XLA.
    return {
        "shape": tf.convert_to_tensor(shape, tf.int32),
        "key": tf.bitcast(tf.cast([key], tf.int64), tf.uint64),
        "counter": np.array([0, stream], np.uint64),
        "alg": tf.random.Algorithm.PHILOX.value,
    }
