"""Finds a user's function from its name, `module:function`."""

import hashlib
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from fed_core.errors import UserError


def resolve(name: str) -> Callable[..., Any]:
    """Returns the function. Its module is installed or in the working directory, or a .py path."""
    module, attribute = _module(name), name.rpartition(":")[2]
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UserError(f"{name}: {module.__file__} has no function {attribute!r}.")
    return function


def digest(name: str) -> str:
    """Returns a hash of the file that the function is taken from."""
    return file_digest(_module(name).__file__ or os.devnull)


def file_digest(path: str) -> str:
    """Returns a hash of a file's content."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _module(name: str) -> ModuleType:
    module, folder = name.rpartition(":")[0], Path.cwd()
    if module.endswith(".py"):
        module, folder = Path(module).stem, Path(module).expanduser().resolve().parent
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise UserError(f"Cannot import {name} ({type(error).__name__}: {error}).") from error
