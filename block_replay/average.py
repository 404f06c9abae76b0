"""The cheap baseline: train as usual, and evaluate the weights averaged over the last cycle."""

from typing import Any, NamedTuple

import numpy as np

from block_replay import wrapper
from block_replay.recent_average import RecentState
from fed_core import averages
from fed_core.checks import check_whole
from fed_core.imports import tf, tff

_SEGMENTS = 10


class AverageState(NamedTuple):
    """A cycle is cut into segments, and the latest pass through each is kept as a sum."""

    rounds: tf.Tensor
    lengths: tf.Tensor  # The rounds in each of `sums`.
    sums: Any
    open_length: tf.Tensor
    open_sum: Any
    inner: Any

    def average(self) -> list[np.ndarray] | None:
        """Returns the mean over the last cycle, as `fed_core.averages` asks."""
        rounds = np.sum(self.lengths)
        if not rounds:
            return None
        return [np.sum(sums, 0) / rounds.astype(np.asarray(sums).dtype) for sums in self.sums]


class CycleAverage(wrapper.Wrapper):
    """Steps as `inner` does, and keeps the mean of the weights for `averaged_weights`.

    The mean covers exactly `cycle_rounds` rounds, so that every block has its due share. It moves
    on ten times a cycle, or every round if the cycle is shorter, and takes 11 copies of the model.

    Args:
        cycle_rounds: The rounds after which the blocks repeat.
        inner: The optimizer that takes the step, which may be a replay; SGD at 1.0 by default.
    """

    def __init__(
        self, cycle_rounds: int, inner: tff.learning.optimizers.Optimizer | None = None
    ) -> None:
        super().__init__(inner)
        self._cycle = check_whole("cycle_rounds", cycle_rounds, 1, 10**9)
        self._segments = min(self._cycle, _SEGMENTS)

    def initialize(self, specs: Any) -> AverageState:
        zeros = lambda *rows: [tf.zeros([*rows, *s.shape], s.dtype) for s in tf.nest.flatten(specs)]
        return AverageState(
            rounds=tf.constant(0, tf.int64),
            lengths=tf.zeros([self._segments], tf.int32),
            sums=zeros(self._segments),
            open_length=tf.constant(0),
            open_sum=zeros(),
            inner=self._inner.initialize(specs),
        )

    def next(self, state: AverageState, weights: Any, gradients: Any) -> tuple[AverageState, Any]:
        inner, weights = self._inner.next(state.inner, weights, gradients)
        segment, following = ((state.rounds + i) * self._segments // self._cycle for i in (0, 1))
        closed = (state.lengths, state.sums)
        opened = (
            state.open_length + 1,
            list(map(tf.add, state.open_sum, tf.nest.flatten(weights))),
        )

        def close() -> tuple:
            zeros = tf.nest.map_structure(tf.zeros_like, opened)
            return wrapper.put_row(closed, segment % self._segments, opened), zeros

        closed, opened = tf.cond(following > segment, close, lambda: (closed, opened))
        return AverageState._make([state.rounds + 1, *closed, *opened, inner]), weights


def averaged_weights(
    process: tff.learning.templates.LearningProcess, state: Any
) -> tff.learning.models.ModelWeights:
    """Returns the model's weights, with the trainable ones as its optimizer has averaged them.

    That is a `CycleAverage`, whose mean covers the rounds so far in the first cycle, or a
    `RecentAverage`. Weights that no optimizer sees, such as BatchNorm's statistics, are the current
    ones.
    """
    kinds: Any = AverageState, RecentState
    wrapper.find(state, kinds, "CycleAverage or RecentAverage")
    return averages.final_weights(state, process)
