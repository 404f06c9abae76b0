"""Stateless seeds, as `int64[2]` tensors, keyed by a name, a round and a client's own input."""

import hashlib
import secrets
from typing import Any

import numpy as np

from fed_core.errors import UserError
from fed_core.imports import tf

# Large tensors are folded to rows of this many 64-bit words. It is odd, so that the sign bits of
# a row do not cancel in its sum and x and -x get different seeds.
_WIDTH = 509
_ODD = 0x9E3779B97F4A7C15 - 2**64  # 2⁶⁴ over the golden ratio, as an int64.


def check(seed: int | None) -> int | None:
    """Returns a user's seed, which is an integer or None."""
    if not isinstance(seed, int | np.integer | None):
        raise UserError(f"seed must be an integer or None, not {seed!r}.")
    return seed


def derive(seed: int | None, name: str, *keys: Any) -> tf.Tensor:
    """Returns a stateless seed that depends on the user's `seed`, a stream's `name` and `keys`.

    `keys` are nests of tensors. TFF gives a client no id, so a client passes the round and a
    checksum of its own input. With `seed=None` each execution returns fresh entropy, whatever the
    global seed is.
    """
    if seed is None:
        return tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int64)
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=16).digest()
    return fold_in(tf.constant(np.frombuffer(digest, "<i8")), *keys)


def secret() -> tf.Tensor:
    """Returns a seed for noise that must not be guessed: new in each execution, and stored nowhere.

    TensorFlow's own entropy comes from a generator with a seed of 32 bits, all of which can be
    tried. So the graph also holds 128 bits from the operating system.
    """
    key = tf.constant(np.frombuffer(secrets.token_bytes(16), "<i8"))
    return tf.bitwise.bitwise_xor(derive(None, "secret"), key)


def fold_in(seed: tf.Tensor, *keys: Any) -> tf.Tensor:
    """Returns an independent seed for each value of `keys`."""
    parts = [seed, *tf.nest.flatten(keys, expand_composites=True)]
    data = tf.concat([_summary(tf.convert_to_tensor(part)) for part in parts], 0)
    word = tf.bitcast(tf.fingerprint(data[tf.newaxis]), tf.int64)
    return tf.concat([word, seed[:1]], 0)


def checksum(previous: tf.Tensor, batch: Any) -> tf.Tensor:
    """Returns an int64 checksum of a batch, chained to the `previous` one.

    Unlike `fold_in` it is integer arithmetic alone, which every back end compiles and which gives
    the same bits on all of them.
    """
    total = previous
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        words = _words(tf.convert_to_tensor(leaf))
        width = words.shape[1:].num_elements()
        if width is None:
            width = tf.reduce_prod(tf.shape(words, tf.int64)[1:])
            factors = _scramble(tf.range(width) + 1) * 2 + 1
        else:
            factors = _factors(width)
        count = tf.shape(words, tf.int64)[0]
        rows = tf.reshape(tf.reshape(words, [count, width]) @ tf.reshape(factors, [-1, 1]), [-1])
        total = tf.reduce_sum(_scramble(rows + (tf.range(count) * _ODD + (total + 1))))
    return total


def _words(tensor: tf.Tensor) -> tf.Tensor:
    """Returns an int64 for each element, made from all its bits, in rank 1 or more."""
    if tensor.dtype == tf.string:
        tensor = tf.strings.to_hash_bucket_fast(tensor, 2**62)
    elif tensor.dtype.is_floating or tensor.dtype.is_complex:
        tensor = tf.bitcast(tensor, {2: tf.int16, 4: tf.int32}.get(tensor.dtype.size, tf.int64))
    if tensor.dtype.size == 8:
        tensor = _scramble(tf.cast(tensor, tf.int64))  # Or top bits would cancel in pairs.
    return tf.cast(tensor if tensor.shape.rank else tensor[tf.newaxis], tf.int64)


def _factors(count: int) -> np.ndarray:
    """Returns fixed, random-looking odd numbers."""
    return np.frombuffer(hashlib.shake_128(b"checksum").digest(8 * count), "<i8") | 1


def _scramble(words: tf.Tensor) -> tf.Tensor:
    """Mixes each word's high and low bits, as a hash function does."""
    for _ in range(2):
        words += words // 2**32
        words *= words * 2 + _ODD  # One to one, and not linear: sums keep their terms apart.
    return words


def _summary(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a short digest of all of a tensor's elements, computed on its own device."""
    if tensor.dtype == tf.string:
        tensor = tf.strings.to_hash_bucket_fast(tensor, 2**62)
    elif tensor.dtype == tf.bool:
        tensor = tf.cast(tensor, tf.uint8)
    parts = [tf.reshape(tensor, [-1])]
    size, per_word = tensor.shape.num_elements(), 8 // tensor.dtype.size
    if size is not None and per_word and size >= 4 * _WIDTH * per_word:
        # Eight rows end on a 64-byte boundary, and only a slice that does is not copied.
        flat, row = parts[0], _WIDTH * per_word
        bulk, head = size - size % (8 * row), size - size % row
        pieces = [tf.reshape(piece, [-1, per_word]) for piece in (flat[:bulk], flat[bulk:head])]
        tables = [tf.reshape(tf.bitcast(piece, tf.int64), [-1, _WIDTH]) for piece in pieces]
        columns = tf.add_n([tf.reduce_sum(table, 0) for table in tables])
        parts = [columns, *(tf.reduce_sum(table, 1) for table in tables), flat[head:]]
    return tf.concat([tf.reshape(tf.bitcast(part, tf.uint8), [-1]) for part in parts], 0)
