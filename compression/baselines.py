"""The usual baselines, with indices and scales counted.

`TopK` and `ScaledSign` are biased. They are usually run with error feedback, which stateless
clients cannot keep, so they do worse here than in their papers.
"""

import dataclasses
import math

from compression import draws, entropy, grid, masks, packing, vectors
from compression.codec import Codec, Shapes, Tensors
from compression.payload import Reader
from fed_core.checks import check_range, check_whole
from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class Qsgd(Codec):
    """Alistarh et al. 2017: rounds stochastically to multiples of a bucket's norm/`num_levels`.

    The multiples are entropy-coded, where the paper has Elias codes.
    """

    num_levels: int = 16
    bucket_size: int = 512
    unbiased = True

    def __post_init__(self) -> None:
        check_whole("num_levels", self.num_levels, 1, packing.MAX_LEVELS)
        check_whole("bucket_size", self.bucket_size, 1, 2**31)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        count, width = self._buckets(vectors.size(tensors))
        rows = tf.reshape(vectors.flatten(tensors, count * width), [count, width])
        steps = tf.math.reduce_euclidean_norm(rows, 1, keepdims=True) / self.num_levels
        multiples = tf.reshape(rows * tf.math.reciprocal_no_nan(steps), [-1])
        multiples = grid.round_stochastically(multiples, draws.key_of(seed))
        return [steps, *entropy.write_sparse(multiples)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        count, width = self._buckets(vectors.size(shapes))
        steps = reader.take(tf.float32, count)[:, tf.newaxis]
        rows = tf.reshape(entropy.read_sparse(reader, count * width), [count, width])
        return vectors.split(rows * steps, shapes)

    def _buckets(self, size: int) -> tuple[int, int]:
        return math.ceil(size / self.bucket_size), min(size, self.bucket_size)


@dataclasses.dataclass(frozen=True)
class _Share(Codec):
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
class TopK(_Share):
    """Sends the coordinates of largest magnitude, and their entropy-coded positions."""

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        values = vectors.flatten(tensors)
        positions = self._best(tf.abs(values))
        mask = tf.scatter_nd(positions, tf.ones(positions.shape[:1]), values.shape) > 0
        return [*masks.write(mask), tf.gather_nd(values, positions)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        size = vectors.size(shapes)
        positions = tf.where(masks.read(reader, size))
        values = reader.take(tf.float32, tf.shape(positions)[0])
        return vectors.split(tf.scatter_nd(positions, values, [size]), shapes)


@dataclasses.dataclass(frozen=True)
class RandK(_Share):
    """Sends k of d coordinates at random, which the decoder scales by d/k. A key gives which."""

    unbiased = True

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, values = draws.key_of(seed), vectors.flatten(tensors)
        return [key, tf.gather_nd(values, self._positions(key, values.shape[0]))]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, size = reader.take(tf.int32), vectors.size(shapes)
        values = reader.take(tf.float32, self._count(size)) * (size / self._count(size))
        return vectors.split(tf.scatter_nd(self._positions(key, size), values, [size]), shapes)

    def _positions(self, key: tf.Tensor, size: int) -> tf.Tensor:
        return self._best(draws.uniform(key, draws.Stream.SELECTION, [size]))


@dataclasses.dataclass(frozen=True)
class ScaledSign(Codec):
    """Sends each tensor's signs and its mean magnitude. Zero counts as positive."""

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        scales = tf.stack([tf.reduce_mean(tf.abs(t)) for t in tensors])
        return [scales, packing.pack(vectors.flatten(tensors) >= 0, 2)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        scales = tf.unstack(reader.take(tf.float32, len(shapes)))
        signs = 2 * packing.unpack(reader, vectors.size(shapes), 2) - 1
        return [scale * part for scale, part in zip(scales, vectors.split(signs, shapes))]
