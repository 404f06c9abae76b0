"""TensorFlow's stateless random ops in integer arithmetic, so that both back ends draw alike.

XLA's own kernels give other numbers. This is Philox 4x32-10 (Salmon et al., Parallel Random
Numbers: As Easy as 1, 2, 3, 2011), with the conversions of TensorFlow's CPU kernels.
"""

import math

from fed_core.imports import tf

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_SEED_KEY = (0x3EC8F720, 0x02461E29)
_FLOATS = {  # The integer of the same size, the bits of the mantissa, and the exponent of 1.
    tf.bfloat16: (tf.uint16, 7, 127),
    tf.float16: (tf.uint16, 10, 15),
    tf.float32: (tf.uint32, 23, 127),
    tf.float64: (tf.uint64, 52, 1023),
}


def key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """`StatelessRandomGetKeyCounter`."""
    first, second = tf.unstack(tf.bitcast(tf.cast(seed, tf.int64), tf.uint64))
    key = [tf.constant(word, tf.uint32) for word in _SEED_KEY]
    mixed = _block([*_halves(first), *_halves(second)], key)
    high = _joined(*mixed[2:])
    return [tf.stack([_joined(*mixed[:2])]), tf.stack([tf.zeros_like(high), high])]


def bits(shape: tuple[int, ...], key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """`StatelessRandomUniformFullIntV2`."""
    words = _words(math.prod(shape) * dtype.size // 4, key, counter)
    words = _joined(words[::2], words[1::2]) if dtype.size == 8 else words
    return tf.reshape(tf.bitcast(words, dtype), shape)


def integers(
    shape: tuple[int, ...], key: tf.Tensor, counter: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """`StatelessRandomUniformIntV2`."""
    unsigned = tf.uint64 if low.dtype.size == 8 else tf.uint32
    offsets = bits(shape, key, counter, unsigned) % tf.bitcast(high - low, unsigned)
    return low + tf.bitcast(offsets, low.dtype)


def uniform(
    shape: tuple[int, ...], key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """`StatelessRandomUniformV2`: random low bits of the mantissa of a number from 1 to 2."""
    unsigned, mantissa, one = _FLOATS[dtype]
    words = _words(math.prod(shape) * (2 if dtype.size == 8 else 1), key, counter)
    words = _joined(words[1::2], words[::2]) if dtype.size == 8 else words
    fraction = tf.bitwise.bitwise_and(words, tf.constant(2**mantissa - 1, words.dtype))
    number = tf.cast(fraction + tf.constant(one << mantissa, words.dtype), unsigned)
    return tf.reshape(tf.bitcast(number, dtype) - 1, shape)


def normal(
    shape: tuple[int, ...], key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """`StatelessRandomNormalV2`, by the Box-Muller transform."""
    size = math.prod(shape)
    pairs = uniform((-(-size // 2), 2), key, counter, dtype if dtype.size == 8 else tf.float32)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, :1], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1:]
    values = tf.reshape(radius * tf.concat([tf.sin(angle), tf.cos(angle)], 1), [-1])
    return tf.reshape(tf.cast(values[:size], dtype), shape)


def _words(count: int, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """Returns the first words of a stream."""
    low = counter[0] + tf.cast(tf.range(-(-count // 4)), tf.uint64)
    high = counter[1] + tf.cast(low < counter[0], tf.uint64)
    blocks = _block([*_halves(low), *_halves(high)], _halves(key[0]))
    return tf.reshape(tf.stack(blocks, 1), [-1])[:count]


def _block(counter: list[tf.Tensor], key: list[tf.Tensor]) -> list[tf.Tensor]:
    xor = tf.bitwise.bitwise_xor
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(tf.cast(word, tf.uint64) * tf.constant(factor, tf.uint64))
            for word, factor in zip(counter[::2], _MULTIPLIERS)
        )
        counter = [
            xor(xor(high1, counter[1]), key[0]),
            low1,
            xor(xor(high0, counter[3]), key[1]),
            low0,
        ]
        key = [word + tf.constant(step, tf.uint32) for word, step in zip(key, _KEY_STEPS)]
    return counter


def _halves(word: tf.Tensor) -> list[tf.Tensor]:
    high = tf.bitwise.right_shift(word, tf.constant(32, tf.uint64))
    return [tf.cast(word, tf.uint32), tf.cast(high, tf.uint32)]


def _joined(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    shifted = tf.bitwise.left_shift(tf.cast(high, tf.uint64), tf.constant(32, tf.uint64))
    return shifted + tf.cast(low, tf.uint64)
