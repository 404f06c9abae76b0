"""The server's step from the mean update."""

from collections.abc import Callable, Mapping
from typing import Any

from fed_core import weights
from fed_core.imports import tf
from simple_fedavg.keras_model.pure_model import ModelWeights


def server_update(
    step: Callable[[Any, Any, Any], tuple[Any, Any]],
    state: Any,
    old: ModelWeights,
    update: Any,
    statistics: Mapping[int, tf.Tensor],
    any_valid: tf.Tensor,
) -> tuple[ModelWeights, Any, tf.Tensor]:
    """Applies the server optimizer. Returns the weights, its state and whether they changed.

    Both stay as they were if no client was valid, or if the new weights are not finite. A zero
    update is an ordinary step.

    Args:
        step: (state, trainable weights, update) -> (state, weights), like an optimizer's `next`.
        state: The optimizer's state.
        old: The shared weights before the step.
        update: The aggregate of the clients' updates.
        statistics: New values of non-trainable weights, by index.
        any_valid: Whether any client was valid.
    """
    new_state, trainable = step(state, old.trainable, update)
    others = list(old.non_trainable)
    for index, mean in statistics.items():
        dtype = others[index].dtype
        others[index] = tf.cast(mean if dtype.is_floating else tf.round(mean), dtype)
    accept = any_valid & tf.math.is_finite(weights.norm(trainable))
    before, after = (old, state), (ModelWeights(trainable, tuple(others)), new_state)
    flat = tf.nest.flatten
    chosen = tf.cond(accept, lambda: flat(after), lambda: flat(before))
    return *tf.nest.pack_sequence_as(before, chosen), accept
