"""Replay of each block's mean update, corrected for how far the weights have moved since."""

from typing import NamedTuple

from block_replay.replay import Replay
from fed_core.imports import tf, tff


class Visit(NamedTuple):
    """One tensor's statistics over a block's last visit."""

    count: tf.Tensor
    update: tf.Tensor
    weight: tf.Tensor
    sketch: tf.Tensor


def _matrix(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1] if tensor.shape.rank else 1])


class CovarianceReplay(Replay):
    """Steps by a_b·g + Σ_{j≠b} a_j·(m_j + λ·S_j·S_jᵀ·(w − W_j)/σ_max(S_j)²)."""

    def __init__(
        self, num_blocks: int, inner: tff.learning.optimizers.Optimizer | None = None
    ) -> None:
        super().__init__(num_blocks, inner)

    def _blank(self, spec: tf.TensorSpec) -> Visit:
        zeros = _matrix(tf.zeros(spec.shape, spec.dtype))
        sketch = tf.zeros([zeros.shape[0], 16], spec.dtype)
        return Visit(tf.constant(0, tf.int64), zeros, zeros, sketch)

    def _resume(self, memory: Visit) -> Visit:
        return memory._replace(count=tf.zeros_like(memory.count))

    def _observe(self, memory: Visit, weight: tf.Tensor, update: tf.Tensor) -> Visit:
        count = memory.count + 1
        step = tf.cast(1 / count, update.dtype)
        error = _matrix(update) - memory.update
        both = tf.sqrt(1 - step) * tf.concat([memory.sketch, tf.sqrt(step) * error], 1)
        sketch = both @ tf.linalg.eigh(tf.matmul(both, both, transpose_a=True))[1][:, -16:]
        mean_weight = memory.weight + step * (_matrix(weight) - memory.weight)
        return Visit(count, memory.update + step * error, mean_weight, sketch)

    def _combine(self, stored: Visit, shares: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        shares = tf.cast(shares, stored.update.dtype)
        top = tf.reduce_sum(tf.square(stored.sketch[:, :, -1]), 1)
        roots = stored.sketch * tf.sqrt(tf.math.divide_no_nan(1.8 * shares, top))[:, None, None]
        pulls = roots @ tf.matmul(roots, stored.weight, transpose_a=True)
        offset = tf.tensordot(shares, stored.update, 1) - tf.reduce_sum(pulls, 0)
        return offset, tf.concat(tf.unstack(roots), 1)

    def _recall(
        self, others: tuple[tf.Tensor, tf.Tensor], weight: tf.Tensor, key: tuple[tf.Tensor, int]
    ) -> tf.Tensor:
        offset, root = others
        pull = root @ tf.matmul(root, _matrix(weight), transpose_a=True)
        return tf.reshape(offset + pull, weight.shape)
