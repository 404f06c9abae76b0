"""A lossless code for a boolean vector: Rice codes of the runs between its rarer values.

It is within 4.3% of the entropy at any density. Quotients, in unary, and remainders go in separate
fields, so that both directions are vector operations.
"""

import numpy as np

from compression.vectors import Tensors
from compression.wire import packing
from compression.wire.packing import Count
from compression.wire.payload import Reader
from fed_core.imports import tf


def write(mask: tf.Tensor) -> Tensors:
    """Returns the fields of a boolean vector, whose length the reader must know."""
    size, ones = tf.size(mask), tf.reduce_sum(tf.cast(mask, tf.int32))
    count, inverted, width, most_bytes = _plan(ones, size)
    runs = _runs(tf.not_equal(mask, inverted))
    ends = _ends(tf.bitwise.right_shift(runs, width))
    length = tf.maximum(tf.reduce_max(ends), -1) + 1
    unary = packing.pack(_marked(ends, (length + 7) // 8 * 8), 2)
    return [
        packing.pack_number(ones, size),
        packing.pack_number(tf.size(unary), most_bytes),
        unary,
        packing.pack_bits(runs, width),
    ]


def read(reader: Reader, size: Count) -> tf.Tensor:
    """Takes a boolean vector of length `size`."""
    count, inverted, width, most_bytes = _plan(packing.unpack_number(reader, size), size)
    quotients = _runs(packing.unpack(reader, 8 * packing.unpack_number(reader, most_bytes), 2) > 0)
    quotients = reader.expect(tf.equal(tf.size(quotients), count), quotients)
    ends = _ends(
        tf.bitwise.left_shift(quotients, width) + packing.unpack_bits(reader, count, width)
    )
    ends = reader.expect(tf.reduce_all((ends >= 0) & (ends < size)), ends)
    return tf.not_equal(_marked(ends, size) > 0, inverted)


def _plan(ones: tf.Tensor, size: Count) -> tuple[tf.Tensor, ...]:
    """Returns the rarer value's count, whether it is False, the Rice width and a bound on bytes."""
    count = tf.minimum(ones, size - ones)
    # One more bit of remainder pays where the mean distance exceeds 2.08·2ʲ + 1/2.
    distance = 25 * tf.cast(2 * size - count, tf.int64) // tf.cast(tf.maximum(count, 1), tf.int64)
    width = tf.reduce_sum(tf.cast(distance > 104 * 2 ** np.arange(30), tf.int32))
    return count, count < ones, width, (count + tf.bitwise.right_shift(size, width) + 7) // 8


def _runs(mask: tf.Tensor) -> tf.Tensor:
    """Returns the number of False values before each True one."""
    ends = tf.cast(tf.reshape(tf.where(mask), [-1]), tf.int32)
    return ends - tf.concat([[-1], ends], 0)[:-1] - 1


def _ends(runs: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(runs + 1) - 1


def _marked(positions: tf.Tensor, size: Count) -> tf.Tensor:
    return tf.raw_ops.DenseBincount(input=positions, size=size, weights=tf.zeros([0]))
