"""Opens a .keras file of Keras 2: a zip archive with the model's config and its weights."""

import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping

import h5py

from experiments.migrations import old_exports
from experiments.migrations.keras2_models import Config, Converter
from experiments.migrations.keras2_weights import restore
from fed_core.errors import UserError, cause
from fed_core.imports import keras


def is_keras2(path: str | os.PathLike) -> bool:
    """Tells whether Keras 2 saved this file."""
    if not zipfile.is_zipfile(path):
        return h5py.is_hdf5(path)
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("metadata.json"))["keras_version"].startswith("2.")


def load(
    path: str | os.PathLike, custom_objects: Mapping[str, Callable]
) -> tuple[keras.Model, old_exports.OldExport | None]:
    """Returns the model. Of one that fedlean exported: the trained part, and what lay around it."""
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is an HDF5 file, as Keras 2.12 and earlier wrote. Copy it to old.h5, and run "
            "keras.saving.load_model('old.h5', compile=False).save('new.keras')."
        )
    with zipfile.ZipFile(path) as archive:
        saved, weights = json.loads(archive.read("config.json")), archive.read("model.weights.h5")
    trained, converter = old_exports.trained_part(saved), Converter(custom_objects)
    try:
        model = converter.built(trained or saved)
        with h5py.File(io.BytesIO(weights)) as file:
            restore(model, file[old_exports.WEIGHTS] if trained else file, converter.saved_order)
        return (model.layers[0], old_exports.described(saved)) if trained else (model, None)
    except Exception as error:
        reason = str(error) if isinstance(error, UserError) else cause(error)
        raise UserError(
            f"{path} is a Keras 2 model that cannot be converted ({reason}). Build the model in "
            "Keras 3, and give its set_weights the arrays of get_weights under Keras 2."
        ) from error


def compile_config(saved: Config, path: str) -> Config:
    """Returns a file's `compile_config`, with its losses as Keras 3 names them."""
    if "tensorflow_privacy" in json.dumps(saved.get("optimizer")):
        raise UserError(
            f"{path} is compiled with an optimizer of TensorFlow Privacy, which a federated round "
            "cannot run, so no noise would be added. Compile it with a plain one, and give --dp."
        )

    def renamed(part: Config) -> Config:
        if part.get("reduction") == "auto":
            part["reduction"] = "sum_over_batch_size"
        return {name: value for name, value in part.items() if name != "fn"}

    return json.loads(json.dumps(saved), object_hook=renamed)
