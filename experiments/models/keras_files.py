"""model.keras: a trained model inside its preprocessing, and how to take it out again."""

import dataclasses
import itertools
import json
import zipfile
from typing import Any

import numpy as np

from experiments.models import objectives
from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from fed_data import FederatedData
from fed_data.encoders import TableEncoder, Tokenizer
from fed_data.phrases import as_text, key
from fed_data.token_ids import TokenIds
from simple_fedavg.keras_model import keras_loss

_TRAINED = "fedlean_trained"  # The name of the trained model inside an exported one.
# Starts the name of the layer after it. The rest is `_meaning`, as JSON in hexadecimal: a name is
# the only free text that a stock layer saves, and it allows few characters.
_MEANING = "meaning_v1_"


def exportable(model: keras.Model, data: FederatedData) -> keras.Model:
    """Wraps a trained model in stock layers: raw features in, probabilities or raw targets out."""
    # A loss, metric or optimizer of the user's own would keep stock Keras from loading the file.
    for part in private.layers_of(model):
        if isinstance(part, keras.Model):
            part.get_compile_config = lambda: None
    meaning: dict[str, Any] = _meaning(data)
    if isinstance(data.encoder, TableEncoder):
        meaning["reading"] = dataclasses.asdict(data.encoder.reading)
    meaning["form"] = {
        "multilabel": data.is_multilabel,
        "reconstructs": data.reconstructs,
        "from_pictures": data.from_pictures,
        "picture_levels": data.picture_levels,
        "window": data.window,
    }
    record = keras.layers.Identity(name=_MEANING + json.dumps(meaning).encode().hex())
    trained = keras.Sequential([model, record], name=_TRAINED)
    raw, features = data.encoder.layers()
    if data.window:
        raw, features = data.window.layers(raw, features)
    outputs = trained(features)
    if data.task == "regression":
        mean, scale = (np.asarray(each).tolist() for each in (data.target_mean, data.target_scale))
        unscale = keras.layers.Normalization(
            mean=mean, variance=np.ones_like(mean).tolist(), invert=True, dtype=tf.float64
        )
        outputs = unscale(keras.layers.Flatten()(keras.layers.Rescaling(scale)(outputs)))
        if data.reconstructs:
            outputs = keras.layers.Reshape(raw.shape[1:], dtype=tf.float64)(outputs)
        return keras.Model(raw, outputs)
    probabilities = objectives.of_model(model, data)[1](outputs)
    return keras.Model(raw, probabilities[:, :, 1] if data.is_multilabel else probabilities)


def load(path: str, data: FederatedData) -> keras.Model:
    """Loads a model; of one that `exportable` made, the part inside its preprocessing."""
    model = _with_loss(path)
    inner = next((layer.layers for layer in model.layers if layer.name == _TRAINED), None)
    if inner is None:
        return model
    if not inner[-1].name.startswith(_MEANING):
        raise UserError(f"--model={path} does not record its inputs and classes; export it again.")
    recorded = recorded_meaning(model)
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


def recorded_meaning(exported: keras.Model) -> dict[str, Any]:
    """Returns the names of each `input` and `class`, and perhaps a `reading` and a `form`."""
    name = exported.get_layer(_TRAINED).layers[-1].name
    return json.loads(bytes.fromhex(name.removeprefix(_MEANING)))


def _with_loss(path: str) -> keras.Model:
    """Loads a model with its loss, but not its optimizer and metrics, which need not be known."""
    if not zipfile.is_zipfile(path):  # Before version 2.13, Keras wrote HDF5 under this name.
        return keras.models.load_model(path)
    model = keras.models.load_model(path, compile=False)
    with zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("config.json")).get("compile_config") or {}
    keras_loss.check_optimizer(json.dumps(saved.get("optimizer")))
    if saved.get("loss"):
        try:
            parts = {name: saved.get(name) for name in ("loss", "loss_weights")}
            model.compile(**keras.saving.deserialize_keras_object(parts))
            tf.nest.map_structure(keras.losses.get, model.loss)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"--model={path} is compiled with a loss that Keras cannot load. Load and compile "
                f"it in a function, and give --model=file.py:function."
            ) from error
    return model


def _meaning(data: FederatedData) -> dict[str, list[str]]:
    """Returns the names of a model's inputs and classes, in order. Arrays' inputs have no names."""
    encoder, inputs = data.encoder, []
    if isinstance(encoder, TableEncoder):
        known = (encoder.categories | encoder.embedded).items()
        categories = [f"{name}={as_text(value)}" for name, values in known for value in values]
        inputs = [*encoder.numeric, *categories, *encoder.texts]
    elif isinstance(encoder, Tokenizer) and not isinstance(encoder, TokenIds):
        inputs = list(encoder.characters)
    return {"input": inputs, "class": list(data.class_names)}
