"""Finds a user's function from its name, `module:function`."""

import functools
import hashlib
import importlib
import importlib.util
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
    module = name.rpartition(":")[0]
    path = Path(module).expanduser().resolve() if module.endswith(".py") else None
    if (folder := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return _from_file(path) if path else importlib.import_module(module)
    except Exception as error:
        raise UserError(f"Cannot import {name} ({type(error).__name__}: {error}).") from error


@functools.cache
def _from_file(path: Path) -> ModuleType:
    """Imports under a name of the path's own, as files in two folders may both be model.py."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
