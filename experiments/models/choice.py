"""Turns `--model` into a model that fits the data, with its loss and default rate."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable

import numpy as np

from experiments import fingerprints
from experiments.config import plugins
from experiments.models import keras_files, objectives, user_losses, user_models, wide_deep, zoo
from experiments.pretrained.tuning import Request, Tuning
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from fed_data import FederatedData
from fed_data.encoders import TableEncoder, Tokenizer

_DEFAULTS = {"images": "mlp", "table": "wide_deep", "text": "gru"}
_BATCH_SIZE = 10
_PRETRAINED_RATE, _PRETRAINED_BATCH_SIZE = 0.01, 16
_RATE_OF_ALL_NUMBERS = 2.0
_OUTPUTS_POWER = 0.75  # 1 would do for a linear model; hidden layers serve all the outputs.
_LAZY_CLIENTS = 20  # The clients that are sampled, where images are read lazily.


@dataclasses.dataclass(frozen=True)
class Choice:
    """A model for some data.

    Attributes:
        name: What `--model` was, or its default.
        model_fn: Builds the model. It draws starting weights from Keras's global seed.
        loss: The one that the model was compiled with, or else that of its last layer and the task.
        probabilities: Turns the model's outputs into `[..., num_classes]` probabilities, whatever
            its last layer is. For regression it returns the outputs as they are.
        learning_rate: The default client learning rate, for SGD.
        batch_size: The default batch size.
        digest: A hash of the model's file or source; empty for a built-in model.
        brings_loss: Whether the model is compiled, or has a `compute_loss` of its own.
        fitted_bytes: The size of the model's constants that follow the rows of all clients,
            or of a pretrained model's files.
        tuning: What is trained of a pretrained model, if it is one.
    """

    name: str
    model_fn: Callable[[], keras.Model]
    loss: keras.losses.Loss
    probabilities: Callable[[tf.Tensor], tf.Tensor]
    learning_rate: float
    batch_size: int
    digest: str
    brings_loss: bool
    fitted_bytes: int = 0
    tuning: Tuning | None = None

    @property
    def is_users(self) -> bool:
        """Whether the user brought the model."""
        return bool(self.digest) and not self.tuning


def choose(
    model: str | plugins.Plugin | Request | None, data: FederatedData, *, own_loss: bool = True
) -> Choice:
    """Returns the model of that name, or the data's default. Refuses one that does not fit.

    Without `own_loss`, the loss follows the last layer even if the model brings another.
    """
    if isinstance(model, Request):
        return _pretrained(Tuning.of(model, data), data)
    if isinstance(model, str) and ":" in model and not model.endswith(".keras"):
        model = plugins.Plugin("model", model)
    default = "autoencoder" if data.reconstructs else _DEFAULTS[data.kind]
    name = default if model is None else model if isinstance(model, str) else model.name
    fitted_bytes = 0
    if name in zoo.MODELS:
        (model_fn, fitted_bytes), digest = _built_in(name, data), ""
    elif name.endswith(".keras"):
        if not os.path.isfile(name):
            raise UserError(f"--model: there is no file {name}.")
        make: Callable = functools.partial(keras_files.load, name, data)
        model_fn, built = user_models.checked(name, make, data)
        digest = plugins.file_digest(name)
    elif isinstance(model, plugins.Plugin):
        is_model = isinstance(model.value, keras.Model)
        copy = functools.partial(keras_files.copied, model.value)
        make = copy if is_model else user_models.from_function(model, data)
        model_fn, built = user_models.checked(name, make, data)
        digest = fingerprints.of_plugin(model)
    else:
        raise UserError(
            f"--model must be {', '.join(zoo.MODELS)}, a .keras file, module:function, or a "
            f"pretrained model as hf://OWNER/NAME or ./FOLDER, not {name!r}."
        )
    if digest:
        if not own_loss:
            model_fn = user_losses.removed(model_fn)
            built = model_fn()
        brings_loss = user_losses.brings_loss(built)
        loss, probabilities = objectives.of_model(built, data)
        loss = user_losses.of_model(name, built, data) or loss
    else:
        (loss, probabilities), brings_loss = objectives.of_logits(data), False
    rate = zoo.MODELS.get(name, zoo.MODELS["gru" if data.kind == "text" else "mlp"])[1][data.kind]
    if data.task == "regression":
        rate = _stable_rate(data)
    elif data.kind == "images" and data.test[0][0].size <= 64:
        rate = 0.2
    elif name == "wide_deep":  # A step's noise grows with the numbers in a row.
        rate = min(rate, float(f"{_RATE_OF_ALL_NUMBERS / max(_numbers(data), 1):.1g}"))
    if data.has_several_outputs:  # The loss is their mean, so each one's gradient is smaller.
        rate = float(f"{min(rate * data.num_outputs**_OUTPUTS_POWER, 1):.1g}")
    return Choice(
        name, model_fn, loss, probabilities, rate, _BATCH_SIZE, digest, brings_loss, fitted_bytes
    )


def _pretrained(tuning: Tuning, data: FederatedData) -> Choice:
    source, (loss, probabilities) = tuning.source, objectives.of_logits(data)
    rate = _PRETRAINED_RATE / (2 if data.task == "regression" else 1)
    rate = float(f"{rate / tuning.head_gain:.2g}")
    fixed = _PRETRAINED_BATCH_SIZE, source.digest[:16], False, source.num_bytes, tuning
    return Choice(source.name, tuning.build, loss, probabilities, rate, *fixed)


def _stable_rate(data: FederatedData) -> float:
    """Returns a learning rate for regression that is below 1 / mean |x|² on every client.

    SGD on squared error diverges above that, and one diverging client spoils the mean.
    """
    amounts = slice(-len(_embedded(data)) or None)  # The others are categories' numbers.
    worst = max(
        np.square(x[:, amounts], dtype=float).sum() / max(len(x), _BATCH_SIZE)
        for x, _ in list(data.clients.values())[: _LAZY_CLIENTS if data.is_lazy else None]
    )
    return float(f"{0.5 / max(worst, 50):.1g}")


def _built_in(name: str, data: FederatedData) -> tuple[Callable[[], keras.Model], int]:
    """Returns the function that builds the model, and its `fitted_bytes`."""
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
        return functools.partial(build, tokens, data.num_outputs, data.continues_text), 0
    if name == "wide_deep":
        features = wide_deep.features(data)
        return functools.partial(build, shape, data.num_outputs, features), features.fitted_bytes
    if sizes := list(map(len, _embedded(data).values())):
        return functools.partial(zoo.with_embedding, build, shape, sizes, data.num_outputs), 0
    return functools.partial(build, shape, data.num_outputs), 0


def _numbers(data: FederatedData) -> int:
    """Returns how many numbers an example has, without categories and words."""
    *rows, width = data.test[0].shape[1:]
    numbers = len(data.encoder.numeric) if isinstance(data.encoder, TableEncoder) else width
    return math.prod(rows) * numbers


def _embedded(data: FederatedData) -> dict[str, tuple[str, ...]]:
    return data.encoder.embedded if isinstance(data.encoder, TableEncoder) else {}
