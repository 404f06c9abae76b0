"""A run's exported model applied to new data."""

import csv
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.config import data_messages
from experiments.models import export, keras_files
from experiments.runs import forecasts
from fed_core import files, tables
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf
from fed_data import Options, lazy_images, new_data
from fed_data.encoders import Reading
from fed_data.phrases import key, listing
from fed_data.tables.new_rows import Inputs, NewRows, categories_by_column
from fed_data.tables.sheets import TrainingTable
from fed_data.windows import Window

_TABLE_BATCH, _ARRAY_BATCH, _PRETRAINED_BATCH = 2048, 256, 64
_MAX_PROBABILITIES = 100  # Past this many classes, only the predicted one's is written.
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?%?")


_log = logging.getLogger(__name__)


def load(path: Path, custom_objects: keras_files.CustomObjects) -> keras.Model:
    """Loads an exported model, given the user's own classes and functions that it has."""
    try:
        model = keras_files.load_model(path, custom_objects)
        export.recorded_meaning(model)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot load {path} ({cause(error)}). If it has layers of your own, give "
            "--custom_objects=file.py:Class. If it is damaged, remove it and repeat the run."
        ) from error
    return model


@data_messages.flag_names()
def read(
    model: keras.Model, data: new_data.Source, trained: Mapping[str, Any], given: Mapping[str, Any]
) -> NewRows:
    """Reads new rows. `trained` has the run's flags, and `given` those for this file's format."""
    meaning = export.recorded_meaning(model)
    roles = ("label_column", "client_column", "drop_columns", "categorical_columns")
    options: dict[str, Any] = {name: trained.get(name) for name in roles} | dict(given)
    options["legacy_reading"] = trained.get("legacy_reading")
    form = meaning["form"]
    if form.get("window"):
        options |= {"window": form["window"][0], "alike_clients": trained.get("alike_clients")}
    tokenizer = export.subwords(model)
    if not isinstance(model.input, dict):
        if len(model.output_shape) > 2 and not form.get("reconstructs"):
            raise UserError(
                "This model continues running text; it has no one prediction for a row."
            )
        if tokenizer and tokenizer.columns and not isinstance(data, np.ndarray):
            is_text = dict.fromkeys(tokenizer.columns, True)
            return _table(data, Inputs(is_text, {}, Reading()), options, trained, given)
        is_strings = tokenizer or model.input.dtype == "string"
        shape = None if is_strings else tuple(model.input.shape[1:])
        levels = form["picture_levels"] if form.get("from_pictures") else None
        return new_data.array(data, shape, Options(**options), picture_levels=levels)

    reading = Reading(**meaning.get("reading", {}))
    columns = export.columns(model).items()
    is_text = {column: model.input[name].dtype == "string" for name, column in columns}
    inputs = Inputs(is_text, categories_by_column(meaning["input"], is_text), reading)
    return _table(data, inputs, options, trained, given)


def _table(
    data: new_data.Source,
    inputs: Inputs,
    options: dict[str, Any],
    trained: Mapping[str, Any],
    given: Mapping[str, Any],
) -> NewRows:
    reading = inputs.reading
    options["missing"] = [*(trained.get("missing") or ()), *(given.get("missing") or ())]
    trained_on = TrainingTable(
        columns=[inputs.source(name)[0] for name in inputs.is_text],
        header=reading.header or trained.get("column_names") or (),
        decimal=trained.get("decimal") or ("," if reading.decimal_comma else None),
        encoding=trained.get("encoding"),
    )
    rows = new_data.table(data, inputs, Options(**options), trained_on)
    for name, unseen in rows.unseen.items():
        _log.warning(
            "Never seen in training, so read as missing, in %s: %s.", name, listing(unseen)
        )
    return rows


def predict(model: keras.Model, rows: NewRows) -> dict[str, np.ndarray]:
    """Returns the column `prediction`, and for classes those of their probabilities."""
    if window := export.recorded_meaning(model)["form"].get("window"):
        return forecasts.of_rows(lambda cut: _of_examples(model, cut), rows, Window(*window))
    return _of_examples(model, rows)


def _of_examples(model: keras.Model, rows: NewRows) -> dict[str, np.ndarray]:
    form = export.recorded_meaning(model)["form"]
    step = _TABLE_BATCH if isinstance(rows.inputs, dict) else _ARRAY_BATCH
    if keras_files.has_base(model):
        step = _PRETRAINED_BATCH
    elif form.get("from_pictures"):
        step = min(step, lazy_images.piece_rows(model.input))
    batches = []
    for start in range(0, len(rows.cells), step):
        batch = tf.nest.map_structure(lambda x, at=start: x[at : at + step], rows.inputs)
        batch = export.model_inputs(model, batch)
        outputs = model(batch, training=False).numpy()
        if form.get("reconstructs"):  # Each row's error, over the values that it has.
            errors = np.ma.array(np.subtract(outputs, batch, dtype=float), mask=np.isnan(batch))
            errors = errors.reshape(len(batch), -1)
            outputs = np.sqrt(np.square(errors).mean(1, keepdims=True).filled(0))
        batches.append(outputs)
    outputs = np.concatenate(batches)
    if not (finite := np.isfinite(outputs).all(1)).all():
        raise UserError(
            f"The model's output for row {rows.cells.index[finite.argmin()]} is not finite; look "
            "for a huge number in that row."
        )
    classes = export.recorded_meaning(model)["class"]
    if form.get("multilabel"):
        held = ["|".join(map(str, np.flatnonzero(row > 0.5))) for row in outputs]
        each = {f"probability_{label}": column for label, column in enumerate(outputs.T)}
        return {"prediction": np.array(held, object), **each}
    if not classes and outputs.shape[1] > 1:
        each = {f"prediction_{target}": column for target, column in enumerate(outputs.T)}
        return {
            "prediction": np.array(["|".join(map(str, row)) for row in outputs], object),
            **each,
        }
    if not classes:
        return {"prediction": outputs[:, 0]}
    result = {"prediction": np.array(classes, object)[outputs.argmax(1)]}
    if len(classes) > _MAX_PROBABILITIES:
        return result | {"probability": outputs.max(1)}
    return result | {f"probability_{name}": each for name, each in zip(classes, outputs.T)}


def write(path: Path, cells: pd.DataFrame, predicted: Mapping[str, np.ndarray]) -> None:
    """Writes the input's cells, and the predictions after them."""
    taken = set(map(key, predicted))
    names = [f"input_{name}" if key(name) in taken else name for name in map(str, cells)]
    columns = [each.to_numpy(object, na_value="") for _, each in cells.items()]
    with files.replacing(path) as partial, tables.open_csv(partial, "w") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, [*names, *predicted]))
        writer.writerows(map(_cell, row) for row in zip(*columns, *predicted.values()))


def _cell(value: Any) -> Any:
    """Escapes text that a spreadsheet would run, such as =1+1, but not a number such as -3.5."""
    return value if isinstance(value, str) and _NUMBER.fullmatch(value) else tables.cell(value)
