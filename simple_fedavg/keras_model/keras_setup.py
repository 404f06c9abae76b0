"""Builds a user's Keras model: from a seed, with all its weights, on kernels that run anywhere."""

import contextlib
from collections.abc import Callable
from typing import Any

from fed_core import seeds
from fed_core.compat import autograph, keras_internals, private
from fed_core.errors import UserError
from fed_core.imports import tf
from simple_fedavg.keras_model import norms, recurrent


def build(model_fn: Callable[[], tf.keras.Model], features: Any, seed: int | None) -> Any:
    """Returns the model, built for batches of the specs `features`."""
    if isinstance(model_fn, tf.keras.Model) or not callable(model_fn):
        raise UserError("model_fn must be a function that returns a Keras model.")
    unseeded = seeds.check(seed) is None
    with contextlib.nullcontext() if unseeded else keras_internals.seeded(int(seed or 0)):
        model = model_fn()
        if not isinstance(model, tf.keras.Model):
            raise UserError(f"model_fn must return a tf.keras.Model, not a {type(model).__name__}.")
        if not model.built:
            call_to_build(lambda batch: model(batch, training=False), features)
    for layer in private.layers_of(model):
        keras_internals.use_portable_kernels(layer)
        norms.use_short_form(layer)
        recurrent.use_short_gradients(layer)
    return model


def call_to_build(function: Callable[..., Any], *specs: Any) -> None:
    """Calls `function` on one batch of these specs, so that Keras creates the variables it uses.

    Where an example's shape is not fixed, as a sequence's length, the function is only traced. Any
    length chosen here could be too short for a convolution, or too long for a table of positions.
    """

    def zeros(spec: tf.TensorSpec) -> tf.Tensor:
        return tf.zeros([size or 1 for size in spec.shape], spec.dtype)

    def traced(*args: Any) -> None:
        with autograph.enabled():
            function(*args)

    if all(spec.shape[1:].is_fully_defined() for spec in tf.nest.flatten(specs)):
        function(*tf.nest.map_structure(zeros, specs))
    else:
        tf.function(traced, autograph=False).get_concrete_function(*specs)
