"""Other `call`s for Keras's layers that apply one set of weights at each position of a sequence."""

import functools
from collections.abc import Callable
from typing import Any

from fed_core.imports import keras, tf

layers = keras.layers


def other_call(layer: keras.Layer) -> dict[str, Any]:
    """Returns another `call` for a stock EinsumDense or TimeDistributed, and none for others."""
    calls: dict[type, Callable] = {layers.EinsumDense: _einsum, layers.TimeDistributed: _each_step}
    return {"call": functools.partial(calls[type(layer)], layer)} if type(layer) in calls else {}


def _einsum(layer: keras.Layer, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
    """Keras's own form computes the kernel's gradient for each example, and then sums those."""
    kernel = keras.ops.convert_to_tensor(layer.kernel)
    outputs = tf.einsum(layer.equation, tf.cast(inputs, kernel.dtype), kernel)
    return layer.activation(outputs if layer.bias is None else keras.ops.add(outputs, layer.bias))


def _each_step(
    layer: keras.Layer,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """Where the length is not fixed, Keras 3.15 takes as many steps as the batch has examples."""
    call = functools.partial(type(layer).call, layer, training=training)
    if inputs.shape[1] is not None:
        return call(inputs, mask=mask)

    def step(given: dict[str, tf.Tensor]) -> tf.Tensor:
        return call(**{name: tensor[:, tf.newaxis] for name, tensor in given.items()})[:, 0]

    given = {"inputs": inputs} if mask is None else {"inputs": inputs, "mask": mask}
    by_step = {name: keras.ops.swapaxes(tensor, 0, 1) for name, tensor in given.items()}
    outputs = tf.map_fn(step, by_step, fn_output_signature=layer.layer.compute_dtype)
    return keras.ops.swapaxes(outputs, 0, 1)
