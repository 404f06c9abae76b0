"""Replay by draws from a Gaussian for each block, after Cody Lewis's `hypno` project."""

from typing import NamedTuple

from block_replay.memories import Memories
from block_replay.replay import Replay, ReplayState
from fed_core import seeds
from fed_core.imports import tf, tff
from fed_core.packed import Matrices


class Moments(NamedTuple):
    """Welford's running moments of the updates, over all of a block's rounds."""

    rounds: tf.Tensor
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

    def _blank(self, model: Matrices) -> Moments:
        zeros = tf.zeros([model.size])
        return Moments(tf.constant(0, tf.int64), zeros, zeros)

    def _observe(
        self, model: Matrices, memory: Moments, weights: tf.Tensor, update: tf.Tensor
    ) -> Moments:
        count = memory.rounds + 1
        step, error = tf.cast(1 / count, tf.float32), update - memory.mean
        variance = (1 - step) * (memory.variance + step * error * error)
        return Moments(count, memory.mean + step * error, variance)

    def _combine(
        self, model: Matrices, stored: Memories, shares: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        # A sum of independent Gaussians is one Gaussian, so a round draws once for all blocks.
        def weighted(block: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            memory, share = stored[block], shares[block]
            return share * memory.mean, share**2 * memory.variance

        mean, variance = stored.sum(weighted)
        return mean, tf.sqrt(variance)

    def _recall(self, model: Matrices, state: ReplayState, weights: tf.Tensor) -> tf.Tensor:
        seed = seeds.derive(self._seed, "gaussian_replay", state.rounds)
        return tf.random.stateless_normal([model.size], seed, *state.others, alg="philox")
