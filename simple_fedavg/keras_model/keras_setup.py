"""Builds a user's Keras model: from a seed, with all its weights, on kernels that run anywhere."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fed_core import seeds
from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf


def build(model_fn: Callable[[], tf.keras.Model], features: Any, seed: int | None) -> Any:
    """Returns the model, built for batches of the specs `features`."""
    if isinstance(model_fn, tf.keras.Model) or not callable(model_fn):
        raise UserError("model_fn must be a function that returns a Keras model.")
    with _seeded(seed):
        model = model_fn()
        if not isinstance(model, tf.keras.Model):
            raise UserError(f"model_fn must return a tf.keras.Model, not a {type(model).__name__}.")
        if not model.built:
            model(one_batch(features), training=False)
    for layer in private.layers_of(model):
        _use_portable_kernels(layer)
    return model


def one_batch(specs: Any) -> Any:
    """Returns zeros that fit the specs."""
    zeros = lambda spec: tf.zeros([size or 1 for size in spec.shape], spec.dtype)
    return tf.nest.map_structure(zeros, specs)


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Seeds every generator that an initializer may use, and then puts them back as they were."""
    if seeds.check(seed) is None:
        yield
        return
    eager, keras = private.eager_context.context(), private.KERAS_SEED_GENERATOR
    saved = random.getstate(), np.random.get_state(), getattr(keras, "generator", None)
    eager_saved = eager._seed, getattr(eager, "_rng", None)
    tf.keras.utils.set_random_seed(int(seed or 0) % 2**32)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        keras.generator = saved[2]
        eager._seed, eager._rng = eager_saved


def _use_portable_kernels(layer: tf.Module) -> None:
    """Keeps a layer off cuDNN's RNNs, which need variables, and off XLA, which native TFF lacks."""
    if hasattr(layer, "_could_use_gpu_kernel"):
        layer._could_use_gpu_kernel = False
    if hasattr(layer, "_jit_compiled_convolution_op") and layer.groups > 1:
        axis = -1 if layer.data_format == "channels_last" else -1 - layer.rank

        def by_groups(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
            parts = tf.split(inputs, layer.groups, axis), tf.split(kernel, layer.groups, -1)
            return tf.concat(list(map(layer.convolution_op, *parts)), axis)

        layer._jit_compiled_convolution_op = by_groups
