"""Checks a computation's argument, and sorts its leaves into shared tensors and client columns."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_runtime import values
from fed_runtime.batches import Batched
from fed_runtime.execution import datasets
from fed_runtime.execution.columns import Column, Form, ListForm, PackedForm, StackedForm
from fed_runtime.ir.elements import Element


class ArgumentReader:
    """Reads arguments of one type."""

    def __init__(self, type_: tff.Type) -> None:
        self._flatten = values.flattener(type_)
        self._parts = [self._part_reader(part) for part in _parts(type_)]

    def __call__(self, arg: Any) -> tuple[list[tf.Tensor | Column], int | None]:
        """Returns the leaves, and the number of clients if the argument tells it."""
        leaves: list[Any] = []
        counts = set()
        for read, value in zip(self._parts, self._flatten(arg)):
            found, count = read(value)
            leaves += found
            counts |= set() if count is None else {count}
        if len(counts) > 1:
            raise UserError(f"The arguments disagree on the number of clients: {sorted(counts)}.")
        return leaves, counts.pop() if counts else None

    def _part_reader(self, type_: tff.Type) -> Callable[[Any], tuple[list[Any], int | None]]:
        if isinstance(type_, tff.SequenceType):
            sequences = _Sequences(type_)
            return lambda value: ([values.to_tensor(sequences.dataset(value))], None)
        if isinstance(type_, tff.TensorType):
            spec = values.leaf_specs(type_)[0]
            return lambda value: ([values.to_tensor(values.to_array(value, spec))], None)
        if not values.at_each_client(type_):
            raise UserError(f"An argument cannot have the type {type_}.")
        flatten = values.flattener(type_.member)
        readers = [_column_reader(leaf) for leaf in values.leaf_types(type_)]

        def read(clients: Any) -> tuple[list[Any], int]:
            if not isinstance(clients, list | tuple | np.ndarray):
                raise UserError(
                    f"A value of the type {type_} is a list with an entry for each client; "
                    f"found a {type(clients).__name__}."
                )
            if not isinstance(type_.member, tff.StructType):
                return [readers[0](list(clients))], len(clients)
            rows = _for_each(flatten, clients)
            return [read([row[i] for row in rows]) for i, read in enumerate(readers)], len(rows)

        return read


def _parts(type_: tff.Type) -> list[tff.Type]:
    if isinstance(type_, tff.StructType):
        return [leaf for part in type_ for leaf in _parts(part)]
    return (
        _parts(type_.member)
        if isinstance(type_, tff.FederatedType) and type_.all_equal
        else [type_]
    )


def _for_each(convert: Callable[[Any], Any], clients: Any) -> list[Any]:
    done: list[Any] = []
    try:
        for client in clients:
            done.append(convert(client))
    except UserError as error:
        raise UserError(f"Client {len(done)} of the cohort: {error}") from None
    return done


def _column_reader(type_: tff.Type) -> Callable[[list[Any]], Column]:
    if isinstance(type_, tff.SequenceType):
        return _Sequences(type_).column
    spec = values.leaf_specs(type_)[0]
    form: Form = StackedForm(spec) if spec.shape.is_fully_defined() else ListForm(spec)
    return lambda clients: Column(form, _for_each(lambda v: values.to_array(v, spec), clients))


class _Sequences:
    """Reads sequences of one type: as packed batches where all allow it, else as datasets."""

    def __init__(self, type_: tff.SequenceType) -> None:
        self._type = type_
        self._element = element = Element.of_type(type_.element)
        has_rows = lambda spec: spec.shape.rank and spec.shape[1:].is_fully_defined()
        self._packable = bool(element.specs) and all(map(has_rows, element.specs))
        self._is_flat_tuple = element.structure == tuple(element.specs)
        if self._packable:
            self._rows = [
                (tuple(s.shape[1:]), np.dtype(s.dtype.as_numpy_dtype)) for s in element.specs
            ]
            self._fixed_sizes = {spec.shape[0] for spec in element.specs} - {None}

    def column(self, clients: list[Any]) -> Column:
        if self._packable and None not in (packed := _for_each(self._packed, clients)):
            return Column(PackedForm(tuple(self._element.specs), self._element), packed)
        return Column(ListForm(values.VARIANT), _for_each(self.dataset, clients))

    def dataset(self, value: Any) -> tf.data.Dataset:
        if isinstance(value, tf.data.Dataset):
            found = tf.nest.flatten(value.element_spec)
            wanted = tf.nest.flatten(self._element.structure)
            self._element.flatten(value.element_spec)
            if len(found) != len(wanted) or not all(
                map(tf.TensorSpec.is_compatible_with, wanted, found)
            ):
                raise UserError(f"Expected elements of {self._type}; found {value.element_spec}.")
            return datasets.from_the_start(value)
        elements = [self._element.pack(leaves) for leaves in self._elements(value)]
        return private.make_data_set_from_elements(None, elements, self._type.element)

    def _elements(self, value: Any) -> list[list[np.ndarray]]:
        if not isinstance(value, list | tuple | Batched):
            raise UserError(
                f"A sequence is a tf.data.Dataset, a list of batches or "
                f"fed_runtime.batched(arrays, batch_size); found a {type(value).__name__}."
            )
        flatten, specs = self._element.flatten, self._element.specs
        return [list(map(values.to_array, flatten(element), specs)) for element in value]

    def _packed(self, value: Any) -> Batched | None:
        """Returns batches whose leaves are checked and in the type's order, if they have rows."""
        if type(value) is Batched and self._fits_as_it_is(value.arrays):
            return value
        if isinstance(value, tf.data.Dataset):
            value = datasets.sliced_batches(value)
            if value is None:
                return None
        elif not isinstance(value, Batched):
            return self._joined(self._elements(value))
        leaves = [np.asarray(leaf) for leaf in self._element.flatten(value.arrays)]
        for leaf, (shape, dtype), spec in zip(leaves, self._rows, self._element.specs):
            if leaf.shape[1:] != shape:
                if len(leaf):
                    raise UserError(
                        f"Expected batches of the shape {spec.shape}; found {leaf.shape}."
                    )
                return self._joined([])
            if leaf.dtype != dtype:
                values.check_cast(leaf, spec.dtype)
        if self._fixed_sizes and set(np.diff(value.bounds)) - self._fixed_sizes:
            raise UserError(
                f"Expected batches of exactly {min(self._fixed_sizes)} rows. Declare the batch "
                f"size as None to allow others."
            )
        return Batched(None, leaves, value.bounds, value.rows, value.batch_size)

    def _fits_as_it_is(self, arrays: Any) -> bool:
        """Recognizes the usual client, a tuple of the right arrays, in a fraction of the time."""
        if not self._is_flat_tuple or type(arrays) is not tuple or self._fixed_sizes:
            return False
        return [type(a) is np.ndarray and (a.shape[1:], a.dtype) for a in arrays] == self._rows

    def _joined(self, batches: list[list[np.ndarray]]) -> Batched | None:
        if any(len(leaf) != len(batch[0]) for batch in batches for leaf in batch):
            return None
        empty = [np.empty((0, *shape), dtype) for shape, dtype in self._rows]
        bounds = (0, *np.cumsum([len(batch[0]) for batch in batches], dtype=int).tolist())
        leaves = [np.concatenate(parts) for parts in zip(empty, *batches)]
        is_regular = len(bounds) > 2 and bounds[1] == np.diff(bounds).max()
        return Batched(None, leaves, bounds, None, bounds[1] if is_regular else None)
