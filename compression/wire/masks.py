"""A lossless code for a boolean vector: Rice codes of the runs between its rarer values.

It is within 4.3% of the entropy at any density. Quotients, in unary, and remainders go in separate
fields, so that both directions are vector operations. The vector is given as the rising positions
of its true values, so a sparse one is never built.
"""

import numpy as np

from compression.vectors import Tensors
from compression.wire import indexing, packing
from compression.wire.indexing import Count
from compression.wire.payload import Reader
from fed_core.imports import tf


def write(positions: tf.Tensor, size: Count) -> Tensors:
    """Returns the fields of a vector of length `size`, which the reader must know."""
    ones = tf.size(positions)
    _, inverted, width, most_bytes = _plan(ones, size)
    runs = _runs(_inverted_if(inverted, positions, size))
    ends = _ends(tf.bitwise.right_shift(runs, width))
    length = tf.reduce_sum(ends[-1:] + 1)
    unary = packing.pack(indexing.place(np.uint8(1), ends, (length + 7) // 8 * 8), 2)
    return [
        packing.pack_number(ones, size),
        packing.pack_number(tf.size(unary), most_bytes),
        unary,
        packing.pack_bits(runs, width),
    ]


def read(reader: Reader, size: Count) -> tf.Tensor:
    """Takes a vector of length `size`, and returns the positions of its true values."""
    count, inverted, width, most_bytes = _plan(packing.unpack_number(reader, size), size)
    unary = packing.unpack(reader, 8 * packing.unpack_number(reader, most_bytes), 2, tf.bool)
    quotients = _runs(indexing.find(unary))
    quotients = reader.expect(tf.equal(tf.size(quotients), count), quotients)
    runs = tf.bitwise.left_shift(quotients, width) + packing.unpack_bits(reader, count, width)
    ends = _ends(runs)
    no_overflow = tf.minimum(tf.reduce_min(runs), tf.reduce_min(ends)) >= 0
    fits = no_overflow & (tf.reduce_max(ends) < size)
    return _inverted_if(inverted, reader.expect(fits, ends), size)


def _plan(ones: tf.Tensor, size: Count) -> tuple[tf.Tensor, ...]:
    """Returns the rarer value's count, whether it is False, the Rice width and a bound on bytes."""
    count = tf.minimum(ones, size - ones)
    # One more bit of remainder pays where the mean distance exceeds 2.08·2ʲ + 1/2.
    distance = 25 * tf.cast(2 * size - count, tf.int64) // tf.cast(tf.maximum(count, 1), tf.int64)
    width = tf.reduce_sum(tf.cast(distance > 104 * 2 ** np.arange(30), tf.int32))
    return count, count < ones, width, (count + tf.bitwise.right_shift(size, width) + 7) // 8


def _inverted_if(inverted: tf.Tensor, positions: tf.Tensor, size: Count) -> tf.Tensor:
    chosen = tf.cond(inverted, lambda: indexing.others(positions, size), lambda: positions)
    return tf.reshape(chosen, [-1])


def _runs(positions: tf.Tensor) -> tf.Tensor:
    """Returns the number of positions that were skipped before each."""
    return positions - tf.concat([[-1], positions], 0)[:-1] - 1


def _ends(runs: tf.Tensor) -> tf.Tensor:
    """Undoes `_runs`."""
    return indexing.running_sum(runs + 1) - 1
