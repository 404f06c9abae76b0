"""Reads and writes .keras files, and checks that what is written can be read again."""

import inspect
import itertools
import json
import os
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from experiments.migrations import keras2_files
from experiments.models import export
from experiments.pretrained import tuning
from fed_core.compat import keras_internals, private
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf
from fed_data import FederatedData
from fed_data.phrases import key
from simple_fedavg.keras_model import keras_setup

CustomObjects = Mapping[str, Callable]
_ROWS = 8  # Of the test set, on which a model that was read back must give the same outputs.


def load_model(path: str | os.PathLike, custom_objects: CustomObjects | None = None) -> keras.Model:
    """Loads a .keras file, uncompiled. One of Keras 2 is converted, and stays as it is on disk.

    No code in the file is run. `custom_objects` has your own classes and functions, by name.
    """
    if keras2_files.is_keras2(path):
        model, old_export = keras2_files.load(path, custom_objects or {})
        return export.exportable(model, old_export) if old_export else model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", export.NAME_WARNING)
        model = keras.saving.load_model(path, custom_objects, compile=False)
    if _is_exported(model) and export.is_newer(model):
        raise UserError(f"{path} comes from a newer release of fedlean; upgrade to read it.")
    return model


def load(path: str, data: FederatedData) -> keras.Model:
    """Loads a model to train: with its loss, or if it was exported without its preprocessing."""
    model = load_model(path)
    if not _is_exported(model):
        return _with_loss(model, path)
    if has_base(model):
        raise UserError(
            f"--model={path} is a fine-tuned model with its base merged in. To train it further, "
            "extend its run with a larger --total_rounds."
        )
    recorded = export.recorded_meaning(model)
    for what, names in export.names(data).items():
        same: Callable[[str], str] = key if what == "input" and data.kind == "table" else str
        for number, pair in enumerate(itertools.zip_longest(recorded[what], names), 1):
            if None in pair or same(pair[0]) != same(pair[1]):
                theirs, ours = ("absent" if name is None else repr(name) for name in pair)
                raise UserError(
                    f"--model={path} was trained on other data: its {what} {number} is {theirs}, "
                    f"and the data's is {ours}. Give the data the same columns, in the same "
                    "order, with the same categories and classes, or start from a new model."
                )
    return model.get_layer(export.TRAINED).layers[-1]


def copied(model: keras.Model) -> keras.Model:
    """Returns a model that a user gave in memory as a new one, which training may change."""
    if _is_exported(model):
        raise UserError(
            "--model is a run's exported model. Give the path of its model.keras, which also "
            "records the rows that it was trained on."
        )
    new = keras.models.clone_model(model)
    if model.built:
        if not new.built:
            new.build_from_config(model.get_build_config())
        new.set_weights(model.get_weights())
    loss, loss_weights = keras_internals.compiled_loss(model)
    if loss:
        new.compile(None, loss, loss_weights)
    return new


def check_saving(name: str, model: keras.Model, data: FederatedData) -> None:
    """Refuses a user's model that a run could not export, or that would load as another model."""
    x = data.test[0]
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            part = export.with_meaning(model, keras.Input(x.shape[1:], dtype=x.dtype.name), "{}")
            part.save(path := Path(folder, "model.keras"))
            _check_outputs(load_model(path, own_objects(model)), model, x[:_ROWS])
    except Exception as error:
        raise UserError(
            f"--model={name} cannot be saved and loaded again ({cause(error)}). Use named "
            "functions in place of lambdas, and give each class of your own a get_config that "
            "returns all its arguments."
        ) from error


def save_checked(model: keras.Model, data: FederatedData, path: Path) -> None:
    """Exports a trained model, and reads the file back."""
    exported = export.exportable(model, data)
    exported.save(path)
    try:
        loaded = load_model(path, own_objects(model))
        _check_outputs(loaded.get_layer(export.TRAINED), model, data.test[0][:_ROWS])
        examples = tf.nest.map_structure(_example, exported.input)
        if not isinstance(examples, dict) and examples.dtype == tf.string:
            examples += "a" * (data.test[0].shape[1] - 1)  # A model may take only that length.
        _check_outputs(loaded, exported, examples)
    except Exception as error:
        raise UserError(
            f"The exported model cannot be read back ({cause(error)}). The checkpoints have its "
            "weights, and the same command exports them again."
        ) from error


def has_base(model: keras.Model) -> bool:
    """Tells whether a model is the export of a pretrained one."""
    return any(each.name == tuning.MODEL for each in private.layers_of(model))


def _is_exported(model: keras.Model) -> bool:
    return any(layer.name == export.TRAINED for layer in model.layers)


def _with_loss(model: keras.Model, path: str) -> keras.Model:
    """Gives a model its file's loss, but not its optimizer and metrics, which need not be known."""
    with zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("config.json")).get("compile_config") or {}
    if keras2_files.is_keras2(path):
        saved = keras2_files.compile_config(saved, path)
    if saved.get("loss"):
        try:
            parts = {name: saved.get(name) for name in ("loss", "loss_weights")}
            parts = keras.saving.deserialize_keras_object(parts)
            tf.nest.map_structure(keras.losses.get, parts["loss"])
            model.compile(None, **parts)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"--model={path} is compiled with a loss that Keras cannot load. Load and compile "
                f"it in a function, and give --model=file.py:function."
            ) from error
    return model


def own_objects(model: keras.Model) -> dict[str, Callable]:
    """Returns the user's classes and named functions that the model's layers are or hold."""
    layers = private.layers_of(model)
    values = [value for layer in layers for value in vars(layer).values()]
    held = [
        part for each in values for part in (each if isinstance(each, list | tuple) else [each])
    ]
    found = [each if inspect.isroutine(each) else type(each) for each in (*layers, *held)]
    saveable = [each for each in found if inspect.isroutine(each) or hasattr(each, "get_config")]
    return {
        each.__name__: each
        for each in saveable
        if not keras_setup.is_stock(each) and not inspect.ismethod(each)
    }


def _example(tensor: keras.KerasTensor) -> tf.Tensor:
    shape = [1, *(size or 2 for size in tensor.shape[1:])]
    return tf.constant("a" if tensor.dtype == "string" else 1, tensor.dtype, shape)


def _check_outputs(loaded: keras.Model, model: keras.Model, x: object) -> None:
    """Compares weights; and outputs, unless the model draws random numbers when it predicts."""
    pairs = zip(loaded.get_weights(), model.get_weights(), strict=True)
    if not all(np.array_equal(*pair, equal_nan=pair[0].dtype.kind == "f") for pair in pairs):
        raise ValueError("it loads with other weights")
    found, wanted, again = (
        np.asarray(each(x, training=False), float) for each in (loaded, model, model)
    )
    is_random = not np.array_equal(wanted, again, equal_nan=True)
    if not is_random and not np.allclose(found, wanted, 1e-4, 1e-6, equal_nan=True):
        raise ValueError("it loads as a model with other outputs")
