"""Spends a budget of bits on blocks of unequal energy, without bias: `LowRank`'s second half.

For energy v per coordinate and a price λ per bit, a block's width b minimises c_b·v + λb, where
c_b is EDEN's error, and it is kept with probability p = min(1, √((1 + c₁)·v/λ)). Its relative error
is then (1 + c_b)/p - 1.
"""

import math

from compression import vectors
from compression.transforms import draws, lloyd_max
from compression.transforms.rotation import Blocks
from compression.vectors import Tensors
from compression.wire import indexing, packing
from compression.wire.indexing import Count
from compression.wire.payload import Reader
from fed_core.imports import tf

BLOCK = 256
_BLOCKS = Blocks(16, 16, 16)  # The count stands for "many".
_WIDTH_BITS = 3
_KEPT_BITS = _WIDTH_BITS + 16  # A kept block's width and scale.
_GAIN = 1 + lloyd_max.ERRORS[1]


def error_and_bits(worth: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the relative error and the bits per coordinate, at `worth` = v/λ."""
    width, probability = _choose(tf.maximum(worth, 1e-20))
    errors = indexing.take(tf.constant(lloyd_max.ERRORS, worth.dtype), tf.cast(width, tf.int32))
    return (1 + errors) / probability - 1, probability * (width + _KEPT_BITS / BLOCK) + 1 / BLOCK


def write(streams: list[Tensors], budget: tf.Tensor, enough: tf.Tensor, key: tf.Tensor) -> Tensors:
    """Returns the fields of some streams, in `budget` bits and padding.

    It spends fewer where those bring the expected squared error down to `enough`.
    A stream is tensors that are taken as one vector. Streams draw independently.
    """
    rows = [_in_blocks(parts) for parts in streams]
    norms = [tf.cast(tf.math.reduce_euclidean_norm(r, 1), tf.float64) for r in rows]
    energies = [norm * norm / BLOCK for norm in norms]
    price = _price(energies, tf.cast(budget, tf.float64), tf.cast(enough, tf.float64))
    return [
        field
        for i, (blocks, energy) in enumerate(zip(rows, energies))
        for field in _write_stream(blocks, energy / price, key + i)
    ]


def read(reader: Reader, sizes: list[Count], key: tf.Tensor) -> Tensors:
    """Takes the vectors of these sizes, each followed by padding."""
    return [_read_stream(reader, -(-size // BLOCK), key + i) for i, size in enumerate(sizes)]


def _in_blocks(tensors: Tensors) -> tf.Tensor:
    padding = tf.zeros([-tf.add_n([tf.size(t) for t in tensors]) % BLOCK])
    return tf.reshape(vectors.flatten([*tensors, padding]), [-1, BLOCK])


def _choose(worth: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns b and p. A further bit pays each time that the worth has about quadrupled."""
    width = tf.floor(tf.math.log(worth) / math.log(4) + 1.42)
    return tf.clip_by_value(width, 1, lloyd_max.MAX_WIDTH), tf.minimum(tf.sqrt(_GAIN * worth), 1)


def _price(energies: Tensors, budget: tf.Tensor, enough: tf.Tensor) -> tf.Tensor:
    """Returns, by bisection, about the lowest λ at which no draw can exceed the budget.

    The error does not fall below `enough`.
    """

    def most_bits(energy: tf.Tensor, price: tf.Tensor) -> tf.Tensor:
        # Blocks in doubt have width 1, and systematic sampling keeps at most ⌈Σp⌉.
        width, probability = _choose(energy / price)
        kept = tf.math.ceil(tf.reduce_sum(probability))
        return kept * (BLOCK + _KEPT_BITS) + BLOCK * tf.reduce_sum(width - 1)

    def halve(price: tf.Tensor, step: tf.Tensor) -> Tensors:
        fits = tf.add_n([most_bits(energy, price / step) for energy in energies]) <= budget
        errors, _ = error_and_bits(everything / (price / step))
        fits &= BLOCK * tf.reduce_sum(everything * errors) >= enough
        return [tf.where(fits, price / step, price), tf.sqrt(step)]

    everything = tf.concat(energies, 0)
    budget -= tf.cast(tf.size(everything), tf.float64)
    one_block = 1.001 * _GAIN * tf.reduce_sum(tf.sqrt(everything)) ** 2
    start = [one_block, tf.constant(2.0**40, tf.float64)]
    return tf.while_loop(lambda price, step: step > 1.0005, halve, start)[0]


def _write_stream(rows: tf.Tensor, worth: tf.Tensor, key: tf.Tensor) -> Tensors:
    width, probability = _choose(worth)
    offset = tf.cast(draws.uniform(key, draws.Stream.SELECTION, [1]), tf.float64)
    ticks = tf.floor(tf.cumsum(tf.concat([offset, probability], 0)))
    keep = ticks[1:] > ticks[:-1]
    kept = tf.where(keep)[:, 0]
    width = tf.cast(tf.gather(width, kept), tf.int32)[:, tf.newaxis]
    probability = tf.cast(tf.gather(probability, kept), tf.float32)[:, tf.newaxis]

    z, rms = lloyd_max.standardize(_BLOCKS.rotate(tf.gather(rows, kept), key))
    symbols, levels = lloyd_max.quantize(z, width)
    scales = rms * lloyd_max.scale(z, levels) / probability
    block, plane = _planes(width)
    bits = tf.bitwise.right_shift(tf.gather(tf.cast(symbols, tf.uint8), block), plane)
    return [
        packing.pack(keep, 2),
        packing.pack_bits(width[:, 0] - 1, _WIDTH_BITS),
        lloyd_max.to_bfloat16(scales, key),
        packing.pack(tf.bitwise.bitwise_and(bits, 1), 2),
    ]


def _read_stream(reader: Reader, count: Count, key: tf.Tensor) -> tf.Tensor:
    kept = tf.where(packing.unpack(reader, count, 2) > 0)
    num_kept = tf.shape(kept)[0]
    width = packing.unpack_bits(reader, num_kept, _WIDTH_BITS)[:, tf.newaxis] + 1
    scales = tf.cast(reader.take(tf.bfloat16, num_kept), tf.float32)[:, tf.newaxis]
    block, plane = _planes(width)
    bits = tf.reshape(packing.unpack(reader, tf.size(block) * BLOCK, 2), [-1, BLOCK])
    symbols = tf.math.unsorted_segment_sum(bits * 2 ** tf.cast(plane, tf.float32), block, num_kept)
    rows = _BLOCKS.restore(scales * lloyd_max.levels(symbols, width), key)
    return tf.reshape(tf.math.unsorted_segment_sum(rows, kept[:, 0], count), [-1])


def _planes(width: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the block, and as a column the bit, of each row of 256 bits that is sent."""
    pairs = tf.where(tf.range(lloyd_max.MAX_WIDTH) < width)
    return pairs[:, 0], tf.cast(pairs[:, 1:], tf.uint8)
