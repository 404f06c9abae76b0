"""QSGD: Alistarh et al. 2017."""

import dataclasses
import math

from compression import vectors
from compression.codec import Codec
from compression.transforms import draws, grid
from compression.vectors import Shapes, Tensors
from compression.wire import entropy, packing
from compression.wire.payload import Reader
from fed_core.checks import check_whole
from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class Qsgd(Codec):
    """Rounds stochastically to multiples of a bucket's norm/`num_levels`.

    The multiples are entropy-coded, where the paper has Elias codes.
    """

    num_levels: int = 16
    bucket_size: int = 512
    unbiased = True
    payload_name = "Qsgd"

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
