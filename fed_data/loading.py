"""The entry points: `load_dataset` for a dataset by name, and `load` for the user's own data."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_core.imports import tff
from fed_data import ambiguity, for_base
from fed_data.federate import federate
from fed_data.federated_data import FederatedData, TrainedRows
from fed_data.options import Options
from fed_data.phrases import as_text
from fed_data.raw_examples import Examples
from fed_data.readers import array_files, arrays, files, named_datasets
from fed_data.tables import sheets, table_examples

_WEIGHTS = "<weights>"  # No array of a source has this name.


def load_dataset(
    name: str,
    *,
    data_dir: Any = None,
    seed: int = 0,
    trained: Sequence[TrainedRows] = (),
    **options: Any,
) -> FederatedData:
    """Returns `digits`, `fashion_mnist`, `emnist`, `emnist_all`, `cifar100` or `shakespeare`.

    Files that `data_dir` lacks are downloaded into it. The other arguments are as for `load`.
    """
    settings = Options(**options)
    settings.refuse("group_column", because=f"on the dataset {name}")
    settings = dataclasses.replace(settings, group_column="none")  # As others score these datasets.
    found = for_base.examples(named_datasets.read(name, data_dir, settings), settings)
    data = federate(found, settings, seed, trained)
    return dataclasses.replace(data, setup_bytes=0)  # Its few constants come with the program.


def load(
    source: Any,
    *,
    test: Any = None,
    seed: int = 0,
    trained: Sequence[TrainedRows] = (),
    **options: Any,
) -> FederatedData:
    """Reads, splits, partitions and encodes the user's own data.

    Args:
        source: The path of a file or a folder; a DataFrame; arrays `(x, y)`, `(x, y, ids)`
            or `(x, y, ids, weights)`, in which all but x may be None, or x alone; a dict from
            client id to a DataFrame or to such arrays; or a TFF `ClientData`.
        test: A test set of the same kind. Without it, one is split off `source`.
        seed: Decides the split and the partition.
        trained: To go on training a model: the `FederatedData.trained` of each dataset that it was
            trained on. Those rows are kept out of the test and validation sets.
        **options: The fields of `Options`.
    """

    def read(settings: Options) -> FederatedData:
        found = for_base.examples(_examples(source, test, settings), settings)
        return federate(found, settings, seed, trained)

    return ambiguity.read_or_explain(read, Options(**options))


def _examples(source: Any, test: Any, settings: Options) -> Examples:
    if test is not None and _kind(test) != _kind(source):
        raise UserError(f"test must be of the source's kind, {_kind(source)}, not {_kind(test)}.")
    if _kind(source) == "a path":
        if "" in (source, test):
            raise UserError("The path of the data is empty; name a file or a folder.")
        try:
            held = None if test is None else Path(test).expanduser()
            return files.read(Path(source).expanduser(), held, settings)
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if _kind(source) == "DataFrames":
        settings.refuse("column_names", "encoding", "skip_rows", "sheet", because="on a DataFrame")
        train = _sheets("The DataFrame", source, settings)
        tested = [] if test is None else _sheets("The test DataFrame", test, settings)
        return table_examples.examples("The DataFrame", train, tested, settings)
    extra = [] if test is None else arrays.as_test(_parts("The test data", test))
    parts = _parts("The data", source)
    if not settings.weight_column and any(_WEIGHTS in part.fields for part in parts):
        settings = dataclasses.replace(settings, weight_column=_WEIGHTS)
    return arrays.examples("The data", parts + extra, settings)


def _kind(source: Any) -> str:
    if isinstance(source, str | os.PathLike):
        return "a path"
    members = source.values() if isinstance(source, Mapping) and source else [source]
    return "DataFrames" if all(isinstance(each, pd.DataFrame) for each in members) else "arrays"


def _sheets(name: str, source: Any, options: Options) -> list[sheets.Sheet]:
    decimal = options.decimal
    if isinstance(source, pd.DataFrame):
        return [sheets.Sheet(name, source, None, decimal)]
    return [sheets.Sheet(f"{name} {k!r}", v, as_text(k), decimal) for k, v in source.items()]


def _parts(name: str, source: Any) -> list[arrays.Part]:
    if isinstance(source, tff.simulation.datasets.ClientData):
        return array_files.client_data(name, source)
    clients = source if isinstance(source, Mapping) and source else {None: source}
    clients = {k: (rows,) if isinstance(rows, np.ndarray) else rows for k, rows in clients.items()}
    for rows in clients.values():
        if not (isinstance(rows, tuple) and 1 <= len(rows) <= 4):
            raise UserError(
                f"{name} must be a path, a DataFrame, a tuple (x, y) or (x, y, ids), a dict of "
                f"those by client, or a ClientData; found {type(rows).__name__}."
            )
    fields = lambda rows: {
        n: a for n, a in zip(("x", "y", "client", _WEIGHTS), rows) if a is not None
    }
    return [arrays.part(name, fields(rows), client) for client, rows in clients.items()]
