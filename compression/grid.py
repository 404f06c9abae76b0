"""Unbiased stochastic rounding to even levels, and the fields of the symbols that it gives."""

from compression import draws, entropy, packing, vectors
from compression.codec import Shapes, Tensors
from compression.payload import Reader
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
    return tf.raw_ops.ClipByValue(t=symbols, clip_value_min=0.0, clip_value_max=levels - 1.0)


def write(
    tensors: Tensors, lows: Tensors, highs: Tensors, levels: int, key: tf.Tensor, *, coded: bool
) -> Tensors:
    """Returns the symbols of each tensor between its bounds, packed or entropy-`coded`."""
    fields, plain = [], []
    for i, (tensor, low, high) in enumerate(zip(tensors, lows, highs)):
        symbols = tf.reshape(quantize(tensor, low, high, levels, key + i), [-1])
        if coded and _repays_table(tensor.shape, levels):
            fields += entropy.write(tf.cast(symbols, tf.int32))
        else:
            plain.append(symbols)
    return [packing.pack(vectors.flatten(plain), levels), *fields] if plain else fields


def read(
    reader: Reader, shapes: Shapes, lows: Tensors, highs: Tensors, levels: int, *, coded: bool
) -> Tensors:
    """Takes what `write` returned, and returns the values that the symbols stand for."""
    is_plain = [not (coded and _repays_table(shape, levels)) for shape in shapes]
    plain = [shape for shape, chosen in zip(shapes, is_plain) if chosen]
    unpacked = iter(vectors.split(packing.unpack(reader, vectors.size(plain), levels), plain))
    decoded = lambda shape: tf.cast(entropy.read(reader, shape.num_elements()), tf.float32)
    symbols = [next(unpacked) if chosen else decoded(s) for s, chosen in zip(shapes, is_plain)]
    return [s * ((high - low) / (levels - 1)) + low for s, low, high in zip(symbols, lows, highs)]


def _repays_table(shape: tf.TensorShape, levels: int) -> bool:
    return shape.num_elements() >= max(256, 8 * levels)
