"""Keeps float16 gradients from vanishing, by scaling the loss up and the gradients back down.

Keras starts from the same scale, and skips each step that overflows while it finds a lower one. A
client starts afresh in every round and may have one step only, so here such a step is repeated.
"""

from collections.abc import Callable
from typing import Any

from fed_core.compat import private
from fed_core.imports import keras, tf

_FIRST_SCALE = 2.0**15
_BACKOFF = 4


def first_scale(model: keras.Model) -> Any:
    """Returns the scale of a client's first step, or `()` if no layer computes in float16."""
    layers = private.layers_of(model)
    needed = any(getattr(layer, "compute_dtype", None) == "float16" for layer in layers)
    return tf.constant(_FIRST_SCALE) if needed else ()


def gradients(tape: tf.GradientTape, loss: tf.Tensor, weights: Any, scale: Any) -> tuple:
    """Returns the dense gradients of the loss's sum, computed at `scale` if there is one."""
    scaled = tf.is_tensor(scale)
    start = tf.fill(tf.shape(loss), tf.cast(scale, loss.dtype)) if scaled else None
    found = tape.gradient(loss, weights, start, unconnected_gradients="zero")
    dense = map(tf.convert_to_tensor, found)
    return tuple(g / tf.cast(scale, g.dtype) if scaled else g for g in dense)


def until_finite(attempt: Callable[[Any], Any], scale: Any, specs: Any) -> tuple[Any, Any]:
    """Returns the first `attempt(scale)` with finite `gradients`, at falling scales, and its scale.

    `specs` are those of the attempt's result. If a scale of 1 fails too, that result stands.
    """
    if not tf.is_tensor(scale):
        return attempt(scale), scale

    def again(_: tf.Tensor, __: Any, scale: tf.Tensor) -> tuple:
        scale = tf.maximum(scale / _BACKOFF, 1)
        result = attempt(scale)
        total = tf.add_n([tf.cast(tf.reduce_sum(g), tf.float32) for g in result.gradients])
        return ~tf.math.is_finite(total) & (scale > 1), result, scale

    blank = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)
    start = tf.constant(True), blank, scale * _BACKOFF
    return tuple(tf.while_loop(lambda failed, *_: failed, again, start)[1:])
