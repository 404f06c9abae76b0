"""Loads a run's data, with no held-out row that its starting model was trained on.

A run's model.keras records those rows, in one more member of its zip archive, which Keras ignores.
"""

import dataclasses
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fed_data
from experiments.config import data_messages, fields, settings
from experiments.config.data_options import DataOptions
from experiments.config.settings import Settings
from experiments.folders import run_folder
from fed_core.errors import UserError
from fed_data.federated_data import TrainedRows
from fed_data.preprocessing import sum_order

_MEMBER = "fedlean_trained_rows.json"
_FORMAT = 1


def of(given: Settings) -> dict[str, Any]:
    """Returns the options that choose the data."""
    return {name: getattr(given, name) for name in fields.declared(DataOptions)}


@data_messages.flag_names()
def load(
    source: Mapping[str, Any], seed: int, trained: Sequence[TrainedRows] = (), shards: int = 0
) -> fed_data.FederatedData:
    """Reads the data. `trained` is as for `fed_data.load`, and `shards` as for `sum_order`."""
    options = {**source, "seed": seed, "trained": trained}
    name, folder, data, test = map(options.pop, ("dataset", "data_dir", "data", "test_data"))
    with sum_order.in_shards(shards):
        if name:
            found = fed_data.load_dataset(name, data_dir=folder, **options)
        else:
            found = fed_data.load(data, test=test, **options)
    return dataclasses.replace(found, description=data_messages.with_flag_names(found.description))


def record_trained_rows(model: Path, records: Sequence[TrainedRows]) -> None:
    """Adds the records to a saved model."""
    content = {"format": _FORMAT, "sources": [each._asdict() for each in dict.fromkeys(records)]}
    with zipfile.ZipFile(model, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MEMBER, json.dumps(content))


def trained_rows(model: str, source: Mapping[str, Any]) -> tuple[TrainedRows, ...]:
    """Returns the records of a .keras file, if a run made it."""
    try:
        with zipfile.ZipFile(model) as archive:
            content = json.loads(archive.read(_MEMBER))
    except KeyError:
        return _from_run_folder(Path(model), source)
    except (OSError, zipfile.BadZipFile):  # Loading the model will name the fault.
        return ()
    if content["format"] > _FORMAT:
        raise UserError(f"{model} comes from a newer release of fedlean; upgrade to read it.")
    return tuple(TrainedRows(**record) for record in content["sources"])


def _from_run_folder(model: Path, source: Mapping[str, Any]) -> tuple[TrainedRows, ...]:
    """Rebuilds the record for a model that has none, by repeating its run's split of the data."""
    if not (saved := run_folder.read_manifest(model.resolve().parent)):
        return ()
    then = of(settings.recorded(saved["flags"]))
    then |= {name: source[name] for name in ("dataset", "data_dir", "data")}
    # Its own test set, if it had one, may not be given now; and one that is given now was not then.
    if then["test_data"] and source["test_data"] is not None:
        then["test_data"] = source["test_data"]
    try:
        data = load(then, saved["flags"]["random_seed"])
    except UserError:
        return ()
    return (data.trained,) if data.digest == saved["digests"]["data"] else ()
