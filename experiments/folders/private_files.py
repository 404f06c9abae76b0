"""Labels a private run's files: the model with its ε, and all others as not private."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fed_core import epsilon

NOTICE = "Not private: the run's epsilon covers its exported model alone."
_MEMBER = "fedlean_privacy.json"  # In the model's zip archive, where Keras ignores it.
_FORMAT = 1


def is_private(flags: Mapping[str, Any]) -> bool:
    """Tells whether these are the flags of a private run."""
    return flags.get("dp") not in (None, "none")


def notice(flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns the entry that marks a JSON file; nothing for a run that claims no privacy."""
    return {"privacy": NOTICE} if is_private(flags) else {}


def column(flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns the column that marks a table as not private; nothing for a run without privacy."""
    return dict.fromkeys(notice(flags), "not private")


def write_guarantee(model: Path, guarantee: Mapping[str, Any]) -> None:
    """Adds the guarantee to a saved model."""
    content = {"format": _FORMAT} | {name: guarantee[name] for name in epsilon.COLUMNS}
    with zipfile.ZipFile(model, "a") as archive:
        archive.writestr(_MEMBER, json.dumps(content))


def has_guarantee(model: str) -> bool:
    """Tells whether `--model` names a file that a private run exported."""
    if not zipfile.is_zipfile(model):
        return False
    with zipfile.ZipFile(model) as archive:
        return _MEMBER in archive.namelist()
