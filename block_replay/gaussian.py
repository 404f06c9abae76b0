"""Replay by draws from a Gaussian for each block, after Cody Lewis's `hypno` project."""

from typing import NamedTuple

from block_replay.replay import Replay, ReplayState, Tensors
from fed_core import seeds
from fed_core.imports import tf, tff


class Moments(NamedTuple):
    """Welford's running moments of the updates, over all of a block's rounds."""

    rounds: tf.Tensor
    mean: Tensors
    variance: Tensors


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

    def _blank(self, shapes: list[tf.TensorShape]) -> Moments:
        zeros = [tf.zeros(shape) for shape in shapes]
        return Moments(tf.constant(0, tf.int64), zeros, zeros)

    def _observe(self, memory: Moments, weights: Tensors, updates: Tensors) -> Moments:
        count = memory.rounds + 1
        step = tf.cast(1 / count, tf.float32)
        errors = [g - m for g, m in zip(updates, memory.mean)]
        mean = [m + step * e for m, e in zip(memory.mean, errors)]
        variance = [(1 - step) * (v + step * e * e) for v, e in zip(memory.variance, errors)]
        return Moments(count, mean, variance)

    def _combine(self, stored: Moments, shares: tf.Tensor) -> list[tuple[tf.Tensor, tf.Tensor]]:
        # A sum of independent Gaussians is one Gaussian, so a round draws once for all blocks.
        return [
            (tf.tensordot(shares, means, 1), tf.sqrt(tf.tensordot(shares**2, variances, 1)))
            for means, variances in zip(stored.mean, stored.variance)
        ]

    def _recall(self, state: ReplayState, weights: Tensors) -> Tensors:
        seed = lambda index: seeds.derive(self._seed, f"gaussian_replay/{index}", state.rounds)
        return [
            tf.random.stateless_normal(mean.shape, seed(i), mean, deviation, alg="philox")
            for i, (mean, deviation) in enumerate(state.others)
        ]
