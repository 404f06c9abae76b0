"""The types of the rule table: `Rule`, and the `Call` that describes one use of an op."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends.xla.facts import Array, Padding
from fed_runtime.ir.nodes import Node


@dataclasses.dataclass
class Call:
    """An op, with what is known of its values.

    Attributes:
        inputs: A fact for each input.
        constants: The values, for a full batch, of the inputs that the op needs to know.
        outputs: A fact for each output, once those are known.
    """

    node: Node
    inputs: list[Array]
    constants: dict[int, np.ndarray]
    batch_rows: int
    outputs: list[Array] = dataclasses.field(default_factory=list)

    def attr(self, name: str) -> Any:
        """Returns an `AttrValue`."""
        return self.node.attrs[name]

    def rank(self, place: int) -> int:
        """Returns the rank of an input."""
        return len(self.inputs[place].shape)

    def axes(self, axes: Any, place: int = 0) -> list[int]:
        """Returns one or more axes of an input, counted from its first."""
        return sorted({int(axis) % max(self.rank(place), 1) for axis in np.ravel(axes)})


Axes = Mapping[int, Iterable[int]]
Emit = Callable[[Call, Padding, Sequence[tf.Tensor]], Any]


class Rule(NamedTuple):
    """How an op treats padding.

    Attributes:
        known: The indices of the inputs that XLA needs to know, such as shapes and axes.
        mixes: For each input, the axes along which the op combines or moves values.
        fill: Gives the op's neutral value for a dtype, to put in the padding. Without it, an op
            that mixes a padded axis is refused.
        blocks: Returns the blocks of the first output's padded axes, or None to refuse. By default
            a padded axis of an output has the blocks of the inputs' axes of its length.
        fails: Returns whether TensorFlow's CPU kernel would raise an error, which XLA's never do.
        emit: Returns the outputs, in place of the op's own kernel.
    """

    known: tuple[int, ...] = ()
    mixes: Callable[[Call], Axes] = lambda call: {}
    fill: Callable[[tf.DType], Any] | None = None
    blocks: Callable[[Call], Mapping[int, int] | None] | None = None
    fails: Emit | None = None
    emit: Emit | None = None
