"""Packs symbols of any number of levels into bytes, within 2% of log₂(levels) bits each.

Several symbols are the digits of one word, and a word is cut into pieces that fill bytes. Digits
lie in planes, all first digits and then all second ones, so that every step is a vector operation.
Words of several digits or pieces are floats, on which TensorFlow's kernels are fastest.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from compression.wire.indexing import Count
from compression.wire.payload import Reader
from fed_core.checks import check_whole
from fed_core.imports import tf

MAX_LEVELS = 2**16


def pack(symbols: tf.Tensor, levels: int) -> tf.Tensor:
    """Returns the bytes of whole numbers from 0 to levels - 1, in row-major order."""
    per_word, piece, pieces, word_type = _layout(levels)
    words = _combine(tf.cast(symbols, word_type), levels, per_word)
    return _fill(tf.cast(_digits(words, 2**piece, pieces), tf.uint8), piece)


def unpack(reader: Reader, count: Count, levels: int, dtype: tf.DType = tf.float32) -> tf.Tensor:
    """Takes `count` symbols, as a vector."""
    per_word, piece, pieces, word_type = _layout(levels)
    num_pieces = -(-count // per_word) * pieces
    data = reader.take(tf.uint8, -(-num_pieces // (8 // piece)))
    words = _combine(tf.cast(_cut(data, piece)[:num_pieces], word_type), 2**piece, pieces)
    return tf.cast(_digits(words, levels, per_word)[:count], dtype)


def pack_bits(values: tf.Tensor, width: Count) -> tf.Tensor:
    """Returns the low `width` bits of an int32 vector; the width may be 0, or a tensor."""
    planes = tf.bitwise.right_shift(values, tf.range(width)[:, tf.newaxis])
    return pack(tf.bitwise.bitwise_and(planes, 1), 2)


def unpack_bits(reader: Reader, count: Count, width: Count) -> tf.Tensor:
    """Takes `count` int32 values of `width` bits."""
    planes = tf.reshape(unpack(reader, count * width, 2, tf.int32), [width, count])
    return tf.reduce_sum(tf.bitwise.left_shift(planes, tf.range(width)[:, tf.newaxis]), 0)


def bit_length(value: Count) -> tf.Tensor:
    """Returns the bits that an int32 from 0 to `value` needs."""
    return tf.reduce_sum(tf.cast(value >= 2 ** np.arange(31, dtype=np.int32), tf.int32))


def pack_number(value: tf.Tensor, most: Count) -> tf.Tensor:
    """Returns an int32 from 0 to `most` in the fewest whole bytes."""
    return tf.bitcast(value, tf.uint8)[: (bit_length(most) + 7) // 8]


def unpack_number(reader: Reader, most: Count) -> tf.Tensor:
    """Takes a number, and refuses one above `most`: so a payload cannot ask for much memory."""
    data = reader.take(tf.uint8, (bit_length(most) + 7) // 8)
    value = tf.bitcast(tf.reshape(tf.concat([data, np.zeros(4, np.uint8)], 0)[:4], [4]), tf.int32)
    return reader.expect((value >= 0) & (value <= most), value)


@functools.cache
def _layout(levels: int) -> tuple[int, int, int, tf.DType]:
    """Returns the symbols in a word, the bits in a piece, a word's pieces, and a type for words."""
    check_whole("levels", levels, 2, MAX_LEVELS)
    bits = {k: (levels**k - 1).bit_length() for k in range(1, 49) if levels**k <= 2**48}
    per_word = min(bits, key=lambda k: max(bits[k] / k, 1.02 * math.log2(levels)))
    piece = math.gcd(bits[per_word], 8)
    dtype = tf.float32 if bits[per_word] <= 20 else tf.float64
    pieces = bits[per_word] // piece
    return per_word, piece, pieces, tf.uint8 if per_word == pieces == 1 else dtype


def _combine(digits: tf.Tensor, base: int, planes: int) -> tf.Tensor:
    digits = tf.reshape(digits, [-1])
    if planes == 1:
        return digits
    powers = tf.constant([[base**j for j in range(planes)]], digits.dtype)
    return tf.reshape(powers @ _in_planes(digits, planes), [-1])


def _in_planes(digits: tf.Tensor, planes: int) -> tf.Tensor:
    """Returns a vector as that many rows, filled up with zeros."""
    size = digits.shape[0]
    if size is None or size % planes:
        missing = -(tf.size(digits) if size is None else size) % planes
        digits = tf.concat([digits, tf.zeros([missing], digits.dtype)], 0)
    return tf.reshape(digits, [planes, -1])


def _fill(pieces: tf.Tensor, bits: int) -> tf.Tensor:
    """Returns the bytes that pieces of `bits` bits fill, plane by plane."""
    if bits == 8:
        return pieces

    def shift_and_add(planes: tf.Tensor) -> tf.Tensor:
        shifted = tf.bitwise.left_shift(planes, np.arange(0, 8, bits)[:, np.newaxis])
        return tf.reduce_sum(shifted, 0, keepdims=True)

    return _by_eights(shift_and_add, _in_planes(pieces, 8 // bits))


def _cut(data: tf.Tensor, bits: int) -> tf.Tensor:
    """Undoes `_fill`."""
    if bits == 8:
        return data

    def shift_and_mask(row: tf.Tensor) -> tf.Tensor:
        shifted = tf.bitwise.right_shift(row, np.arange(0, 8, bits)[:, np.newaxis])
        return tf.bitwise.bitwise_and(shifted, (2**bits - 1) * 0x0101010101010101)

    return _by_eights(shift_and_mask, tf.reshape(data, [1, -1]))


def _by_eights(function: Callable[[tf.Tensor], tf.Tensor], rows: tf.Tensor) -> tf.Tensor:
    """Returns, flat, a function of rows of bytes, which is given each eight as one int64."""
    count, length = rows.shape[0], tf.size(rows) // rows.shape[0]
    padded = tf.concat([rows, tf.zeros([count, -length % 8], tf.uint8)], 1)
    result = function(tf.bitcast(tf.reshape(padded, [count, -1, 8]), tf.int64))
    result = tf.reshape(tf.bitcast(result, tf.uint8), [result.shape[0], -1])
    return tf.reshape(tf.slice(result, [0, 0], [-1, length]), [-1])


def _digits(words: tf.Tensor, base: int, planes: int) -> tf.Tensor:
    if planes == 1:
        return words
    # The half keeps a product with a rounded reciprocal on the right side of a whole number.
    inverses = tf.constant([[base**-j] for j in range(planes + 1)], words.dtype)
    quotients = tf.reshape(tf.floor(inverses * (words + 0.5)), [-1])
    size = tf.size(words)
    return quotients[: planes * size] - base * quotients[size:]
