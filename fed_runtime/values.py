"""Converts between users' Python values and the flat leaves of their TFF types."""

import collections
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf, tff

VARIANT = tf.TensorSpec([], tf.variant)
_MIN_ALIGNED_BYTES = 1 << 16
_ALIGNMENT = 64  # TensorFlow copies an array that is not aligned so.
# Large read-only arguments, by the address of their memory, which a result may still have.
_read_only: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def leaf_types(type_: tff.Type) -> list[tff.Type]:
    """Returns the tensor and sequence types within a type, whatever their placement."""
    if isinstance(type_, tff.StructType):
        return [leaf for part in type_ for leaf in leaf_types(part)]
    return leaf_types(type_.member) if isinstance(type_, tff.FederatedType) else [type_]


def leaf_specs(type_: tff.Type) -> list[tf.TensorSpec]:
    """Returns a spec for each leaf; a sequence is a scalar handle."""
    is_tensor = lambda leaf: isinstance(leaf, tff.TensorType)
    spec = lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype)
    return [spec(leaf) if is_tensor(leaf) else VARIANT for leaf in leaf_types(type_)]


def at_each_client(type_: tff.Type) -> bool:
    """Tells whether a value of this type is a list with an entry for each client."""
    return isinstance(type_, tff.FederatedType) and not type_.all_equal


def fields(value: Any, type_: tff.StructType, names: list[str | None]) -> Any:
    """Returns a container's entries in the order of the type, whose field names are `names`."""
    if isinstance(value, tff.structure.Struct) and dir(value):
        value = dict(tff.structure.to_elements(value)) if len(dir(value)) == len(value) else value
    elif hasattr(value, "_asdict"):
        value = value._asdict() if set(value._fields) == set(names) else tuple(value)
    elif attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    elif isinstance(value, tf.SparseTensor | tf.RaggedTensor) and all(names):
        value = {name: getattr(value, name or "") for name in names}
    if isinstance(value, Mapping):
        if set(value) == set(names):
            return [value[name] for name in names]
        if not any(names) and len(value) == len(names):
            return list(value.values())
    elif isinstance(value, tuple | list | tff.structure.Struct) and len(value) == len(names):
        return value
    found = tf.nest.map_structure(lambda leaf: type(leaf).__name__, value)
    raise UserError(f"Expected a structure of the type {type_}; found {str(found)[:200]}.")


def flattener(type_: tff.Type) -> Callable[[Any], list[Any]]:
    """Returns a function from a value to its leaves. A value at each client is one leaf."""
    if isinstance(type_, tff.FederatedType) and type_.all_equal:
        return flattener(type_.member)
    if not isinstance(type_, tff.StructType):
        return lambda value: [value]
    names = [name for name, _ in tff.structure.iter_elements(type_)]
    parts = [flattener(part) for part in type_]

    def flatten(value: Any) -> list[Any]:
        if type(value) is not tuple or len(value) != len(names):
            value = fields(value, type_, names)
        return [leaf for part, entry in zip(parts, value) for leaf in part(entry)]

    return flatten


def check_cast(array: np.ndarray, dtype: tf.DType) -> None:
    """Refuses a conversion that would change more than a float's precision."""
    if dtype == tf.string:
        fits = array.dtype.kind in "OSU"
    elif dtype.is_integer and array.dtype.kind in "iu":
        fits = not array.size or (dtype.min <= array.min() and array.max() <= dtype.max)
    else:
        fits = np.can_cast(array.dtype, dtype.as_numpy_dtype, "same_kind")
    if array.size and not fits:
        raise UserError(f"Expected {dtype.name} values; found {array.dtype} ones that do not fit.")


def to_array(value: Any, spec: tf.TensorSpec) -> np.ndarray:
    """Returns a tensor-like value as an array that fits the spec."""
    is_text = spec.dtype == tf.string and not isinstance(value, np.ndarray | tf.Tensor)
    array = np.asarray(value, object if is_text else None)
    if array.dtype != spec.dtype.as_numpy_dtype:
        check_cast(array, spec.dtype)
        array = array.astype(spec.dtype.as_numpy_dtype)
    is_exact = spec.shape.rank is not None and tuple(spec.shape) == array.shape  # Far quicker.
    if not (is_exact or spec.shape.is_compatible_with(array.shape)):
        raise UserError(f"Expected the shape {spec.shape}; found {array.shape}.")
    return array


