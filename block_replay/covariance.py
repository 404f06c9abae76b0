"""Replay of each block's mean update, corrected for how far the weights have moved since."""

import math
from typing import NamedTuple

from block_replay import sketch
from block_replay.memories import Memories
from block_replay.replay import Replay, ReplayState
from block_replay.step_rate import RateMeter
from fed_core import packed
from fed_core.checks import check_whole
from fed_core.imports import tf, tff
from fed_core.packed import Matrices

_STABLE = 1.8  # A curvature times the optimizer's rate must stay below 2.
_CARRIED = 0.5  # The share of a block's covariance that its next visit starts with.


class Visit(NamedTuple):
    """A block's memory. Each vector holds a matrix for each of the model's tensors."""

    rounds: tf.Tensor  # Those of a visit under way.
    is_return: tf.Tensor
    update: tf.Tensor  # m, [fan_in, out]: the visit's mean update.
    weight: tf.Tensor  # W, [fan_in, out]: the visit's mean weights.
    sketch: tf.Tensor  # S, [fan_in, rank]: S·Sᵀ is the top of the updates' covariance.
    directions: tf.Tensor  # U, [fan_in, rank]: S's singular vectors when the visit ended.
    curvatures: tf.Tensor  # h, [rank, 1]: the change in update for a unit move along each.


class Pull(NamedTuple):
    """The inactive blocks' memories. All but the first have a vector for each block j."""

    update: tf.Tensor  # Σ a_j·m_j
    directions: tf.Tensor  # √a_j·U_jᵀ
    anchors: tf.Tensor  # √a_j·U_jᵀ·W_j
    curvatures: tf.Tensor


class _Layouts(NamedTuple):
    """Those of the thin matrices."""

    directions: Matrices  # [fan_in, rank]
    transposed: Matrices  # [rank, fan_in]
    anchors: Matrices  # [rank, out]
    curvatures: Matrices  # [rank, 1]


