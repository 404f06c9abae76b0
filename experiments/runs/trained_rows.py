"""The rows that a run's model.keras was trained on, so that no later run is tested on them.

They are one more member of the file's zip archive, which Keras ignores.
"""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

from experiments.config import data_flags
from experiments.config.train_flags import Settings
from experiments.folders import run_folder
from fed_core.errors import UserError
from fed_data.federated_data import TrainedRows

_MEMBER = "fedlean_trained_rows.json"
_FORMAT = 1


def write(model: Path, records: Sequence[TrainedRows]) -> None:
    """Adds the records to a saved model."""
    content = {"format": _FORMAT, "sources": [each._asdict() for each in dict.fromkeys(records)]}
    with zipfile.ZipFile(model, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(_MEMBER, json.dumps(content))


def read(settings: Settings) -> tuple[TrainedRows, ...]:
    """Returns the records of `--model`, if a run made it."""
    path = Path(settings.model or "")
    if path.suffix != ".keras":
        return ()
    try:
        with zipfile.ZipFile(path) as archive:
            content = json.loads(archive.read(_MEMBER))
    except KeyError:
        return _from_run_folder(path, settings)
    except (OSError, zipfile.BadZipFile):  # Loading the model will name the fault.
        return ()
    if content["format"] > _FORMAT:
        raise UserError(f"{path} comes from a newer release of fedlean; upgrade to read it.")
    return tuple(TrainedRows(**record) for record in content["sources"])


def _from_run_folder(model: Path, settings: Settings) -> tuple[TrainedRows, ...]:
    """Rebuilds the record for a model of release 0.1.0, by repeating its run's data split."""
    saved = run_folder.read_manifest(model.resolve().parent)
    if not saved:
        return ()
    flags, names = saved["flags"], dataclasses.asdict(settings.source.options)
    source = settings.with_values({name: flags[name] for name in names}).source
    # Its own test set, if it had one, may not be given now; and one that is given now was not then.
    had_test = flags["test_data"] and (source.test_data or flags["test_data"])
    try:
        data = data_flags.load(
            dataclasses.replace(source, test_data=had_test), flags["random_seed"]
        )
    except UserError:
        return ()
    return (data.trained,) if data.digest == saved["digests"]["data"] else ()
