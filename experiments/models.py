"""Turns `--model` into a model that fits the data, with its loss and default rate."""

import dataclasses
import functools
import inspect
import itertools
import json
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from experiments import plugins, zoo
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_data import FederatedData
from fed_data.columns import key
from fed_data.encoders import Scaler, TableEncoder, Tokenizer
from fed_data.examples import as_text

_BATCH_SIZE = 10
_TRAINED = "fedlean_trained"  # The name of the trained model inside an exported one.
# Starts the name of the layer after it. The rest is `_meaning`, as JSON in hexadecimal: a name is
# the only free text that a stock layer saves, and it allows few characters.
_MEANING = "meaning_v1_"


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


class _BinaryCrossentropy(tf.keras.losses.BinaryCrossentropy):
    """Keras's own can broadcast labels `[n]` against outputs `[n, 1]`, to a wrong loss."""

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return super().call(tf.reshape(y_true, [-1, 1]), tf.convert_to_tensor(y_pred))


def choose(name: str | None, data: FederatedData) -> Choice:
    """Returns the model of that name, or the data's default. Refuses one that does not fit."""
    default = "gru" if data.kind == "text" else "mlp"
    name = default if name is None else name
    if name in zoo.MODELS:
        model_fn, digest = _built_in(name, data), ""
    elif name.endswith(".keras"):
        if not os.path.isfile(name):
            raise UserError(f"--model: there is no file {name}.")
        model_fn = _checked(name, lambda: _load(name, data), data)
        digest = plugins.file_digest(name)
    elif ":" in name:
        model_fn, digest = _checked(name, _plugin(name, data), data), plugins.digest(name)
    else:
        raise UserError(
            f"--model must be {', '.join(zoo.MODELS)}, a .keras file or module:function, "
            f"not {name!r}."
        )
    loss, probabilities = (
        _matching(model_fn(), data) if digest else _objective("", data.num_classes, data)
    )
    rate = zoo.MODELS.get(name, zoo.MODELS[default])[1][data.kind]
    if data.task == "regression":
        rate = _stable_rate(data)
    elif data.kind == "images" and data.test[0][0].size <= 64:
        rate = 0.2
    return Choice(name, model_fn, loss, probabilities, rate, _BATCH_SIZE, digest)


def exportable(model: tf.keras.Model, data: FederatedData) -> tf.keras.Model:
    """Wraps a trained model in stock layers: raw features in, probabilities or raw targets out."""
    record = tf.keras.layers.Identity(name=_MEANING + json.dumps(_meaning(data)).encode().hex())
    trained = tf.keras.Sequential([model, record], name=_TRAINED)
    raw, features = data.encoder.layers()
    outputs = trained(features)
    if data.task == "regression":
        unscale = tf.keras.layers.Normalization(
            mean=data.target_mean, variance=1.0, invert=True, dtype=tf.float64
        )
        outputs = tf.keras.layers.Rescaling(data.target_scale)(outputs)
        return tf.keras.Model(raw, unscale(tf.keras.layers.Flatten()(outputs)))
    return tf.keras.Model(raw, _matching(model, data)[1](outputs))


def _stable_rate(data: FederatedData) -> float:
    """SGD on squared error diverges above 1 / mean |x|², and one client that does is enough."""
    worst = max(
        np.square(x, dtype=float).sum() / max(len(x), _BATCH_SIZE) for x, _ in data.clients.values()
    )
    return float(f"{0.5 / max(worst, 50):.1g}")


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
    if isinstance(data.encoder, Tokenizer):
        tokens = len(data.encoder.characters) + 2
        return functools.partial(build, tokens, data.num_classes or 1, data.test[1].ndim > 1)
    return functools.partial(build, shape, data.num_classes or 1)


def _meaning(data: FederatedData) -> dict[str, list[str]]:
    """Returns what a model's inputs and outputs stand for, in order. Arrays' have no names."""
    encoder, inputs = data.encoder, []
    if isinstance(encoder, TableEncoder):
        hot = [f"{name}={as_text(v)}" for name, each in encoder.categories.items() for v in each]
        inputs = [*encoder.numeric, *hot]
    elif isinstance(encoder, Tokenizer):
        inputs = list(encoder.characters)
    return {"input": inputs, "class": list(data.class_names)}


def _load(path: str, data: FederatedData) -> tf.keras.Model:
    """Loads a model; of one that `exportable` made, the part inside its preprocessing."""
    model = tf.keras.models.load_model(path, compile=False)
    inner = next((layer.layers for layer in model.layers if layer.name == _TRAINED), None)
    if inner is None:
        return model
    if not inner[-1].name.startswith(_MEANING):
        raise UserError(f"--model={path} does not record its inputs and classes; export it again.")
    recorded = json.loads(bytes.fromhex(inner[-1].name.removeprefix(_MEANING)))
    for what, names in _meaning(data).items():
        same: Any = key if what == "input" and data.kind == "table" else str
        for number, pair in enumerate(itertools.zip_longest(recorded[what], names), 1):
            if None in pair or same(pair[0]) != same(pair[1]):
                theirs, ours = ("absent" if name is None else repr(name) for name in pair)
                raise UserError(
                    f"--model={path} was trained on other data: its {what} {number} is {theirs}, "
                    f"and the data's is {ours}. Give the data the same columns, in the same "
                    "order, with the same categories and classes, or start from a new model."
                )
    return inner[0]


