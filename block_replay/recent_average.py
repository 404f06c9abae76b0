"""An average of the recent weights, which takes the rounds' noise out of the model that is kept.

It is the polynomial-decay average of Shamir and Zhang, 2013, with their η at 7.
"""

from typing import Any, NamedTuple

from block_replay import wrapper
from fed_core.imports import tf

_ETA = 7


class RecentState(NamedTuple):
    """The average, as a flat list, after so many rounds."""

    rounds: tf.Tensor
    means: Any
    inner: Any

    def average(self) -> list[Any] | None:
        """Returns the average, as `fed_core.averages` asks."""
        return list(self.means) if self.rounds else None


class RecentAverage(wrapper.Wrapper):
    """Steps as `inner` does, and keeps an average of the weights for `averaged_weights`.

    Round t moves it 8/(t + 7) of the way to the new weights, so it trails them by about a ninth of
    the rounds so far. Clients never see it, and it costs no bytes.

    Args:
        inner: The optimizer that takes the step, which may be a replay; SGD at 1.0 by default.
    """

    def __init__(self, inner: Any = None) -> None:
        super().__init__(inner)

    def initialize(self, specs: Any) -> RecentState:
        means = [tf.zeros(spec.shape, spec.dtype) for spec in tf.nest.flatten(specs)]
        return RecentState(tf.constant(0, tf.int64), means, self._inner.initialize(specs))

    def next(self, state: RecentState, weights: Any, gradients: Any) -> tuple[RecentState, Any]:
        inner, weights = self._inner.next(state.inner, weights, gradients)
        rounds = state.rounds + 1
        share = (_ETA + 1) / (rounds + _ETA)
        pairs = zip(state.means, tf.nest.flatten(weights))
        means = [mean + tf.cast(share, mean.dtype) * (new - mean) for mean, new in pairs]
        return RecentState(rounds, means, inner), weights
