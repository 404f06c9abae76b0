"""Unbiased stochastic rounding to even levels, and the fields of the symbols that it gives."""

from compression import vectors
from compression.transforms import draws
from compression.vectors import Shapes, Tensors
from compression.wire import entropy, packing
from compression.wire.payload import Reader
from fed_core.imports import tf


def round_stochastically(values: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Returns one of the two nearest whole numbers to each value, which is its mean."""
    noise = draws.dither(key, draws.Stream.ROUNDING, values.shape.num_elements())
    return tf.floor(values + tf.reshape(noise, values.shape))


def quantize(
    values: tf.Tensor, low: tf.Tensor, high: tf.Tensor, levels: int, key: tf.Tensor
) -> tf.Tensor:
    """Returns symbols from 0, for `low`, to levels - 1, for `high`. Values beyond are clipped."""
    step = (high - low) / (levels - 1)
    symbols = round_stochastically((values - low) / tf.where(step > 0, step, 1.0), key)
    return tf.minimum(tf.nn.relu(symbols), levels - 1.0)


def write(
    tensors: Tensors, lows: Tensors, highs: Tensors, levels: int, key: tf.Tensor, *, coded: bool
) -> Tensors:
    """Returns the symbols of each tensor between its bounds, packed or entropy-`coded`."""
    fields, small = [], []
    for i, (tensor, low, high) in enumerate(zip(tensors, lows, highs)):
        symbols = tf.reshape(quantize(tensor, low, high, levels, key + i), [-1])
        if not _goes_alone(tensor.shape, levels, coded):
            small.append(symbols)
        elif coded:
            fields += entropy.write(tf.cast(symbols, tf.int32))
        else:
            fields.append(packing.pack(symbols, levels))
    return [packing.pack(vectors.flatten(small), levels), *fields] if small else fields


def read(
    reader: Reader, shapes: Shapes, lows: Tensors, highs: Tensors, levels: int, *, coded: bool
) -> Tensors:
    """Takes what `write` returned, and returns the values that the symbols stand for."""
    small = [shape for shape in shapes if not _goes_alone(shape, levels, coded)]
    together = iter(vectors.split(packing.unpack(reader, vectors.size(small), levels), small))

    def symbols(shape: tf.TensorShape) -> tf.Tensor:
        if not _goes_alone(shape, levels, coded):
            return next(together)
        size = shape.num_elements()
        flat = entropy.read(reader, size) if coded else packing.unpack(reader, size, levels)
        return tf.reshape(tf.cast(flat, tf.float32), shape)

    return [symbols(s) * ((hi - lo) / (levels - 1)) + lo for s, lo, hi in zip(shapes, lows, highs)]


def _goes_alone(shape: tf.TensorShape, levels: int, coded: bool) -> bool:
    """Whether a tensor is long enough to repay an entropy table, or to be worth not copying."""
    return shape.num_elements() >= (max(256, 8 * levels) if coded else 2**16)
