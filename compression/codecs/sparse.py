"""Top-k and random-k, with their positions counted. Top-k is biased."""

import dataclasses

from compression import vectors
from compression.codec import Codec
from compression.transforms import draws
from compression.vectors import Shapes, Tensors
from compression.wire.payload import Reader
from compression.wire.positions import read_positions, write_positions
from fed_core.checks import check_range
from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class _Sparsifier(Codec):
    """Keeps the share `density` of all coordinates, and at least one, as float32."""

    density: float

    def __post_init__(self) -> None:
        check_range("density", self.density, 1e-6, 1)

    def _best(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns the positions of the highest scores, in order, as a column. Ties go to the first.

        A threshold takes linear time; `top_k` and a sort are several times slower.
        """
        count = self._count(scores.shape[0])
        least = tf.raw_ops.NthElement(input=scores, n=count - 1, reverse=True)
        candidates = tf.where(scores >= least)
        tied = tf.cast(tf.equal(tf.gather_nd(scores, candidates), least), tf.int32)
        allowed = tf.reduce_sum(tied) - (tf.size(tied) - count)
        best = tf.boolean_mask(candidates, tied * tf.cumsum(tied) <= allowed)
        return tf.ensure_shape(best, [count, 1])

    def _count(self, size: int) -> int:
        return max(1, round(self.density * size))


@dataclasses.dataclass(frozen=True)
class TopK(_Sparsifier):
    """Sends the coordinates of largest magnitude, and their entropy-coded positions."""

    payload_name = "TopK"

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        values = vectors.flatten(tensors)
        positions = self._best(tf.abs(values))
        return [*write_positions(positions, values.shape[0]), tf.gather_nd(values, positions)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        size = vectors.size(shapes)
        positions = read_positions(reader, size)[:, tf.newaxis]
        values = reader.take(tf.float32, tf.shape(positions)[0])
        return vectors.split(tf.scatter_nd(positions, values, [size]), shapes)


@dataclasses.dataclass(frozen=True)
class RandK(_Sparsifier):
    """Sends k of d coordinates at random, which the decoder scales by d/k. A key gives which."""

    unbiased = True
    payload_name = "RandK"

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, values = draws.key_of(seed), vectors.flatten(tensors)
        return [key, tf.gather_nd(values, self._positions(key, values.shape[0]))]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, size = reader.take(tf.int32), vectors.size(shapes)
        values = reader.take(tf.float32, self._count(size)) * (size / self._count(size))
        return vectors.split(tf.scatter_nd(self._positions(key, size), values, [size]), shapes)

    def _positions(self, key: tf.Tensor, size: int) -> tf.Tensor:
        return self._best(draws.uniform(key, draws.Stream.SELECTION, [size]))