class CovarianceReplay(Replay):
    """Steps by a_b·g + Σ_{j≠b} a_j·(m_j + U_j·diag(h_j)·U_jᵀ·(w − W_j)).

    That is a linear model of each inactive block's update, around its last visit. The covariance
    of the block's updates gives the directions U in which it is most sensitive. After a first
    visit, the curvatures h are that covariance's eigenvalues, scaled so that the largest is
    λ = 1.8/(the inner optimizer's rate). After a later one they are measured, as
    ‖uᵀΔm‖/‖uᵀΔW‖ between the last two visits, and capped at λ. docs/algorithms.md has the details.

    Args:
        num_blocks: How many blocks there are. `change_block` says which is active.
        inner: The optimizer that takes the step; SGD at 1.0 by default.
        rank: The directions kept for each tensor and block.
        adaptive: If False, every visit is treated as a first one. That damps too much at small
            learning rates, and is there for comparison.
    """

    def __init__(
        self,
        num_blocks: int,
        inner: tff.learning.optimizers.Optimizer | None = None,
        *,
        rank: int = 16,
        adaptive: bool = True,
    ) -> None:
        super().__init__(num_blocks, RateMeter(inner))
        self._rank = check_whole("rank", rank, 1, 1024)
        self._adaptive = bool(adaptive)

    @property
    def needs_matrices(self) -> bool:
        return True

    def _layouts(self, model: Matrices) -> _Layouts:
        sizes = [(min(self._rank, fan_in), fan_in, out) for fan_in, out in model.shapes]
        return _Layouts(
            Matrices([(fan_in, rank) for rank, fan_in, _ in sizes]),
            Matrices([(rank, fan_in) for rank, fan_in, _ in sizes]),
            Matrices([(rank, out) for rank, _, out in sizes]),
            Matrices([(rank, 1) for rank, _, _ in sizes]),
        )

    def _blank(self, model: Matrices) -> Visit:
        thin = self._layouts(model)
        layouts = model, model, thin.directions, thin.directions, thin.curvatures
        zeros = (tf.zeros([layout.size]) for layout in layouts)
        return Visit(tf.constant(0, tf.int64), tf.constant(False), *zeros)

    def _observe(
        self, model: Matrices, memory: Visit, weights: tf.Tensor, update: tf.Tensor
    ) -> Visit:
        step = tf.cast(1 / (memory.rounds + 1), tf.float32)
        # Welford's factor is 0 in a visit's first round. On a return, that round's error is the
        # change since the last visit, and all that a visit of one round can learn from.
        factor = tf.where(memory.is_return & tf.equal(step, 1), 1.0, tf.sqrt(1 - step))
        error, thin = update - memory.update, self._layouts(model).directions

        def widen(i: tf.Tensor) -> list[tf.Tensor]:
            return [sketch.add(thin.take(memory.sketch, i), model.take(error, i), factor)]

        return memory._replace(
            rounds=memory.rounds + 1,
            update=memory.update + step * error,
            weight=memory.weight + step * (weights - memory.weight),
            sketch=packed.for_each(len(model), widen, [thin.size])[0],
        )

    def _close(self, model: Matrices, state: ReplayState, before: Visit) -> Visit:
        visit, limit, thin = state.active, _limit(state), self._layouts(model)
        changes = visit.update - before.update, visit.weight - before.weight

        def measure(i: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            values, directions, _ = tf.linalg.svd(thin.directions.take(visit.sketch, i))
            assumed = limit * tf.math.divide_no_nan(values, values[0]) ** 2
            along = (sketch.project(model.take(change, i), onto=directions) for change in changes)
            secant = tf.math.divide_no_nan(*map(_row_lengths, along))
            return directions, tf.where(visit.is_return, tf.cast(secant, tf.float32), assumed)

        sizes = thin.directions.size, thin.curvatures.size
        directions, curvatures = packed.for_each(len(model), measure, sizes)
        return visit._replace(
            rounds=tf.zeros_like(visit.rounds),
            is_return=(visit.rounds > 0) & self._adaptive,
            sketch=visit.sketch * math.sqrt(_CARRIED * self._adaptive),
            directions=directions,
            curvatures=curvatures,
        )

    def _combine(self, model: Matrices, stored: Memories, shares: tf.Tensor) -> Pull:
        thin = self._layouts(model)
        sizes = thin.transposed.size, thin.anchors.size, thin.curvatures.size

        def of_block(block: tf.Tensor) -> list[tf.Tensor]:
            visit = stored[block]
            scaled = visit.directions * tf.sqrt(shares[block])

            def of_tensor(i: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                directions = tf.transpose(thin.directions.take(scaled, i))
                return directions, directions @ model.take(visit.weight, i)

            return [*packed.for_each(len(model), of_tensor, sizes[:2]), visit.curvatures]

        (update,) = stored.sum(lambda block: [shares[block] * stored[block].update])
        vectors = packed.for_each(len(stored), of_block, [len(stored) * size for size in sizes])
        return Pull(update, *(tf.reshape(vector, [len(stored), -1]) for vector in vectors))

    def _recall(self, model: Matrices, state: ReplayState, weights: tf.Tensor) -> tf.Tensor:
        pull, thin = state.others, self._layouts(model)
        capped = tf.minimum(pull.curvatures, _limit(state))

        def correction(i: tf.Tensor) -> list[tf.Tensor]:
            directions = _all_rows(thin.transposed.take(pull.directions, i))
            anchors = _all_rows(thin.anchors.take(pull.anchors, i))
            curvatures = _all_rows(thin.curvatures.take(capped, i))
            moved = directions @ model.take(weights, i) - anchors
            return [sketch.project(curvatures * moved, onto=directions)]

        return pull.update + packed.for_each(len(model), correction, [model.size])[0]


def _limit(state: ReplayState) -> tf.Tensor:
    """Returns λ, the largest curvature that the inner optimizer can follow."""
    return tf.math.divide_no_nan(_STABLE, state.inner.rate())


def _all_rows(matrices: tf.Tensor) -> tf.Tensor:
    """Returns the blocks' matrices as one, each below the one before."""
    return tf.reshape(matrices, [-1, tf.shape(matrices)[2]])


def _row_lengths(matrix: tf.Tensor) -> tf.Tensor:
    return tf.norm(tf.cast(matrix, tf.float64), axis=1)
