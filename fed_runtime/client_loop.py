"""Compiles the clients' work between two aggregations into one loop over a chunk of clients.

Aggregation happens inside that loop, so a client's update is gone before the next client starts.
The loop goes group by group. What can be is computed for a whole group at once, and the rest for
one client after another.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fed_core.imports import tf
from fed_runtime import graph as ir
from fed_runtime import vectorize
from fed_runtime.columns import Form, ListForm, StackedForm
from fed_runtime.control_flow import count_loop
from fed_runtime.emit import Emitter
from fed_runtime.graph import Node, Ref
from fed_runtime.profiles import Profile
from fed_runtime.sequences import as_tensor
from fed_runtime.vectorize import NotVectorizedError, Stacked

_MIN_WIDTH = 4  # Narrower groups gain less than their kernels lose.
_MAX_WIDTH = 4096
_MAX_STACKED_BYTES = 1 << 14  # Larger values are kept in a list, which takes no copy.


@dataclasses.dataclass
class ClientLoop:
    """One phase's work.

    Attributes:
        nodes: What each client computes.
        columns: The values that clients bring, and their forms.
        folds: The SUM and FOLD nodes, whose outputs are the accumulators.
        kept: The values to return for each client.
        kept_forms: The forms of those, known once `emit` has run.
    """

    profile: Profile
    nodes: list[Node]
    columns: Mapping[Ref, Form]
    folds: list[Node]
    kept: list[Ref]
    kept_forms: dict[Ref, StackedForm | ListForm] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.accumulators = [ref for node in self.folds for ref in node.outputs]
        self._kept_in_groups: set[Ref] = set()
        # An accumulator that can grow may record the order of the clients, so that is kept.
        grows = lambda ref: not (ref.dtype.is_numeric and ref.shape.is_fully_defined())
        self.ordered = any(map(grows, self.accumulators))
        loops = [node.outputs for node in self.nodes if node.op == ir.REDUCE]
        largest = max(map(_num_bytes, [*loops, self.accumulators, list(self.columns)]))
        width = min(self.profile.group_bytes // max(largest, 1), _MAX_WIDTH)
        self.width = 1 if width < _MIN_WIDTH or self.ordered else width

    def emit(
        self,
        shared: Emitter,
        groups: tf.Tensor,
        accumulators: Sequence[tf.Tensor],
        feeds: Mapping[Ref, Sequence[tf.Tensor]],
    ) -> list[tf.Tensor]:
        """Returns the accumulators after clients `groups[0]` to `groups[-1]`, and `kept`."""
        self._shared, self._feeds = shared, feeds
        lists = [ListForm(tf.TensorSpec(None, ref.dtype)).empty() for ref in self.kept]
        self._shapes = [ref.shape for ref in self.accumulators] + [handle.shape for handle in lists]
        state = [*accumulators, *lists]
        if self.width == 1:
            state = self._one_by_one(groups[0], groups[-1], state, None, self.nodes, set())
        else:
            step = lambda g, state: self._group(groups[g], groups[g + 1], state)
            _, state = count_loop(tf.constant(0), tf.size(groups) - 1, step, state, self._shapes)
        count = len(self.accumulators)
        return [*state[:count], *map(self._finished, self.kept, state[count:])]

    def _group(self, first: tf.Tensor, stop: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
        width = stop - first

        def read(ref: Ref) -> Any:
            if ref in self.columns:
                return self.columns[ref].group(self._feeds[ref], first, stop)
            if ref.node.depth != ir.SHARED:
                raise NotVectorizedError
            return self._shared(ref)

        group = Emitter(self.profile, read, width=width)
        left = group.emit(self.nodes, self._roots(), partly=True)
        state, done, count = list(state), set(), len(self.accumulators)
        for slot, ref in enumerate([*self.accumulators, *self.kept]):
            with contextlib.suppress(NotVectorizedError):
                if slot >= count:
                    rows = vectorize.stack(group(ref), width)
                    if rows.shape[1:].is_fully_defined():
                        state[slot] = self._keep(state[slot], ref, rows, rows.shape[1:])
                        self._kept_in_groups.add(ref)
                        done.add(slot)
                elif ref.node.op == ir.SUM:
                    state[slot] += tf.reduce_sum(
                        vectorize.stack(group(ref.node.inputs[1]), width), 0
                    )
                    done.add(slot)
        if len(done) == len(state):
            return state
        return self._one_by_one(first, stop, state, group, left, done)

    def _one_by_one(
        self,
        first: tf.Tensor,
        stop: tf.Tensor,
        state: list[tf.Tensor],
        group: Emitter | None,
        nodes: list[Node],
        done: set[int],
    ) -> list[tf.Tensor]:
        """Computes `nodes` and the slots of `state` not yet `done`, from what `group` computed."""

        def step(client: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
            def read(ref: Ref) -> Any:
                if ref in self.columns:
                    return self.columns[ref].one(self._feeds[ref], client)
                if group is None or ref.node.depth == ir.SHARED:
                    return self._shared(ref)
                value = group.values[ref]
                return value.tensor[client - first] if isinstance(value, Stacked) else value

            one = Emitter(self.profile, read)
            one.emit(nodes, self._roots())
            state, slot = list(state), 0
            for node in self.folds:
                slots = slice(slot, slot + len(node.dtypes))
                if node.op == ir.FOLD:
                    state[slots] = one.call(node.bodies[0], state[slots])
                elif slot not in done:
                    state[slot] += one(node.inputs[1])
                slot = slots.stop
            for index, ref in enumerate(self.kept, slot):
                if index not in done:
                    value = as_tensor(one(ref))
                    state[index] = self._keep(state[index], ref, value, value.shape)
            return state

        return count_loop(first, stop, step, state, self._shapes)[1]

    def _roots(self) -> list[Ref]:
        return [*(ref for node in self.folds for ref in node.needs), *self.kept]

    def _keep(self, handle: tf.Tensor, ref: Ref, value: tf.Tensor, shape: Any) -> tf.Tensor:
        self.kept_forms[ref] = ListForm(tf.TensorSpec(shape, ref.dtype))
        return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=value)

    def _finished(self, ref: Ref, handle: tf.Tensor) -> tf.Tensor:
        spec = self.kept_forms[ref].spec
        options = {"input_handle": handle, "element_dtype": spec.dtype}
        if ref in self._kept_in_groups:
            rows = tf.raw_ops.TensorListConcat(**options).tensor
        elif spec.dtype.is_numpy_compatible and 0 < _num_bytes([spec]) <= _MAX_STACKED_BYTES:
            rows = tf.raw_ops.TensorListStack(**options, element_shape=-1)
        else:
            return handle
        self.kept_forms[ref] = StackedForm(spec)
        return rows


def _num_bytes(items: Sequence[Any]) -> int:
    """Adds up the references or specs whose size is known."""
    known = [item for item in items if item.dtype.is_numeric or item.dtype.is_bool]
    return sum((item.shape.num_elements() or 0) * item.dtype.size for item in known)
