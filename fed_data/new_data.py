"""Reads the data that an exported model is to predict, with the readers that training uses."""

import dataclasses
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data import ambiguity, new_pictures
from fed_data.images import layouts
from fed_data.images.decoding import Levels
from fed_data.options import Options
from fed_data.phrases import listing
from fed_data.readers import arrays, files
from fed_data.tables import new_rows
from fed_data.tables.new_rows import Inputs, NewRows
from fed_data.tables.sheets import Sheet, TrainingTable

Source: TypeAlias = Path | pd.DataFrame | np.ndarray


def table(source: Source, inputs: Inputs, options: Options, trained_on: TrainingTable) -> NewRows:
    """Returns the rows for a model that takes columns by name."""

    def read(options: Options) -> NewRows:
        found, notes = _read(source, options, trained_on)
        if options.window and not isinstance(found[0], Sheet):
            found = [each._replace(fields=arrays.as_columns(each.fields)) for each in found]
            options = dataclasses.replace(options, client_column=_client_array(found[0], options))
        sheets = [each if isinstance(each, Sheet) else _as_sheet(each) for each in found]
        rows = new_rows.read(sheets, inputs, options)
        return rows._replace(notes=rows.notes + notes)

    try:
        return ambiguity.read_or_explain(read, options)
    except UserError:
        found = layouts.scan(source) if isinstance(source, Path) and source.exists() else None
        if found and len(found.pictures) > len(found.others):
            columns = listing(trained_on.columns)
            raise UserError(
                f"{source} has pictures; the model takes a table with {columns}."
            ) from None
        raise


def array(
    source: Source,
    shape: tuple[int, ...] | None,
    options: Options,
    *,
    picture_levels: Levels | None = None,
) -> NewRows:
    """Returns the rows for a model that takes examples of this shape, or with no shape, strings.

    A model that was trained on files of pictures takes those too, decoded to `picture_levels`.
    """
    unused = ("column_names", "missing", "decimal", "encoding", "skip_rows", "date_order")
    path = source if isinstance(source, Path) else "the data"
    levels = picture_levels if isinstance(path, Path) else None
    if shape and levels and (rows := new_pictures.read(Path(path), shape, levels)):
        options.refuse(*unused, "sheet", because=f"on {path}, which has pictures")
        return rows
    found, notes = _read(source, options, TrainingTable(()))
    wanted = "strings" if shape is None else f"examples of shape {shape}"
    if isinstance(found[0], Sheet):
        raise UserError(f"The model takes an array of {wanted}; save {path} as .npz.")
    options.refuse(*unused, because=f"on {path}, which has arrays")
    if shape and picture_levels and any(part.picture_shape for part in found):
        named = pd.concat(_as_sheet(part).frame for part in found)
        pictures = new_pictures.Pictures(named["x"].tolist(), shape, picture_levels)
        return NewRows(pictures, named, notes, {})
    examples, cells = [], []
    for part in (part for part in found if len(next(iter(part.fields.values())))):
        others = (options.label_column, options.client_column, *options.drop_columns)
        names = [name for name, each in part.fields.items() if _fits(each, shape)]
        names = ["x"] if "x" in names else [name for name in names if name not in others]
        if len(names) != 1:
            has = listing(f"{name} {each.shape}" for name, each in part.fields.items())
            raise UserError(f"{part.name} needs an array 'x' of {wanted}; it has {has}.")
        x = part.fields[names[0]]
        examples.append(x.astype(object) if shape is None else x.reshape(len(x), *shape))
        cells.append(_as_sheet(part).frame)
    if not examples:
        raise UserError(f"{path} has no rows to predict.")
    return NewRows(np.concatenate(examples), pd.concat(cells), notes, {})


def _client_array(part: arrays.Part, options: Options) -> str:
    """Returns the name of the column of client ids in the result of `_as_sheet`."""
    named = [name for name in arrays.CLIENT_NAMES if name in part.fields]
    return options.client_column or [*named, "client"][0]


def _read(source: Source, options: Options, trained_on: TrainingTable) -> tuple[list, list[str]]:
    if isinstance(source, pd.DataFrame):
        options.refuse("column_names", "encoding", "skip_rows", "sheet", because="on a DataFrame")
        return [Sheet("The DataFrame", source, None, options.decimal or trained_on.decimal)], []
    if isinstance(source, np.ndarray):
        return [arrays.part("The array", {"x": source}, None)], []
    found, strays = files.read_all(source, options, trained_on)
    return found, [f"Not read: {listing(strays)}."] if strays else []


def _fits(values: np.ndarray, shape: tuple[int, ...] | None) -> bool:
    """Whether an array holds examples of this shape, up to flattening and axes of length 1."""
    if shape is None or values.dtype.kind in "OU":
        return shape is None and values.dtype.kind in "OU" and values.ndim == 1
    ours, theirs = ([size for size in each if size != 1] for each in (values.shape[1:], shape))
    return ours == theirs or (1 in (len(ours), len(theirs)) and np.prod(ours) == np.prod(theirs))


def _as_sheet(part: arrays.Part) -> Sheet:
    """Returns the arrays that have one value a row."""
    columns = {name: each.ravel() for name, each in part.fields.items() if each.size == len(each)}
    if part.owners is not None:
        columns = {"client": part.owners} | columns
    return Sheet(part.name, pd.DataFrame(columns, range(len(next(iter(part.fields.values()))))))
