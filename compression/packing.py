"""Packs symbols into bytes."""

import numpy as np

from compression.payload import Reader
from fed_core.imports import tf


def pack(symbols: tf.Tensor, levels: int) -> tf.Tensor:
    flat = tf.cast(tf.reshape(symbols, [-1]), tf.float32)
    rows = tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % 8]]), [-1, 8])
    return tf.cast(tf.linalg.matvec(rows, 2.0 ** np.arange(8, dtype=np.float32)), tf.uint8)


def unpack(reader: Reader, count: int, values: list[float]) -> tf.Tensor:
    table = np.float32(values)[np.arange(256)[:, None] >> np.arange(8) & 1]
    words = tf.cast(reader.take(tf.uint8, (count + 7) // 8), tf.int32)
    return tf.reshape(tf.gather(table, words), [-1])[:count]
