"""Replay by draws from a Gaussian for each block, after Cody Lewis's `hypno` project."""

from typing import NamedTuple

from block_replay.replay import Replay
from fed_core import seeds
from fed_core.imports import tf, tff


class Moments(NamedTuple):
    """Welford's running moments of one tensor's updates, over all of a block's rounds."""

    count: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor


class GaussianReplay(Replay):
    """Steps by a_b·g + Σ_{j≠b} a_j·z_j, with z_j ~ N(mean_j, variance_j) for each coordinate.

    Unlike the original, it pairs each weight a_j with its own block, does not divide again by the
    number of blocks, and never has a negative variance.

    Args:
        num_blocks: How many blocks there are. `change_block` says which is active.
        inner: The optimizer that takes the step; SGD at 1.0 by default.
        seed: Makes the draws repeatable.
    """

    def __init__(
        self,
        num_blocks: int,
        inner: tff.learning.optimizers.Optimizer | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_blocks, inner)
        self._seed = seeds.check(seed)

    def _blank(self, spec: tf.TensorSpec) -> Moments:
        zeros = tf.zeros(spec.shape, spec.dtype)
        return Moments(tf.constant(0, tf.int64), zeros, zeros)

    def _resume(self, memory: Moments) -> Moments:
        return memory

    def _observe(self, memory: Moments, weight: tf.Tensor, update: tf.Tensor) -> Moments:
        count = memory.count + 1
        step = tf.cast(1 / count, update.dtype)
        error = update - memory.mean
        variance = (1 - step) * (memory.variance + step * tf.square(error))
        return Moments(count, memory.mean + step * error, variance)

    def _combine(self, stored: Moments, shares: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # A sum of independent Gaussians is one Gaussian, so a round draws once for all blocks.
        shares = tf.cast(shares, stored.mean.dtype)
        variance = tf.tensordot(tf.square(shares), stored.variance, 1)
        return tf.tensordot(shares, stored.mean, 1), tf.sqrt(variance)

    def _recall(
        self, others: tuple[tf.Tensor, tf.Tensor], weight: tf.Tensor, key: tuple[tf.Tensor, int]
    ) -> tf.Tensor:
        mean, deviation = others
        seed = seeds.derive(self._seed, "gaussian_replay", key)
        noise = tf.random.stateless_normal(mean.shape, seed, dtype=mean.dtype, alg="philox")
        return mean + deviation * noise