def _plugin(name: str, data: FederatedData) -> Callable[[], Any]:
    """The function is given those of the values below that it has parameters for."""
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
    """Returns a function that builds the user's model, once that is seen to fit the data."""
    try:
        model = make()
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"--model={name} cannot be built: {_cause(error)}") from error
    if not isinstance(model, tf.keras.Model):
        raise UserError(f"--model={name} gave a {type(model).__name__}, not a tf.keras.Model.")
    x, y = (part[:2] for part in data.test)
    inputs = [tuple(tensor.shape[1:]) for tensor in getattr(model, "inputs", None) or ()]
    shape = x.shape[1:]

    def model_fn() -> tf.keras.Model:
        built = make()
        if len(inputs) == 1 and _only_reshaped(shape, inputs[0]):
            return tf.keras.Sequential(
                [tf.keras.layers.Reshape(inputs[0], input_shape=shape), built]
            )
        built(x)  # A model that names no input shape gets its weights here.
        return built

    misfit = f"--model={name} does not fit the data: it"
    takes = " and ".join(map(str, inputs)) or "another shape"
    mismatch = f"{misfit} takes {takes}, and an example has shape {shape}"
    if len(inputs) > 1 or (inputs and not _takes(inputs[0], shape)):
        raise UserError(f"{mismatch}.")
    try:
        model = model_fn()
        outputs = model(x)
    except Exception as error:
        raise UserError(f"{mismatch} ({_cause(error)}).") from error
    needed = (*(y.shape[1:] if data.num_classes else ()), data.num_classes or 1)
    given = [tuple(tensor.shape[1:]) for tensor in tf.nest.flatten(outputs)]
    if not tf.is_tensor(outputs) or given[0] not in (needed, (1,) if needed == (2,) else needed):
        what = f"{data.num_classes} classes need" if data.num_classes else "regression needs"
        raise UserError(f"{misfit} gives {' and '.join(map(str, given))}, and {what} {needed}.")
    _check_scaling(name, model, data)
    return model_fn


def _only_reshaped(shape: zoo.Shape, wanted: tuple) -> bool:
    """Whether two shapes differ only by flattening or by axes of 1, which keeps values in order."""
    if None in wanted or shape == wanted or math.prod(shape) != math.prod(wanted):
        return False
    ours, theirs = ([size for size in each if size != 1] for each in (shape, wanted))
    return ours == theirs or 1 in (len(ours), len(theirs))


def _takes(wanted: tuple, shape: zoo.Shape) -> bool:
    return tf.TensorShape(wanted).is_compatible_with(shape) or _only_reshaped(shape, wanted)


def _check_scaling(name: str, model: tf.keras.Model, data: FederatedData) -> None:
    """Refuses a model that is plainly made for raw values, where the data has been scaled."""
    layers = tf.keras.layers
    scaled = isinstance(data.encoder, Scaler) and data.encoder.scale != (1.0,)
    for layer in model.submodules if scaled else ():
        rescales = isinstance(layer, layers.Rescaling) and np.max(layer.scale) < 0.1
        if rescales or isinstance(layer, layers.Embedding):
            raise UserError(
                f"--model={name} has a {type(layer).__name__} layer, which expects raw features; "
                "give --nostandardize."
            )


def _cause(error: Exception) -> str:
    """Keras wraps the line that matters in paragraphs on the call."""
    lines = [line for line in str(error).splitlines() if line and "when calling layer" not in line]
    return f"{type(error).__name__}: {' '.join(lines[:1])[:300]}"


def _ending(model: tf.keras.Model, data: FederatedData) -> str:
    """Returns the last operation that changes the values, however the layers are nested."""
    traced = tf.function(lambda x: model(x, training=False), autograph=False)
    operation = traced.get_concrete_function(data.input_spec[0]).outputs[0].op
    while operation.type in ("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "Cast"):
        operation = operation.inputs[0].op
    return operation.type


def _objective(ending: str, width: int, data: FederatedData) -> tuple[Any, Callable]:
    """Returns the loss for a model's last layer, and what makes probabilities of its outputs."""
    losses = tf.keras.losses
    if data.task == "regression":
        standardized = (data.target_mean, data.target_scale) != (0, 1)
        if ending == "Softmax" or (standardized and ending in ("Sigmoid", "Relu", "Softplus")):
            raise UserError(
                f"The model ends in {ending.lower()}, which cannot reach standardized targets; "
                "remove that activation."
            )
        return losses.MeanSquaredError(), tf.identity
    if ending == ("Softmax" if width == 1 else "Sigmoid"):
        raise UserError(
            f"The model ends in {ending.lower()} on {width} outputs; end it in sigmoid for one "
            "output, in softmax for several, or in no activation."
        )
    logits = ending not in ("Softmax", "Sigmoid")
    if width > 1:
        return losses.SparseCategoricalCrossentropy(
            logits
        ), tf.nn.softmax if logits else tf.identity

    def both_classes(outputs: tf.Tensor) -> tf.Tensor:
        positive = tf.sigmoid(outputs) if logits else outputs
        return tf.concat([1 - positive, positive], -1)

    return _BinaryCrossentropy(logits), both_classes


def _matching(model: tf.keras.Model, data: FederatedData) -> tuple[Any, Callable]:
    return _objective(_ending(model, data), model(data.test[0][:1]).shape[-1], data)
