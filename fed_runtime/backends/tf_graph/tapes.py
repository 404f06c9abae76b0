"""Keeps all that a loop remembers for its gradient in one stack.

TensorFlow gives each remembered value a stack of its own. Pushing, popping and carrying those is
most of the ops in a recurrent layer's loops. Here a step's values go into one `Optional`, which
copies nothing.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import control_flow
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref

_SCALAR = tf.TensorShape([])


class Track(NamedTuple):
    """One of the stacks in a tape: the value at `place` in each item, on top of `bottom`."""

    tape: tf.Tensor
    specs: list[tf.TensorSpec]
    place: int
    bottom: tf.Tensor

    def handle(self) -> tf.Tensor:
        """Returns the stack as a list of its own, for anything but a gradient's loop."""

        def copy(index: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
            item = tf.raw_ops.TensorListGetItem(input_handle=self.tape, index=index, **_item())
            return [push(state[0], _values(item, self.specs)[self.place])]

        count = tf.raw_ops.TensorListLength(input_handle=self.tape)
        return control_flow.count_loop(tf.constant(0), count, copy, [self.bottom], [_SCALAR])[1][0]


class Tape:
    """The stacks of one loop: those that it only pops, or else those that it only pushes.

    Args:
        loop: The loop.
        step: Its step, whose first results are the next state.
        args: Its inputs, in the graph being traced.

    Attributes:
        stacks: The indices of those stacks in the loop's state. It carries the tape in their stead.
        step: The step without them. Its last results are the values to push.
    """

    def __init__(self, loop: ir.While, step: ir.Body, args: Sequence[Any]) -> None:
        users = collections.Counter([*step.results, *(r for n in step.nodes for r in n.needs)])
        self._starts = [args[place] for place in loop.places]
        self._pops: dict[int, Node] = {}
        self._tracks: list[Track] = []
        self._specs: list[tf.TensorSpec] = []
        pushed: dict[int, Ref] = {}
        for index, (place, start, end) in enumerate(zip(loop.places, self._starts, step.results)):
            param, node = step.params[place], end.node
            is_own = node.inputs[:1] == (param,) and users[param] == users[end] == 1
            if not is_own or end.port or place in loop.test.used:
                continue
            if node.op == "TensorListPopBack" and isinstance(start, Track):
                if not self._tracks or start.tape is self._tracks[0].tape:
                    self._pops[index] = node
                    self._tracks.append(start)
            elif node.op == "TensorListPushBack" and _is_empty(start):
                pushed[index] = node.inputs[1]
        self._pushed = {} if self._pops or len(pushed) < 2 else pushed
        self.stacks = [*self._pops, *self._pushed]
        results = [ref for index, ref in enumerate(step.results) if index not in self.stacks]
        self.step = ir.Body.of(step.params, [*results, *self._pushed.values()], step.depth)

    def start(self) -> list[tf.Tensor]:
        """Returns the tape before the first step, or nothing if the loop has no such stacks."""
        if self._pushed:
            return [tf.raw_ops.EmptyTensorList(max_num_elements=-1, **_item())]
        return [track.tape for track in self._tracks[:1]]

    def advance(
        self, tape: list[tf.Tensor], run: Callable[[dict[Node, Callable]], list[tf.Tensor]]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the next tape and the other results of `run(what stands for the pops)`."""
        if self._pops:
            rest, item = tf.raw_ops.TensorListPopBack(input_handle=tape[0], **_item())
            values = _values(item, self._tracks[0].specs)
            popped = lambda track: lambda _: [None, values[track.place]]
            return [rest], run(dict(zip(self._pops.values(), map(popped, self._tracks))))
        results = run({})
        if not self._pushed:
            return [], results
        results, values = results[: -len(self._pushed)], results[-len(self._pushed) :]
        self._specs = [tf.TensorSpec(value.shape, value.dtype) for value in values]
        return [push(tape[0], tf.raw_ops.OptionalFromValue(components=values))], results

    def tracks(self, tape: list[tf.Tensor]) -> list[Track]:
        """Returns the stacks after the last step."""
        if self._pops:
            return [track._replace(tape=tape[0]) for track in self._tracks]
        bottoms = [self._starts[index] for index in self._pushed]
        return [Track(tape[0], self._specs, *each) for each in enumerate(bottoms)]

    def restored(self, others: Sequence[Any], stacks: Sequence[Any] = ()) -> list[Any]:
        """Returns the whole state, with `stacks`, or else None, in the places of the stacks."""
        state = list(others)
        for place, index in enumerate(self.stacks):
            state.insert(index, stacks[place] if stacks else None)
        return state


def push(handle: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    """Returns a list with one more item."""
    return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=item)


def _is_empty(start: Any) -> bool:
    return isinstance(start, tf.Tensor) and start.op.type == "EmptyTensorList"


def _item() -> dict[str, Any]:
    return {"element_shape": tf.constant([], tf.int32), "element_dtype": tf.variant}


def _values(item: tf.Tensor, specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    dtypes, shapes = [spec.dtype for spec in specs], [spec.shape for spec in specs]
    return tf.raw_ops.OptionalGetValue(optional=item, output_types=dtypes, output_shapes=shapes)
