"""Turns `--model` into a model that fits the data, with its loss and default rate."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from experiments import plugins, zoo
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_data import FederatedData

_TRAINED = "fedlean_trained"  # The name of the trained model inside an exported one.


@dataclasses.dataclass(frozen=True)
class Choice:
    """A model for some data.

    Attributes:
        name: What `--model` was, or its default.
        model_fn: Builds the model. It draws starting weights from Keras's global seed.
        loss: The loss that matches the model's last layer and the task.
        probabilities: Turns the model's outputs into `[..., num_classes]` probabilities, whatever
            its last layer is. For regression it returns the outputs as they are.
        learning_rate: The default client learning rate, for SGD.
        batch_size: The default batch size.
        digest: A hash of the model's file or source; empty for a built-in model.
    """

    name: str
    model_fn: Callable[[], tf.keras.Model]
    loss: tf.keras.losses.Loss
    probabilities: Callable[[tf.Tensor], tf.Tensor]
    learning_rate: float
    batch_size: int
    digest: str


def choose(name: str | None, data: FederatedData) -> Choice:
    """Returns the model of that name, or the data's default. Refuses one that does not fit."""
    default = "gru" if data.kind == "text" else "mlp"
    name = name or default
    if name in zoo.MODELS:
        model_fn, digest = _built_in(name, data), ""
    elif name.endswith((".keras", ".h5")):
        if not os.path.isfile(name):
            raise UserError(f"--model: there is no file {name}.")
        model_fn, digest = _checked(name, lambda: _load(name), data), plugins.file_digest(name)
    elif ":" in name:
        model_fn, digest = _checked(name, _plugin(name, data), data), plugins.digest(name)
    else:
        raise UserError(
            f"--model must be {', '.join(zoo.MODELS)}, a .keras file or module:function, "
            f"not {name!r}."
        )
    loss, probabilities = _objective(model_fn() if digest else None, data)
    rate = zoo.MODELS.get(name, zoo.MODELS[default])[1][data.kind]
    if data.task == "regression":  # Squared error is stable only below about 1 / |x|².
        rate = min(0.01, 0.25 / max(1.0, _mean_square_norm(data)))
    elif data.kind == "images" and data.test[0][0].size <= 64:
        rate = 0.2
    return Choice(name, model_fn, loss, probabilities, rate, 10, digest)


def exportable(model: tf.keras.Model, data: FederatedData) -> tf.keras.Model:
    """Wraps a trained model in stock layers: raw features in, probabilities or raw targets out."""
    trained = tf.keras.Sequential([model], name=_TRAINED)
    raw, features = data.encoder.layers()
    outputs = trained(features)
    if data.task == "regression":
        unscale = tf.keras.layers.Normalization(
            mean=data.target_mean, variance=1.0, invert=True, dtype=tf.float64
        )
        outputs = tf.keras.layers.Rescaling(data.target_scale)(outputs)
        return tf.keras.Model(raw, unscale(tf.keras.layers.Flatten()(outputs)))
    return tf.keras.Model(raw, _objective(model, data)[1](outputs))


def _mean_square_norm(data: FederatedData) -> float:
    rows = [x for x, _ in data.clients.values()]
    return sum(float((x**2).sum()) for x in rows) / sum(map(len, rows))


def _built_in(name: str, data: FederatedData) -> Callable[[], tf.keras.Model]:
    build, rates = zoo.MODELS[name]
    shape = data.test[0].shape[1:]
    if data.kind not in rates or (name in ("cnn", "lenet") and min(shape[:2]) < 4):
        needs = " or ".join(rates).replace("images", "images [height, width, channels]")
        fits = [n for n, (_, kinds) in zoo.MODELS.items() if data.kind in kinds and n != name]
        raise UserError(
            f"--model={name} takes {needs}, but the data is {data.kind} of shape {shape}; "
            f"use {' or '.join(fits[:2])}."
        )
    text = (len(data.encoder.characters) + 2, data.test[1].ndim > 1) if name == "gru" else ()
    return functools.partial(build, shape, data.num_classes or 1, *text)


def _load(path: str) -> tf.keras.Model:
    """Loads a model; of one that `exportable` made, the part inside its preprocessing."""
    model = tf.keras.models.load_model(path, compile=False)
    return next((layer.layers[0] for layer in model.layers if layer.name == _TRAINED), model)


def _plugin(name: str, data: FederatedData) -> Callable[[], Any]:
    """The function is given `input_shape`, `num_outputs` and `data`, where it has those names."""
    function = plugins.resolve(name)
    offered = {
        "input_shape": data.test[0].shape[1:],
        "num_outputs": data.num_classes or 1,
        "num_classes": data.num_classes,
        "data": data,
    }
    wanted = inspect.signature(function).parameters
    return functools.partial(function, **{k: v for k, v in offered.items() if k in wanted})


def _checked(name: str, make: Callable[[], Any], data: FederatedData) -> Callable[[], Any]:
    return make


def _objective(model: tf.keras.Model | None, data: FederatedData) -> tuple[Any, Callable]:
    """Returns the loss for the model's last layer, and what makes probabilities of its outputs."""
    losses = tf.keras.losses
    if data.task == "regression":
        return losses.MeanSquaredError(), tf.identity
    return losses.SparseCategoricalCrossentropy(from_logits=True), tf.nn.softmax
