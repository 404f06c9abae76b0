"""What is known of each value when every batch is padded to the same number of rows.

Write B for that number, and n for the rows that a batch really has. An axis whose length follows n
is padded. It consists of equal blocks, and the first n/B of each block is real.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class Array:
    """A tensor on the device. `padded` has the number of blocks of each padded axis."""

    dtype: tf.DType
    shape: tuple[int, ...]
    padded: Mapping[int, int] = dataclasses.field(default_factory=dict)

    def shape_with(self, rows: int, batch_rows: int) -> tuple[int, ...]:
        """Returns its shape without padding, for a batch of `rows` rows."""
        return tuple(
            size // batch_rows * rows if axis in self.padded else size
            for axis, size in enumerate(self.shape)
        )

    @property
    def num_bytes(self) -> int:
        """Its size, with the padding."""
        return int(np.prod(self.shape)) * self.dtype.size


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A small value, such as a shape, that depends on nothing but n.

    Attributes:
        values: The one value if n does not matter; else one for each n from 1 to B + 1.
    """

    dtype: tf.DType
    values: Sequence[np.ndarray]

    @classmethod
    def of(cls, dtype: tf.DType, values: Sequence[np.ndarray]) -> "Known":
        """Returns the fact of a value for each n, which may all be the same."""
        same = all(np.array_equal(value, values[0]) for value in values[1:])
        return cls(dtype, values[:1] if same else values)

    @property
    def is_constant(self) -> bool:
        """Whether n does not matter."""
        return len(self.values) == 1

    @property
    def key(self) -> tuple:
        """A hashable value that is equal for equal facts."""
        return self.dtype, tuple((value.shape, value.tobytes()) for value in self.values)

    def at(self, rows: int) -> np.ndarray:
        """Returns the value for a batch of `rows` rows."""
        return self.values[0 if self.is_constant else rows - 1]


@dataclasses.dataclass(eq=False)
class TensorList:
    """A TensorList, which becomes one tensor with room for `capacity` items.

    Attributes:
        grows: Whether items are pushed and popped. Otherwise its length is its capacity. If no
            limit was declared, the capacity is 0 until a loop gives it one.
        item: What is known of its items, once the first has been written.
    """

    capacity: int
    grows: bool
    item: "Array | Known | None" = None


@dataclasses.dataclass(frozen=True)
class Refusal:
    """A value that XLA cannot compute, and why."""

    reason: str


Fact = Array | Known | TensorList | Refusal


def as_array(fact: Fact) -> Array | Refusal:
    """Returns what is known of a value once it is a tensor on the device."""
    if isinstance(fact, TensorList):
        return Refusal("it uses a TensorList as a tensor")
    if not isinstance(fact, Known):
        return fact
    if len({value.shape for value in fact.values}) > 1:
        return Refusal("a shape depends on the batch's size in more than its length")
    return Array(fact.dtype, fact.values[0].shape)


def first_refusal(facts: Sequence[object]) -> Refusal | None:
    """Returns the first of some facts that is a refusal."""
    return next((fact for fact in facts if isinstance(fact, Refusal)), None)


class Padding:
    """The true number of rows inside a traced function, and the masks that follow from it."""

    def __init__(self, rows: tf.Tensor, batch_rows: int) -> None:
        self.rows, self.batch_rows = rows, batch_rows

    def length(self, fact: Array, axis: int) -> tf.Tensor:
        """Returns the true length of an axis."""
        if axis not in fact.padded:
            return tf.constant(fact.shape[axis])
        return fact.shape[axis] // self.batch_rows * self.rows

    def count(self, fact: Array, axes: Sequence[int], dtype: tf.DType) -> tf.Tensor:
        """Returns the product of some axes' true lengths."""
        total = tf.ones([], dtype)
        for axis in axes:
            total *= tf.cast(self.length(fact, axis), dtype)
        return total

    def masked(
        self, tensor: tf.Tensor, fact: Array, axes: Sequence[int], fill: object
    ) -> tf.Tensor:
        """Returns a tensor with `fill` in the padding of some axes."""
        for axis in sorted(set(axes) & set(fact.padded)):
            block = fact.shape[axis] // fact.padded[axis]
            row = np.arange(fact.shape[axis], dtype=np.int32) % block // (block // self.batch_rows)
            is_real = row.reshape(-1, *[1] * (len(fact.shape) - axis - 1)) < self.rows
            tensor = tf.where(is_real, tensor, tf.constant(fill, tensor.dtype))
        return tensor
