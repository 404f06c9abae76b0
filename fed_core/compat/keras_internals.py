"""Reads and sets what Keras keeps private in its generators, layers, metrics and tensors."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fed_core.compat import private
from fed_core.imports import tf


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds every generator that an initializer may use, and then puts them back as they were."""
    eager, keras = private.eager_context.context(), private.KERAS_SEED_GENERATOR
    saved = random.getstate(), np.random.get_state(), getattr(keras, "generator", None)
    eager_saved = eager._seed, getattr(eager, "_rng", None)
    tf.keras.utils.set_random_seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        keras.generator = saved[2]
        eager._seed, eager._rng = eager_saved


def use_portable_kernels(layer: tf.Module) -> None:
    """Keeps a layer from using cuDNN's RNN kernels or XLA, which not every runtime has."""
    if hasattr(layer, "_could_use_gpu_kernel"):
        layer._could_use_gpu_kernel = False
    if hasattr(layer, "_jit_compiled_convolution_op") and layer.groups > 1:
        axis = -1 if layer.data_format == "channels_last" else -1 - layer.rank

        def by_groups(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
            parts = tf.split(inputs, layer.groups, axis), tf.split(kernel, layer.groups, -1)
            return tf.concat(list(map(layer.convolution_op, *parts)), axis)

        layer._jit_compiled_convolution_op = by_groups


def is_built(metric: tf.keras.metrics.Metric) -> bool:
    """Tells whether a metric has its variables. Some make them when they first see a batch."""
    return metric.built and getattr(metric, "_built", True)


def mask_of(output: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that a layer has attached to its output, if any."""
    return getattr(output, "_keras_mask", None)


def with_moments(layer: tf.keras.layers.BatchNormalization, moments: Callable) -> dict[str, Any]:
    """Returns attributes that make a BatchNorm layer take its mean and variance from `moments`.

    `moments` is called with the layer's original method and that method's arguments. The layer then
    no longer updates its moving statistics.
    """
    # The fused kernel takes no moments, and a momentum of 1 stops Keras's own update.
    return {"_moments": functools.partial(moments, layer._moments), "fused": False, "momentum": 1.0}