def aligned_array(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Returns an uninitialized array whose memory a tensor can share."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    """Returns a copy whose memory a tensor can share."""
    copy = aligned_array(array.shape, array.dtype)
    copy[...] = array
    return copy


def to_tensor(value: Any) -> tf.Tensor:
    """Returns a dataset's handle, or an array as a tensor, in the same memory if it is aligned."""
    if isinstance(value, tf.Tensor):
        return value
    if isinstance(value, tf.data.Dataset):
        return tf.data.experimental.to_variant(value)
    is_large = isinstance(value, np.ndarray) and value.nbytes >= _MIN_ALIGNED_BYTES
    if is_large and value.flags.c_contiguous and not value.flags.writeable:
        _read_only[value.ctypes.data] = value
    return private.EagerTensor(value, device="/job:localhost/replica:0/task:0/device:CPU:0")


def nested(type_: tff.Type, leaves: Iterator[Any]) -> Any:
    """Returns leaves as nested tuples in the shape of the type."""
    if isinstance(type_, tff.StructType):
        return tuple(nested(part, leaves) for part in type_)
    return nested(type_.member, leaves) if isinstance(type_, tff.FederatedType) else next(leaves)


def flat(value: Any) -> list[Any]:
    """Returns the leaves of plain nested tuples."""
    return [leaf for part in value for leaf in flat(part)] if type(value) is tuple else [value]


def python_builder(type_: tff.Type) -> Callable[[Iterator[Any]], Any]:
    """Returns a function from leaves to a result in the containers that TFF gives.

    A value at each client takes a range of the clients, and then a list for each of its leaves.
    """
    if isinstance(type_, tff.StructType):
        parts, container = [python_builder(part) for part in type_], _container(type_)
        return lambda leaves: container([part(leaves) for part in parts])
    if isinstance(type_, tff.FederatedType):
        member, count = python_builder(type_.member), len(leaf_types(type_))

        def at_clients(leaves: Iterator[Any]) -> list[Any]:
            clients, *columns = itertools.islice(leaves, 1 + count)
            return [member(column[i] for column in columns) for i in clients]

        return member if type_.all_equal else at_clients
    if isinstance(type_, tff.SequenceType):
        structure = private.type_to_tf_structure(type_.element)
        return lambda leaves: tf.data.experimental.from_variant(next(leaves), structure)
    return lambda leaves: _copied(leaf) if isinstance(leaf := next(leaves), tf.Tensor) else leaf


def _copied(tensor: tf.Tensor) -> Any:
    """Returns a tensor's values. Large ones are aligned, so that they come back without a copy.

    A large read-only argument that was only handed through is returned itself.
    """
    if (
        tensor.dtype == tf.string
        or (view := private.array_view(tensor)).nbytes < _MIN_ALIGNED_BYTES
    ):
        return tensor.numpy()
    given = _read_only.get(view.ctypes.data)
    is_same = given is not None and (given.shape, given.dtype) == (view.shape, view.dtype)
    return given if is_same else aligned_copy(view)


def _container(type_: tff.StructType) -> Callable[[list[Any]], Any]:
    """Returns a function that builds a struct's Python container; TFF's slow one if rare."""
    names = [name for name, _ in tff.structure.iter_elements(type_)]

    def by_tff(parts: list[Any]) -> Any:
        return tff.types.type_to_py_container(tff.structure.Struct(zip(names, parts)), type_)

    kind = type_.python_container or (collections.OrderedDict if any(names) else tuple)
    if kind in (tuple, list) and not any(names):
        return kind
    if kind in (dict, collections.OrderedDict) and all(names):
        return lambda parts: kind(zip(names, parts))
    if (hasattr(kind, "_fields") or attrs.has(kind)) and all(names):
        return lambda parts: kind(**dict(zip(names, parts)))
    return by_tff
