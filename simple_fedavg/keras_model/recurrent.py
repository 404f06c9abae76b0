"""Differentiates Keras's recurrent cells without asking, in each step, what was broadcast.

The batch size is not known while tracing, so TensorFlow's gradient of a + b or a · b keeps both
shapes of every step and sums over the axes that they differ in. That is half of the ops in an
LSTM's loops. A stock cell that makes its own first state never broadcasts along the batch.
"""

import functools
from typing import Any

from fed_core.imports import tf

layers = tf.keras.layers
_ACTIVATIONS = [*map(tf.keras.activations.get, ["relu", "sigmoid", "tanh"])]
_GRADIENTS = {
    "AddV2": lambda op, slope: (slope, slope),
    "Mul": lambda op, slope: (slope * op.inputs[1], slope * op.inputs[0]),
    "Sub": lambda op, slope: (slope, -slope),
}


def _gradient(op: tf.Operation, slope: tf.Tensor) -> list[tf.Tensor]:
    pairs = zip(op.inputs, _GRADIENTS[op.type](op, slope))
    return [tf.reduce_sum(part) if x.shape.rank == 0 else part for x, part in pairs]


_NAME = "FedleanOfRowsOrScalars"
tf.RegisterGradient(_NAME)(_gradient)


def use_short_gradients(layer: tf.Module) -> None:
    """Changes a stock LSTM or GRU, and leaves any other layer as it is."""
    if type(layer) not in (layers.LSTM, layers.GRU) or layer.stateful:
        return
    if layer.activation in _ACTIVATIONS and layer.recurrent_activation in _ACTIVATIONS:
        layer.call = functools.partial(_call, layer)


def _call(
    layer: Any, inputs: Any, mask: Any = None, training: Any = None, initial_state: Any = None
) -> Any:
    """Keras's wrappers pass a layer only the arguments that its `call` names."""
    call = functools.partial(type(layer).call, layer, inputs, mask, training, initial_state)
    if tf.nest.is_nested(inputs) or initial_state is not None:
        return call()
    layer.cell.call = functools.partial(_step, layer.cell)
    try:
        return call()
    finally:
        del layer.cell.call


def _step(cell: tf.keras.layers.Layer, *args: Any, **options: Any) -> Any:
    if tf.executing_eagerly():
        return type(cell).call(cell, *args, **options)
    with tf.compat.v1.get_default_graph().gradient_override_map(dict.fromkeys(_GRADIENTS, _NAME)):
        return type(cell).call(cell, *args, **options)
