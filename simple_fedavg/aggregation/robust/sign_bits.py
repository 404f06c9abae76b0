"""Packs the signs of a nest of tensors into bits, eight to a byte."""

from typing import Any

import numpy as np

from fed_core.imports import tf
from simple_fedavg.aggregation.robust import vectors

_PLACES = np.array([1 << place for place in range(8)], np.uint8)


def pack(positive: tf.Tensor) -> tf.Tensor:
    """Returns a boolean vector of known length as `uint8`."""
    bits = tf.pad(tf.cast(positive, tf.uint8), [[0, -positive.shape[0] % 8]])
    return tf.reduce_sum(tf.reshape(bits, [-1, 8]) * _PLACES, 1)


def unpack(payload: tf.Tensor, like: Any) -> Any:
    """Returns 1 for each set bit and -1 for each other, in the shapes and dtypes of `like`."""
    signs = np.where(np.arange(256)[:, np.newaxis] & _PLACES, 1, -1).astype(np.float32)
    values = tf.reshape(tf.gather(signs, tf.cast(payload, tf.int32)), [-1])
    return vectors.split(values[: vectors.size(like)], like)
