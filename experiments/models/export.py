"""An exported model: a trained one inside its preprocessing, with a record of what it means."""

import dataclasses
import functools
import json
import keyword
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from experiments.migrations.old_exports import OldExport
from experiments.models import objectives
from fed_core.compat import private
from fed_core.imports import keras, tf
from fed_data import FederatedData, for_base, stock_layers, words
from fed_data.base_inputs import Subwords
from fed_data.encoders import TableEncoder, TokenIds, Tokenizer, composed, split_words
from fed_data.phrases import as_text

TRAINED = "fedlean_trained"  # The name of the trained model inside an exported one.
# That model's input is named by the meaning, in JSON. It is the one free text that stock layers
# save, and unlike a member of the archive it outlasts being saved again.
_FORMAT = 2
NAME_WARNING = "When providing `inputs` as a dict"  # Keras's, if a key is not its input's name.


def exportable(model: keras.Model, data: FederatedData | OldExport) -> keras.Model:
    """Wraps a trained model in stock layers: raw features in, probabilities or raw targets out."""
    raw, features = stock_layers.encoding(data.encoder, data.window)
    trained = with_meaning(model, features, json.dumps(_meaning(data)))
    outputs = keras.ops.cast(trained(features), "float32")
    if data.task == "regression":
        mean, scale = data.target_mean, data.target_scale
        outputs = stock_layers.rescaled(outputs, scale, mean, stock_layers.precision(mean, scale))
        if data.reconstructs and not isinstance(raw, dict):
            outputs = keras.ops.reshape(outputs, (-1, *raw.shape[1:]))
    else:
        ending = objectives.ending(model, tf.TensorSpec(features.shape, features.dtype))
        outputs = objectives.of_ending(ending, outputs.shape[-1], data)[1](outputs)
        outputs = outputs[:, :, 1] if data.is_multilabel else outputs
    if isinstance(raw, dict):  # LiteRT's converter passes a list, which Keras takes only then.
        raw = {name: raw[name] for name in sorted(raw)}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", NAME_WARNING)
        exported = keras.Model(raw, outputs)
    if isinstance(raw, dict):
        _name_inputs(exported)
    return exported


def with_meaning(model: keras.Model, features: keras.KerasTensor, meaning: str) -> keras.Model:
    """Returns the part of an exported model that is named `TRAINED`."""
    # A loss, metric or optimizer of the user's own would keep stock Keras from loading the file.
    for part in private.layers_of(model):
        if isinstance(part, keras.Model):
            part.get_compile_config = lambda: None
    name = meaning.replace("/", r"\u002f")  # No name may have a slash.
    first = keras.Input(features.shape[1:], dtype=features.dtype, name=name)
    return keras.Model(first, model(first), name=TRAINED)


def recorded_meaning(exported: keras.Model) -> dict[str, Any]:
    """Returns the names of each `input` and `class`, the `form`, and for a table its `reading`."""
    return _parsed(exported.get_layer(TRAINED).layers[0].name)


def is_newer(exported: keras.Model) -> bool:
    """Tells whether a later release of fedlean exported this model."""
    return recorded_meaning(exported)["format"] > _FORMAT


def names(data: FederatedData | OldExport) -> dict[str, list[str]]:
    """Returns the names of a model's inputs and classes, in order. Arrays' inputs have no names."""
    encoder, inputs = data.encoder, []
    if isinstance(encoder, TableEncoder):
        known = (encoder.categories | encoder.embedded).items()
        categories = [f"{name}={as_text(value)}" for name, values in known for value in values]
        inputs = [*encoder.numeric, *categories, *encoder.texts]
    elif isinstance(encoder, Tokenizer) and not isinstance(encoder, TokenIds):
        inputs = list(encoder.characters)
    return {"input": inputs, "class": list(data.class_names)}


def subwords(exported: keras.Model) -> Subwords | None:
    """Returns the tokenizer of a pretrained model for text."""
    found = recorded_meaning(exported).get("subwords")
    return found and Subwords(**found)


def columns(exported: keras.Model) -> dict[str, str]:
    """Returns the table's column for each of the model's inputs."""
    texts = {name + stock_layers.WORDS: name for name in recorded_meaning(exported)["texts"]}
    return {name: texts.get(name, name) for name in exported.input}


def model_inputs(exported: keras.Model, raw: Any) -> Any:
    """Returns what an exported model takes for raw data. Free text is split into words.

    Args:
        exported: The model.
        raw: An array of examples; for a table, a DataFrame or a dict of its columns.
    """
    if tokenizer := subwords(exported):
        is_table = isinstance(raw, Mapping | pd.DataFrame)
        cells = [raw[name] for name in tokenizer.columns] if is_table else [np.ravel(raw)]
        return tf.constant(tokenizer(for_base.joined(cells)))
    if isinstance(exported.input, Mapping):
        return {
            name: _as_tensor(raw[column], exported.input[name])
            if name == column
            else _words(np.asarray(raw[column], object))
            for name, column in columns(exported).items()
        }
    if exported.input.dtype == "string" and recorded_meaning(exported)["form"]["words"]:
        return words.padded_words(np.ravel(raw), exported.input.shape[1])
    return _as_tensor(raw, exported.input)


_parsed = functools.lru_cache(1)(json.loads)  # With a tokenizer in it, a meaning has megabytes.


def _as_tensor(values: Any, like: keras.KerasTensor) -> tf.Tensor:
    with np.errstate(over="ignore"):  # A huge number becomes infinite, as it does in the model.
        return tf.constant(np.asarray(values, object if like.dtype == "string" else like.dtype))


def _words(texts: np.ndarray) -> tf.Tensor:
    """Returns the words of free texts along one more axis, padded with empty strings."""
    split = split_words(tf.constant(composed(texts.ravel()), tf.string))
    longest = np.max(split.row_lengths().numpy(), initial=1)
    rows = texts.shape[:1] if texts.shape[1:] == (1,) else texts.shape
    return tf.reshape(split.to_tensor("", shape=[None, longest]), [*rows, longest])


def _meaning(data: FederatedData | OldExport) -> dict[str, Any]:
    form = {
        "multilabel": data.is_multilabel,
        "reconstructs": data.reconstructs,
        "from_pictures": data.from_pictures,
        "picture_levels": data.picture_levels,
        "window": data.window,
        "words": isinstance(data.encoder, words.WordTokenizer),
    }
    meaning: dict[str, Any] = {"format": _FORMAT, **names(data), "form": form}
    if isinstance(data.encoder, TableEncoder):
        meaning |= {
            "texts": data.encoder.texts,
            "reading": dataclasses.asdict(data.encoder.reading),
        }
    if isinstance(data.encoder, Subwords):
        meaning["subwords"] = dataclasses.asdict(data.encoder)
    return meaning


def _name_inputs(exported: keras.Model) -> None:
    """Names each input after its key, as the identifier that a LiteRT signature needs."""
    inputs = {id(tensor): key for key, tensor in exported.input.items()}
    layers = [each for each in exported.layers if isinstance(each, keras.layers.InputLayer)]
    taken = {each.name.lower() for each in exported.operations}
    for layer in layers:
        name = re.sub(r"\W", "_", inputs[id(layer.output)], flags=re.ASCII)
        name = name if name[0].isalpha() else f"x{name}"
        while name.lower() in taken or keyword.iskeyword(name):
            name += "_"
        layer.name = layer.output.name = name
        taken.add(name.lower())
