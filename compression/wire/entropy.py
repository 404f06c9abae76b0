"""Lossless coding of symbols, within 5% of their entropy whatever their distribution.

Symbols are ranked by frequency, and the ranks are cut into groups of 2ʷ that are about equally
likely. Group by group, a mask tells which of the remaining symbols are in it, and those send their
w low bits as they are. By the chain rule, the masks' entropies add up to that of the groups.
"""

import math
from typing import Any

import numpy as np

from compression.vectors import Tensors
from compression.wire import indexing, masks, packing
from compression.wire import payload as payloads
from compression.wire.indexing import Count
from fed_core.errors import UserError
from fed_core.imports import tf

_TOLERANCE = 0.005  # The share of its bits that a group may waste,
_GROUP_BITS = 64  # besides what one more group would cost.


def write(symbols: tf.Tensor) -> Tensors:
    """Returns the fields of an int32 vector of values from 0, whose length the reader must know."""
    values, index, counts = tf.unique_with_counts(symbols)
    order = tf.argsort(-counts, stable=True)
    table_width = packing.bit_length(tf.reduce_max(values))
    size = tf.size(symbols)

    def write_group(data: tf.Tensor, ranks: tf.Tensor, counts: tf.Tensor) -> Tensors:
        width = _group_width(counts, size)
        span = tf.bitwise.left_shift(1, width)
        later = ranks >= span
        members, rest = tf.dynamic_partition(ranks, tf.cast(later, tf.int32), 2)
        coded = lambda: payloads.join(masks.write(indexing.find(later), tf.size(later)))
        mask = tf.cond(span < tf.size(counts), coded, payloads.empty)
        fields = [data, tf.cast(width, tf.uint8), mask, packing.pack_bits(members, width)]
        return [payloads.join(fields), rest - span, counts[span:]]

    ranks = indexing.take(tf.math.invert_permutation(order), index)
    groups = payloads.repeat(
        lambda data, ranks, counts: tf.size(counts) > 0,
        write_group,
        [payloads.empty(), ranks, tf.gather(counts, order)],
    )
    return [
        packing.pack_number(tf.size(values), size),
        tf.cast(table_width, tf.uint8),
        packing.pack_bits(tf.gather(values, order), table_width),
        groups[0],
    ]


def read(reader: payloads.Reader, size: Count) -> tf.Tensor:
    """Takes `size` symbols, as an int32 vector."""
    distinct = packing.unpack_number(reader, size)
    table = packing.unpack_bits(reader, distinct, packing.unpack_number(reader, 31))
    nothing = tf.zeros([0], tf.int32)

    def read_group(first: tf.Tensor, unread: tf.Tensor, *found: tf.Tensor) -> Tensors:
        width = packing.unpack_number(reader, 29)
        after = first + tf.bitwise.left_shift(1, width)
        later = reader.branch(
            after < distinct,
            lambda: masks.read(reader, tf.size(unread)),
            lambda: nothing,
        )
        members, rest = tf.dynamic_partition(unread, indexing.place(1, later, tf.size(unread)), 2)
        ranks = first + packing.unpack_bits(reader, tf.size(members), width)
        return [after, rest, tf.concat([found[0], members], 0), tf.concat([found[1], ranks], 0)]

    *_, positions, ranks = reader.repeat(
        lambda first, *_: first < distinct,
        read_group,
        [tf.constant(0), tf.range(size), nothing, nothing],
    )
    ranks = reader.expect(tf.reduce_max(ranks) < distinct, ranks)
    return indexing.place(indexing.take(table, ranks), positions, size)


def write_sparse(integers: tf.Tensor) -> Tensors:
    """Returns the fields of a float vector of signed whole numbers, most of them zero."""
    positions = indexing.find(tf.not_equal(integers, 0))
    values = tf.cast(indexing.take(integers, positions), tf.int32)
    symbols = 2 * tf.abs(values) - 2 - tf.bitwise.right_shift(values, 31)
    return masks.write(positions, tf.size(integers)) + write(symbols)


def read_sparse(reader: payloads.Reader, size: int) -> tf.Tensor:
    """Takes `size` signed whole numbers, as a float32 vector."""
    positions = masks.read(reader, size)
    symbols = read(reader, tf.size(positions))
    signs = 1 - 2 * tf.bitwise.bitwise_and(symbols, 1)
    values = (tf.bitwise.right_shift(symbols, 1) + 1) * signs
    return indexing.place(tf.cast(values, tf.float32), positions, size)


def arithmetic_coding_bound(values: Any) -> float:
    """Returns d·H + k·log₂(e(d + k)/k) + 66 bits, for d values, k distinct, of entropy H.

    It bounds arithmetic coding with its histogram and a 64-bit range (Suresh et al. 2017). It is a
    figure to compare with: reported bytes are always the lengths of payloads.
    """
    _, counts = np.unique(values, return_counts=True)
    d, k = int(counts.sum()), len(counts)
    if not d:
        raise UserError("The arithmetic-coding bound needs at least one value.")
    return float(counts @ np.log2(d / counts)) + k * math.log2(math.e * (d + k) / k) + 66


def _group_width(counts: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns the largest w at which w plain bits code the first 2ʷ ranks with little waste."""
    widths = tf.range(packing.bit_length(tf.size(counts) - 1) + 1)
    last = tf.minimum(tf.bitwise.left_shift(1, widths), tf.size(counts)) - 1
    counts, size = tf.cast(counts, tf.float64), tf.cast(size, tf.float64)

    def information(count: tf.Tensor) -> tf.Tensor:
        return count * tf.math.log(size / count) / math.log(2)

    members = tf.gather(tf.cumsum(counts), last)
    ideal = tf.gather(tf.cumsum(information(counts)), last)
    plain = information(members) + members * tf.cast(widths, tf.float64)
    return tf.reduce_max(tf.where(plain <= (1 + _TOLERANCE) * ideal + _GROUP_BITS, widths, 0))
