"""The types of what Python may give in place of a path or a name, without importing them."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from keras import Model
    from keras.losses import Loss
    from pandas import DataFrame
    from tensorflow_federated.aggregators import AggregationFactory
    from tensorflow_federated.learning.optimizers import Optimizer

    from compression import Codec
    from simple_fedavg import ClientRule

    Data: TypeAlias = DataFrame | tuple | Mapping  # As `fed_data.load` takes it.
else:
    AggregationFactory = ClientRule = Codec = Data = DataFrame = Loss = Model = Optimizer = object

Path: TypeAlias = str | os.PathLike
Function: TypeAlias = Callable[..., object]

__all__ = ["AggregationFactory", "ClientRule", "Codec", "DataFrame", "Loss", "Model", "Optimizer"]


def is_object(value: object) -> bool:
    """Tells whether an option's value is a thing in memory, which no flag could give."""
    return not (value is None or type(value) in (str, bool, int, float) or _are_texts(value))


def is_built(value: object) -> bool:
    """Tells whether a plug-in is the part itself, and not a function or a class that makes it."""
    makes = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    return is_object(value) and not makes


def name_of(value: object) -> str:
    """Returns `module:name` of a function or a class; of anything else, that of its class."""
    value = value.func if isinstance(value, functools.partial) else value
    named = type(value) if is_built(value) else value
    return f"{named.__module__}:{getattr(named, '__qualname__', '')}"


def _are_texts(value: object) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(each, str) for each in value)
