"""Reads and sets what Keras keeps private in its generators, layers, metrics and tensors."""

import collections
import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fed_core.compat import private
from fed_core.imports import keras, tf

_SEEDING = threading.RLock()  # Python's, NumPy's and TensorFlow's generators serve all threads.


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds every generator that an initializer may use, and then puts them back as they were."""
    eager = private.eager_context.context()
    with _SEEDING, _keras_setting("global_seed_generator"), _keras_setting("global_random_seed"):
        saved = random.getstate(), np.random.get_state(), eager._seed, getattr(eager, "_rng", None)
        keras.utils.set_random_seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(saved[0])
            np.random.set_state(saved[1])
            eager._seed, eager._rng = saved[2:]


def fresh_names() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which unnamed layers are dense, dense_1 and so on, from the start."""
    return _keras_setting("object_name_uids", collections.defaultdict(int))


@contextlib.contextmanager
def _keras_setting(name: str, value: object = None) -> Iterator[None]:
    """Sets one of the values that Keras keeps for each thread, within the block."""
    before = private.keras_state.get_global_attribute(name)
    private.keras_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        private.keras_state.set_global_attribute(name, before)


def without_values(model: keras.Model) -> keras.Model:
    """Frees the memory of a model's weights. It then computes only within a `StatelessScope`."""
    for variable in model.weights:
        variable._value = None
    return model


def is_seed(variable: keras.Variable) -> bool:
    """Tells whether a variable is the state of a `keras.random.SeedGenerator`."""
    return variable.name == "seed_generator_state"


def is_built(metric: keras.metrics.Metric) -> bool:
    """Tells whether a metric has its variables. Some make them when they first see a batch."""
    return getattr(metric, "_built", True)


def mask_of(output: tf.Tensor) -> tf.Tensor | None:
    """Returns the mask that a layer has attached to its output, if any."""
    return getattr(output, "_keras_mask", None)


def compiled_loss(model: keras.Model) -> tuple[Any, Any]:
    """Returns the `loss` and the `loss_weights` that `compile` was given, each or None."""
    given = getattr(model, "_compile_loss", None)
    return (None, None) if given is None else (given._user_loss, given._user_loss_weights)


def with_loss(loss: Callable | None) -> dict[str, Any]:
    """Returns attributes under which a model's `compute_loss` takes `loss` as the compiled one."""
    return {"_compile_loss": loss}


def with_moments(layer: keras.layers.BatchNormalization, moments: Callable) -> dict[str, Any]:
    """Returns attributes that make a BatchNorm layer take its mean and variance from `moments`.

    `moments` is called with the batch's own mean and variance, and with the layer's inputs.
    """
    of_batch = layer._moments
    return {"_moments": lambda inputs, mask: moments(*of_batch(inputs, mask), inputs)}


def loss_of_function(function: Callable) -> keras.losses.Loss:
    """Returns the `Loss` that `compile` makes of a function. Its `fn` is that function."""
    name = getattr(function, "__name__", "").strip("<>_") or "loss"
    return private.LossFunctionWrapper(function, name=name)
