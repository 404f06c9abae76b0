"""KerasHub's approximate GELU, x·σ(a·x + b·x³), in fewer passes over its input.

Keras's own form has a slow `Pow`, and keeps five tensors for its gradient.
"""

import math
from collections.abc import Callable

from fed_core.imports import keras, tf

_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def short_form(layer: keras.Layer) -> dict[str, Callable]:
    """Returns another `activation` for a layer that has that one, and nothing for any other."""
    own = getattr(layer, "activation", None)
    name = f"{getattr(own, '__module__', '')}.{getattr(own, '__name__', '')}"
    is_gelu = name.startswith("keras_hub.") and name.endswith(".gelu_approximate")
    return {"activation": _gelu} if is_gelu else {}


@tf.custom_gradient
def _gelu(x: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    squares = tf.square(x)
    gate = tf.sigmoid((squares * _CUBIC + _LINEAR) * x)
    slope = gate + tf.raw_ops.SigmoidGrad(y=gate, dy=(squares * (3 * _CUBIC) + _LINEAR) * x)
    return x * gate, lambda slopes: slopes * slope
