"""Finds a user's function from its name, `module:function`, and gives it its arguments."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from experiments.config import objects
from fed_core.errors import UserError, cause

_OPTION = re.compile(r"((?:\w+\.)?\w+)=(.+)")
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf"), "-inf": -float("inf")}


@dataclasses.dataclass(frozen=True)
class Plugin:
    """A user's function or part, as the value of a flag.

    Attributes:
        flag: The flag's name.
        value: `module:function`, a function or a class, or what one of those would return.
        options: All the run's `--option` values, of which it takes those that are meant for it.
    """

    flag: str
    value: Any
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"--{self.flag}={self.name}"

    @property
    def name(self) -> str:
        """`module:function`."""
        return self.value if isinstance(self.value, str) else objects.name_of(self.value)

    @property
    def function(self) -> Callable[..., Any]:
        """The function that returns the part."""
        if objects.is_built(part := self.value):
            return lambda: part
        return resolve(part) if isinstance(part, str) else part

    def parameters(self) -> list[str]:
        """Returns the function's parameters that can be given by name."""
        every = inspect.signature(self.function).parameters.values()
        return [p.name for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]

    def takes(self, option: str) -> bool:
        """Whether the option `NAME` or `FLAG.NAME` is meant for this function."""
        flag, _, name = option.rpartition(".")
        return flag == self.flag if flag else name in self.parameters()

    def bound(
        self, *, offered: Mapping[str, object] = {}, required: Mapping[str, object] = {}
    ) -> Callable[[], Any]:
        """Returns the function with all its arguments, or refuses one that they do not fit.

        Args:
            offered: Arguments that it is given if it has a parameter of their name.
            required: Arguments that it must take, as the user's flags would otherwise be ignored.
        """
        function, wanted = self.function, self.parameters()
        arguments = {key: value for key, value in offered.items() if key in wanted} | {**required}
        options = option_values(self.options)
        fixed = set(arguments)
        for option in sorted(filter(self.takes, options), key=len):  # FLAG.NAME overrides NAME.
            if (key := option.rpartition(".")[2]) in fixed:
                raise UserError(f"--option={option}: {self} is given {key} by the run; remove it.")
            arguments[key] = options[option]
        signature = inspect.signature(function)
        for key in arguments:
            try:
                signature.bind_partial(**{key: None})
            except TypeError:
                raise UserError(f"{self} must be a function with a parameter {key}.") from None
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise UserError(f"{self} is {error}. Give it as --option=NAME=VALUE.") from None
        return functools.partial(function, **arguments)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns any error in the block into a one-line `UserError` that names this plug-in."""
        try:
            yield
        except (UserError, AssertionError) as error:
            text = str(error) or cause(error)
            raise UserError(text if str(self) in text else f"{self}: {text}") from error
        except Exception as error:
            raise UserError(f"{self} cannot be built: {cause(error)}") from error


def canonical_options(texts: Iterable[str]) -> tuple[str, ...]:
    """Returns the last `NAME=VALUE` of each name, sorted, so that order makes no other run."""
    return tuple(f"{name}={text}" for name, text in sorted(dict(map(_pair, texts)).items()))


def option_values(texts: Iterable[str]) -> dict[str, Any]:
    """Returns the options by name. A value is a number or a Python literal, or else text."""
    return {name: _value(text) for name, text in map(_pair, texts)}


def _pair(text: str) -> tuple[str, str]:
    if not (match := _OPTION.fullmatch(text.strip())):
        raise UserError(
            f"--option needs a name and a value, as in --option=beta=0.9, not {text!r}."
        )
    return match[1], match[2]


def _value(text: str) -> object:
    try:
        return _WORDS[text.lower()] if text.lower() in _WORDS else ast.literal_eval(text)
    except (SyntaxError, TypeError, ValueError):
        return text


def check_options(options: Sequence[str], every: Sequence[Plugin]) -> None:
    """Refuses an option that none of a run's plug-ins takes."""
    for option in option_values(options):
        if not any(plugin.takes(option) for plugin in every):
            known = (f"{plugin} has {', '.join(plugin.parameters()) or 'none'}" for plugin in every)
            raise UserError(f"--option={option} is no plug-in's parameter: {'; '.join(known)}.")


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
    """Imports a file under a name unique to its path, since two files may both be model.py."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
