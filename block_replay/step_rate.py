"""Measures how far any optimizer moves the weights for each unit of update that it is given."""

from typing import Any, NamedTuple

from block_replay import wrapper
from fed_core import weights as arithmetic
from fed_core.imports import tf

_DECAY = 0.9


class RateState(NamedTuple):
    """Decaying sums of the squared lengths of the steps, and of the updates that caused them."""

    steps: tf.Tensor
    updates: tf.Tensor
    inner: Any

    def rate(self) -> tf.Tensor:
        """Returns SGD's learning rate, or what momentum or Adam has lately amounted to."""
        return tf.cast(tf.sqrt(tf.math.divide_no_nan(self.steps, self.updates)), tf.float32)


class RateMeter(wrapper.Wrapper):
    """Steps as `inner` does."""

    def initialize(self, specs: Any) -> RateState:
        zero = tf.zeros([], tf.float64)
        return RateState(zero, zero, self._inner.initialize(specs))

    def next(self, state: RateState, weights: Any, gradients: Any) -> tuple[RateState, Any]:
        inner, moved = self._inner.next(state.inner, weights, gradients)
        steps = _DECAY * state.steps + arithmetic.norm(arithmetic.subtract(moved, weights)) ** 2
        updates = _DECAY * state.updates + arithmetic.norm(gradients) ** 2
        return RateState(steps, updates, inner), moved
