"""Differentiates Keras's recurrent cells without asking, in each step, what was broadcast.

The batch size is not known while tracing, so TensorFlow's gradient of a + b or a · b keeps both
shapes of every step and sums over the axes that they differ in. That is half of the ops in an
LSTM's loops. A stock cell that makes its own first state never broadcasts along the batch.
"""

import functools
from typing import Any

from fed_core.imports import keras, tf

layers = keras.layers
_ACTIVATIONS = [*map(keras.activations.get, ["relu", "sigmoid", "tanh"])]
_GRADIENTS = {
    "AddV2": lambda op, slope: (slope, slope),
    "Mul": lambda op, slope: (slope * op.inputs[1], slope * op.inputs[0]),
    "Sub": lambda op, slope: (slope, -slope),
}


def _gradient(op: tf.Operation, slope: tf.Tensor) -> list[tf.Tensor]:
    pairs = zip(op.inputs, _GRADIENTS[op.type](op, slope))
    return [_summed_to_rank(part, x.shape.rank) for x, part in pairs]


def _summed_to_rank(slope: tf.Tensor, rank: int) -> tf.Tensor:
    extra = list(range(slope.shape.rank - rank))
    return tf.reduce_sum(slope, extra) if extra else slope


_NAME = "FedleanOfRowsOrScalars"
tf.RegisterGradient(_NAME)(_gradient)


def short_gradients(layer: keras.Layer) -> dict[str, Any]:
    """Returns another `call` for a stock LSTM or GRU, and no attribute for any other layer."""
    if type(layer) not in (layers.LSTM, layers.GRU) or layer.stateful:
        return {}
    is_plain = layer.activation in _ACTIVATIONS and layer.recurrent_activation in _ACTIVATIONS
    return {"call": functools.partial(_call, layer)} if is_plain else {}


def _call(layer: keras.Layer, sequences: Any, initial_state: Any = None, **options: Any) -> Any:
    call = functools.partial(type(layer).call, layer, sequences, initial_state, **options)
    if initial_state is not None:
        return call()
    vars(layer.cell)["call"] = functools.partial(_step, layer.cell)
    try:
        return call()
    finally:
        del vars(layer.cell)["call"]


def _step(cell: keras.layers.Layer, *args: Any, **options: Any) -> Any:
    with tf.compat.v1.get_default_graph().gradient_override_map(dict.fromkeys(_GRADIENTS, _NAME)):
        return type(cell).call(cell, *args, **options)
