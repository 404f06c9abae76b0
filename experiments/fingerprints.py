"""Checksums of what things were built from, for caches and for what Python gives in memory.

Equal fingerprints mean equal behaviour. What cannot be taken apart is equal only to itself.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ParamSpec, TypeVar

import numpy as np
import pandas as pd
import xxhash

from experiments.config import plugins
from fed_core.compat import private
from fed_core.imports import keras
from fed_data import FederatedData

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_OWN_PACKAGES = ("block_replay", "compression", "experiments", "fed_", "simple_fedavg")


class Cache:
    """Keeps each function's latest result, so that a series of runs loads and compiles it once."""

    def __init__(self) -> None:
        self._latest: dict[Callable, tuple] = {}

    def call(
        self,
        function: Callable[_Parameters, _Result],
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> _Result:
        """Calls the function, unless its last arguments had the same fingerprint."""
        key = fingerprint((args, kwargs))
        if self._latest.get(function, [None])[0] != key:
            self._latest.pop(function, None)  # Frees the old result before the new one is made.
            self._latest[function] = key, function(*args, **kwargs), args, kwargs
        return self._latest[function][1]


def of_plugin(plugin: plugins.Plugin) -> str:
    """Returns the checksum of a plug-in's file, or of the plug-in itself if it is in no file."""
    if isinstance(plugin.value, str) or _is_importable(plugin.value):
        return plugins.digest(plugin.name)
    return fingerprint(plugin.value)


def fingerprint(value: object, within: tuple[int, ...] = ()) -> str:
    """Returns the checksum. `within` has the ids of the objects that hold this one."""
    if id(value) in within:
        return str(within.index(id(value)))
    if type(value) in (str, bytes, int, float, bool, type(None), type(...)):
        return xxhash.xxh3_64_hexdigest(value if type(value) is bytes else ascii([value]).encode())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = np.ascontiguousarray(value).ravel().view(np.uint8)
        return fingerprint((value.shape, value.dtype.str, xxhash.xxh3_64_hexdigest(content)))
    parts = (fingerprint(part, (*within, id(value))) for part in _parts(value))
    return fingerprint(f"{type(value).__qualname__}({','.join(parts)})")


def _parts(value: object) -> Iterator[object]:
    """Yields all that decides how a value behaves."""
    if isinstance(value, types.ModuleType):
        yield value.__name__, _source_digest(value.__name__)
    elif _is_importable(value):
        yield value.__module__, value.__qualname__, _source_digest(value.__module__)  # type: ignore
    elif isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        used = {name: value.__globals__.get(name) for name in _names(value.__code__)}
        yield value.__code__, value.__defaults__, value.__kwdefaults__, cells, used
    elif isinstance(value, types.CodeType):
        yield value.co_code, value.co_consts, value.co_names, value.co_varnames
    elif isinstance(value, type):
        own = {n: each for n, each in vars(value).items() if callable(each) or n[0] != "_"}
        yield value.__name__, value.__bases__, dict(sorted(own.items()))
    elif isinstance(value, property | staticmethod | classmethod):
        yield value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, Mapping | list | tuple):
        yield from value.items() if isinstance(value, Mapping) else value
    elif isinstance(value, set | frozenset):
        yield from sorted(map(fingerprint, value))
    else:
        yield from _parts_of_object(value)


def _parts_of_object(value: object) -> Iterator[object]:
    if isinstance(value, FederatedData):
        yield value.digest, value.kind, value.window, value.reconstructs, value.picture_levels
    elif isinstance(value, pd.DataFrame):
        columns = [(str(name), str(dtype)) for name, dtype in value.dtypes.items()]
        yield columns, pd.util.hash_pandas_object(value, index=False).to_numpy()
    elif isinstance(value, keras.Layer):  # Keras numbers its names anew in each process.
        layers = (each for each in private.layers_of(value) if not isinstance(each, keras.Model))
        yield [(type(each), each.get_config() | {"name": None}) for each in layers]
        yield type(value), value.get_weights(), getattr(value, "loss", None)
    elif isinstance(value, keras.losses.Loss):
        yield type(value), vars(value) | {"name": None}
    else:
        try:
            yield value.__reduce_ex__(4)
        except (TypeError, ValueError, NotImplementedError):  # It is opaque even to pickle.
            yield id(value)


def _is_importable(value: object) -> bool:
    is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    return is_named and module != "__main__" and module in sys.modules and "<" not in name


def _names(code: types.CodeType) -> list[str]:
    inner = (name for each in code.co_consts if inspect.iscode(each) for name in _names(each))
    return [*code.co_names, *inner]


@functools.cache
def _source_digest(module: str) -> str:
    """Returns the checksum of a user's own file. An upgrade of a package changes no run."""
    file = getattr(sys.modules.get(module), "__file__", None)
    installed = file and any(map(Path(file).is_relative_to, (sys.prefix, sys.base_prefix)))
    is_own = file and not installed and not module.startswith(_OWN_PACKAGES)
    return plugins.file_digest(str(file)) if is_own else ""
