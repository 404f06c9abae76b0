"""Top-k and random-k, with their positions counted. Top-k is biased."""

import dataclasses
import math

from compression import vectors
from compression.codec import Codec
from compression.transforms import draws
from compression.vectors import Shapes, Tensors
from compression.wire import indexing, masks
from compression.wire.payload import Reader
from fed_core.checks import check_range
from fed_core.imports import tf

_STRIDE = 37  # Of the sample. It is a prime, so that it meets every column of most matrices.


@dataclasses.dataclass(frozen=True)
class _Sparsifier(Codec):
    """Keeps the share `density` of all coordinates, and at least one, as float32."""

    density: float

    def __post_init__(self) -> None:
        check_range("density", self.density, 1e-6, 1)

    def _count(self, size: int) -> int:
        return max(1, round(self.density * size))


@dataclasses.dataclass(frozen=True)
class TopK(_Sparsifier):
    """Sends the coordinates of largest magnitude, and their entropy-coded positions."""

    payload_name = "TopK"

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        values, size = vectors.flatten(tensors), vectors.size(tensors)
        positions = _highest(tf.abs(values), self._count(size))
        return [*masks.write(positions, size), indexing.take(values, positions)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        size = vectors.size(shapes)
        positions = masks.read(reader, size)
        values = reader.take(tf.float32, tf.size(positions))
        return vectors.split(indexing.place(values, positions, size), shapes)


@dataclasses.dataclass(frozen=True)
class RandK(_Sparsifier):
    """Sends k of d coordinates at random, which the decoder scales by d/k. A key gives which.

    Layout 1 draws a score for each coordinate and takes the k highest. Layout 2 draws k positions,
    which is faster up to a density of a quarter.
    """

    unbiased = True
    payload_name = "RandK"

    @property
    def payload_version(self) -> int:
        return 2 if self.density <= 0.25 else 1

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, values = draws.key_of(seed), vectors.flatten(tensors)
        positions = self._positions(key, values.shape[0], self.payload_version)
        return [key, indexing.take(values, positions)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, size = reader.take(tf.int32), vectors.size(shapes)
        values = reader.take(tf.float32, self._count(size)) * (size / self._count(size))
        positions = tf.cond(
            tf.equal(reader.version, 1),
            lambda: self._positions(key, size, 1),
            lambda: self._positions(key, size, self.payload_version),
        )
        return vectors.split(indexing.place(values, positions, size), shapes)

    def _positions(self, key: tf.Tensor, size: int, version: int) -> tf.Tensor:
        count = self._count(size)
        if version == 1 or count == size:
            return _highest(draws.uniform(key, draws.Stream.SELECTION, [size]), count)
        return draws.distinct(key, draws.Stream.SELECTION, count, size)


def _highest(scores: tf.Tensor, count: int) -> tf.Tensor:
    """Returns the rising positions of the `count` highest scores. Ties go to the first.

    A threshold takes linear time; `top_k` and a sort are several times slower.
    """
    positions = _candidates(scores, count)
    found = indexing.take(scores, positions)
    least = tf.raw_ops.NthElement(input=found, n=count - 1, reverse=True)
    above, tied = found > least, tf.equal(found, least)
    allowed = count - tf.reduce_sum(tf.cast(above, tf.int32))
    last_tie = indexing.find(tied)[allowed - 1]
    best = indexing.find(above | (tied & (tf.range(tf.size(found)) <= last_tie)))
    return tf.reshape(indexing.take(positions, best), [count])


def _candidates(scores: tf.Tensor, count: int) -> tf.Tensor:
    """Returns positions that include the `count` highest scores: few more, as a sample tells."""
    sample, everything = scores[::_STRIDE], lambda: tf.range(scores.shape[0])
    expected = count / _STRIDE
    rank = math.ceil(expected + 4 * math.sqrt(expected)) + 2
    if rank >= sample.shape[0]:
        return everything()
    found = indexing.find(scores >= tf.raw_ops.NthElement(input=sample, n=rank, reverse=True))
    return tf.cond(tf.size(found) >= count, lambda: found, everything)
