"""Builds a model that a user brought, and refuses one that does not fit the data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments.config import plugins
from experiments.models import zoo
from fed_core.compat import keras_internals, private
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf
from fed_data import FederatedData
from fed_data.encoders import Scaler, TableEncoder
from simple_fedavg.keras_model import keras_loss, keras_setup


def from_function(plugin: plugins.Plugin, data: FederatedData) -> Callable[[], Any]:
    """Returns the user's model function, with those arguments below that it accepts."""
    offered = {
        "input_shape": data.test[0].shape[1:],
        "num_outputs": data.num_outputs,
        "num_classes": data.num_classes,
        "data": data,
    }
    return plugin.bound(offered=offered)


def checked(
    name: str, make: Callable[[], Any], data: FederatedData
) -> tuple[Callable[[], Any], keras.Model]:
    """Checks that the user's model fits the data.

    Returns a function that builds it, and one that is built: a deep model takes seconds each time.
    """
    try:
        made = make()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"--model={name} cannot be built: {cause(error)}") from error
    model = keras_setup.checked(made, f"--model={name}")
    x, y = (part[:2] for part in data.test)
    inputs = [tuple(tensor.shape[1:]) for tensor in getattr(model, "inputs", None) or ()]
    shape = x.shape[1:]
    reshaped = len(inputs) == 1 and _only_reshaped(shape, inputs[0])
    flattened = data.reconstructs and _gives_images(model, x, inputs[0] if reshaped else shape)
    for training in (True, False):  # Here, because a model around it would hide its methods.
        keras_loss.check_step(model, training=training)

    def fitted(built: keras.Model) -> keras.Model:
        if reshaped or flattened:
            reshape = keras.layers.Reshape(inputs[0] if reshaped else shape)
            flatten = [keras.layers.Flatten()] if flattened else []
            whole = keras.Sequential([keras.Input(shape), reshape, built, *flatten])
            loss, weights = keras_internals.compiled_loss(built)
            if loss:
                whole.compile(None, tf.nest.flatten(loss)[0], tf.nest.flatten(weights)[0])
            return whole
        built(x)  # A model that names no input shape gets its weights here.
        return built

    misfit = f"--model={name} does not fit the data: it"
    takes = " and ".join(map(str, inputs)) or "another shape"
    mismatch = f"{misfit} takes {takes}, and an example has shape {shape}"
    if len(inputs) > 1 or (inputs and not _takes(inputs[0], shape)):
        raise UserError(f"{mismatch}.")
    if reshaped and keras_loss.overrides(model, "compute_loss"):
        raise UserError(f"{mismatch}. With a compute_loss of its own, it must take that shape.")
    try:
        bare, model = model, fitted(model)
        outputs = model(x)
    except Exception as error:
        raise UserError(f"{mismatch} ({cause(error)}).") from error
    if flattened and keras_loss.overrides(bare, "compute_loss"):
        raise UserError(f"{misfit} has a compute_loss of its own, so it must give flat vectors.")
    several = data.has_several_outputs
    needed = (*(y.shape[1:] if data.num_classes and not several else ()), data.num_outputs)
    binary = (1,) if needed == (2,) and not several else needed
    given = [tuple(tensor.shape[1:]) for tensor in tf.nest.flatten(outputs)]
    if not tf.is_tensor(outputs) or given[0] not in (needed, binary):
        what = f"{data.num_classes} classes need" if data.num_classes else "regression needs"
        what = "its labels or targets need" if several else what
        raise UserError(f"{misfit} gives {' and '.join(map(str, given))}, and {what} {needed}.")
    _check_scaling(name, model, data)
    _check_embedding(name, model, data)
    return lambda: fitted(make()), model


def _gives_images(model: keras.Model, x: np.ndarray, taken: tuple) -> bool:
    """Whether an autoencoder's output has its examples' shape, where the targets are flat."""
    try:
        given = tuple(model(x.reshape(-1, *taken)).shape[1:])
    except Exception:  # What does not fit is reported later.
        return False
    return len(given) > 1 and _takes(given, x.shape[1:])


def _only_reshaped(shape: zoo.Shape, wanted: tuple) -> bool:
    """Whether two shapes differ only by flattening or by axes of 1, which keeps values in order."""
    if None in wanted or shape == wanted or math.prod(shape) != math.prod(wanted):
        return False
    ours, theirs = ([size for size in each if size != 1] for each in (shape, wanted))
    return ours == theirs or 1 in (len(ours), len(theirs))


def _takes(wanted: tuple, shape: zoo.Shape) -> bool:
    return tf.TensorShape(wanted).is_compatible_with(shape) or _only_reshaped(shape, wanted)


def _check_embedding(name: str, model: keras.Model, data: FederatedData) -> None:
    """Refuses a model that would take a category's number for an amount."""
    embedded = data.encoder.embedded if isinstance(data.encoder, TableEncoder) else {}
    embeds = any(isinstance(each, keras.layers.Embedding) for each in private.layers_of(model))
    if embedded and not embeds:
        raise UserError(
            f"--model={name} has no Embedding layer, and the last features number the categories "
            f"of {', '.join(embedded)}, from 0 to {sum(map(len, embedded.values()))}. Embed them, "
            "or name those columns in --categorical_columns or --drop_columns."
        )


def _check_scaling(name: str, model: keras.Model, data: FederatedData) -> None:
    """Refuses a model that is plainly made for raw values, where the data has been scaled."""
    layers = keras.layers
    scaled = isinstance(data.encoder, Scaler) and data.encoder.scale != (1.0,)
    for layer in private.layers_of(model) if scaled else ():
        rescales = isinstance(layer, layers.Rescaling) and np.max(layer.scale) < 0.1
        if rescales or isinstance(layer, layers.Embedding):
            raise UserError(
                f"--model={name} has a {type(layer).__name__} layer, which expects raw features; "
                "give --nostandardize."
            )
