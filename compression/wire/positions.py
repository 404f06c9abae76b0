"""A lossless code for a set of positions in a vector, as a sparse codec needs."""

from compression.vectors import Tensors
from compression.wire import masks
from compression.wire.payload import Reader, require
from fed_core.imports import tf


def write_positions(positions: tf.Tensor, size: int) -> Tensors:
    """Returns the fields of rising positions in a vector of length `size`.

    They cost within 4.3% of the entropy of the set, and a few bytes. The code holds no order, so
    positions that do not rise are refused: their values would be paired wrongly.
    """
    positions = tf.cast(tf.reshape(positions, [-1]), tf.int32)
    fenced = tf.concat([[-1], positions, [size]], 0)
    rule = f"Positions must rise, without repeats, and lie in 0 to {size - 1}: use tf.sort."
    return masks.write(require(tf.reduce_all(fenced[1:] > fenced[:-1]), rule, positions), size)


def read_positions(reader: Reader, size: int) -> tf.Tensor:
    """Takes the positions, as a rising int64 vector."""
    return tf.cast(masks.read(reader, size), tf.int64)
