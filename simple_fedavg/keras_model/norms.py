"""Keras's GroupNormalization and LayerNormalization, in fewer passes over their input.

Keras's own forms sum and broadcast along short axes, which TensorFlow's CPU kernels do slowly, and
leave the gradient to be derived op by op.

With x̂ = (x - mean) · s, where s = 1/√(variance + ε), the output is gamma · x̂ + beta. For
w = gamma · dy, the input's gradient is s · (w - x̂ · mean(w · x̂) - mean(w)).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from fed_core.imports import keras, tf

GroupNorm: TypeAlias = keras.layers.GroupNormalization
LayerNorm: TypeAlias = keras.layers.LayerNormalization


def short_form(layer: keras.Layer) -> dict[str, Any]:
    """Returns another `call` for either stock layer, and no attribute for any other layer."""
    calls: dict[type, Callable] = {GroupNorm: _group_norm, LayerNorm: _layer_norm}
    return {"call": functools.partial(calls[type(layer)], layer)} if type(layer) in calls else {}


def _layer_norm(layer: LayerNorm, inputs: tf.Tensor) -> tf.Tensor:
    if layer.rms_scaling or list(layer.axis) not in ([-1], [inputs.shape.rank - 1]):
        return LayerNorm.call(layer, inputs)
    width = inputs.shape[-1]
    mean = lambda rows: tf.reduce_sum(rows, 1, keepdims=True) / width

    @tf.custom_gradient
    def normalize(rows: tf.Tensor, gamma: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        centered = rows - mean(rows)
        scale = tf.math.rsqrt(mean(tf.square(centered)) + layer.epsilon)
        standard = centered * scale

        def gradients(slopes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            weighted = slopes * gamma
            of_rows = weighted - standard * mean(weighted * standard) - mean(weighted)
            return of_rows * scale, tf.reduce_sum(slopes * standard, 0)

        return standard * gamma, gradients

    return _apply(layer, normalize, inputs, [-1, width])


def _group_norm(layer: GroupNorm, inputs: tf.Tensor) -> tf.Tensor:
    """Works on [example, row, column · channel], so that every pass runs along a long axis."""
    is_known = inputs.shape.rank > 2 and inputs.shape[2:].is_fully_defined()
    if layer.axis != -1 or not is_known:
        return GroupNorm.call(layer, inputs)
    *middle, channels = inputs.shape[2:]
    height, columns = inputs.shape[1] or tf.shape(inputs)[1], math.prod(middle)
    grouped = [layer.groups, channels // layer.groups]
    count = tf.cast(height * columns * grouped[1], layer.dtype)

    def by_channel(rows: tf.Tensor) -> tf.Tensor:
        """Returns sums as [example, group, channel of the group]."""
        return tf.reduce_sum(tf.reshape(tf.reduce_sum(rows, 1), [-1, columns, *grouped]), 1)

    def group_mean(sums: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(sums, 2, keepdims=True) / count

    def along_row(values: tf.Tensor) -> tf.Tensor:
        """Repeats each group's or channel's value for its places in a row."""
        times = [1, columns, 1, grouped[1] // values.shape[2]]
        return tf.reshape(tf.tile(values[:, tf.newaxis], times), [-1, 1, columns * channels])

    @tf.custom_gradient
    def normalize(rows: tf.Tensor, gamma: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        gamma = tf.reshape(gamma, grouped)
        centered = rows - along_row(group_mean(by_channel(rows)))
        scale = tf.math.rsqrt(group_mean(by_channel(tf.square(centered))) + layer.epsilon)
        factors = along_row(scale * gamma)

        def gradients(slopes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            of_gamma = by_channel(slopes * centered) * scale
            by_variance = along_row(group_mean(of_gamma * gamma) * scale * scale)
            by_mean = along_row(group_mean(by_channel(slopes) * gamma) * scale)
            of_rows = slopes * factors - centered * by_variance - by_mean
            return of_rows, tf.reshape(tf.reduce_sum(of_gamma, 0), [channels])

        return centered * factors, gradients

    return _apply(layer, normalize, inputs, [-1, height, columns * channels])


def _apply(layer: Any, normalize: Callable, inputs: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    """Runs `normalize(inputs in that shape, gamma)` in the weights' precision, and adds beta."""
    channels = inputs.shape[-1]
    gamma = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels)
    rows = tf.reshape(tf.cast(inputs, layer.dtype), shape)
    rows = normalize(rows, tf.cast(gamma, layer.dtype))
    if layer.center:
        beta = tf.tile(tf.cast(layer.beta, layer.dtype), [shape[-1] // channels])
        rows = tf.nn.bias_add(rows, beta)
    return tf.reshape(tf.cast(rows, layer.compute_dtype), tf.shape(inputs))
