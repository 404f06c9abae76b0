"""Compiles the clients' work between two aggregations into one loop over a chunk of clients.

Aggregation happens inside that loop, so a client's update is gone before the next client starts.
The loop goes group by group. What can be is computed for a whole group at once, and the rest for
one client after another.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fed_core.imports import tf
from fed_runtime.backends.inference import Inference
from fed_runtime.backends.tf_graph import feeds
from fed_runtime.backends.tf_graph.control_flow import count_loop
from fed_runtime.backends.tf_graph.emit import Emitter
from fed_runtime.backends.tf_graph.grouping import GroupPlan
from fed_runtime.backends.tf_graph.sequences import as_tensor
from fed_runtime.backends.tf_graph.vectorize import Group, Stacked
from fed_runtime.execution.columns import Form, ListForm, StackedForm
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Ref
from fed_runtime.ir.schedule import Phase

_MIN_WIDTH = 4  # Narrower groups gain less than their kernels lose.
_MAX_WIDTH = 4096
_MAX_STACKED_BYTES = 1 << 14  # Larger values are kept in a list, which takes no copy.


class ClientLoop:
    """One phase's work.

    Args:
        phase: What each client computes.
        columns: The forms of the values that clients bring.
        group_bytes: As many clients form a group as have state that fits in this.
        inference: Shapes and constants.

    Attributes:
        width: How many clients may be in one group.
        ordered: Whether the clients must be folded in the cohort's order.
        kept_forms: The forms of the values that the phase keeps, known once `emit` has run.
    """

    def __init__(
        self, phase: Phase, columns: Mapping[Ref, Form], group_bytes: int, inference: Inference
    ) -> None:
        self._phase, self._columns = phase, columns
        self._slots = [*phase.accumulators, *phase.kept]  # Of the loop's state.
        self._count = len(phase.accumulators)
        self._roots = [*(ref for node in phase.folds for ref in node.needs), *phase.kept]
        self.kept_forms: dict[Ref, StackedForm | ListForm] = {}
        # An accumulator that can grow may record the order of the clients, so that is kept.
        grows = lambda ref: not (ref.dtype.is_numeric and ref.shape.is_fully_defined())
        self.ordered = any(map(grows, phase.accumulators))
        loops = [node.outputs for node in phase.nodes if isinstance(node.kind, ir.Reduce)]
        largest = max(map(_num_bytes, [*loops, phase.accumulators, list(columns)]))
        width = min(group_bytes // max(largest, 1), _MAX_WIDTH)
        self.width = 1 if width < _MIN_WIDTH or self.ordered else width
        self._plan = GroupPlan(phase.nodes, columns, inference) if self.width > 1 else None
        self._by_group = {slot for slot in range(len(self._slots)) if self._group_fills(slot)}

    def _group_fills(self, slot: int) -> bool:
        ref = self._slots[slot]
        if slot < self._count and not isinstance(ref.node.kind, ir.Sum):
            return False
        value = ref.node.inputs[1] if slot < self._count else ref
        return self._plan is not None and self._plan.has_rows(value)

    def emit(
        self,
        shared: Emitter,
        groups: tf.Tensor,
        accumulators: Sequence[tf.Tensor],
        tensors: Mapping[Ref, Sequence[tf.Tensor]],
    ) -> list[tf.Tensor]:
        """Returns the accumulators after clients `groups[0]` to `groups[-1]`, and what is kept."""
        self._shared, self._tensors = shared, tensors
        lists = [ListForm(tf.TensorSpec(None, ref.dtype)).empty() for ref in self._phase.kept]
        self._shapes = [item.shape for item in [*self._phase.accumulators, *lists]]
        state = [*accumulators, *lists]
        if (plan := self._plan) is None:
            state = self._one_by_one(groups[0], groups[-1], state, None)
        else:
            step = lambda g, state: self._group(plan, groups[g], groups[g + 1], state)
            _, state = count_loop(tf.constant(0), tf.size(groups) - 1, step, state, self._shapes)
        return [self._finished(slot, tensor) for slot, tensor in enumerate(state)]

    def _group(
        self, plan: GroupPlan, first: tf.Tensor, stop: tf.Tensor, state: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        def read(ref: Ref) -> Any:
            if ref in self._columns:
                return feeds.group(self._columns[ref], self._tensors[ref], first, stop)
            return self._shared(ref)

        group = Group(stop - first, plan.inference)
        emitter, state = Emitter(read, group=group, top=self._shared), list(state)
        emitter.emit(plan.together, self._roots)
        for slot in sorted(self._by_group):
            ref = self._slots[slot]
            if slot < self._count:
                state[slot] += tf.reduce_sum(group.stack(emitter(ref.node.inputs[1])), 0)
            else:
                rows = group.stack(emitter(ref))
                state[slot] = self._keep(state[slot], ref, rows, plan.inference.shape(ref))
        if len(self._by_group) == len(state):
            return state
        return self._one_by_one(first, stop, state, emitter)

    def _one_by_one(
        self, first: tf.Tensor, stop: tf.Tensor, state: list[tf.Tensor], group: Emitter | None
    ) -> list[tf.Tensor]:
        """Computes the nodes and the slots of `state` that `group` has not."""

        def step(client: tf.Tensor, state: list[tf.Tensor]) -> list[tf.Tensor]:
            def read(ref: Ref) -> Any:
                if ref in self._columns:
                    return feeds.one(self._columns[ref], self._tensors[ref], client)
                if group is None or ref.node.depth == ir.SHARED:
                    return self._shared(ref)
                value = group.values[ref]
                return value.tensor[client - first] if isinstance(value, Stacked) else value

            one = Emitter(read, top=self._shared)
            one.emit(self._plan.apart if self._plan else self._phase.nodes, self._roots)
            state, slot = list(state), 0
            for node in self._phase.folds:
                slots = slice(slot, slot + len(node.dtypes))
                if isinstance(node.kind, ir.Fold):
                    state[slots] = one.call(node.kind.accumulate, state[slots])
                elif slot not in self._by_group:
                    state[slot] += one(node.inputs[1])
                slot = slots.stop
            for index, ref in enumerate(self._phase.kept, slot):
                if index not in self._by_group:
                    value = as_tensor(one(ref))
                    state[index] = self._keep(state[index], ref, value, value.shape)
            return state

        return count_loop(first, stop, step, state, self._shapes)[1]

    def _keep(self, handle: tf.Tensor, ref: Ref, value: tf.Tensor, shape: Any) -> tf.Tensor:
        self.kept_forms[ref] = ListForm(tf.TensorSpec(shape, ref.dtype))
        return tf.raw_ops.TensorListPushBack(input_handle=handle, tensor=value)

    def _finished(self, slot: int, tensor: tf.Tensor) -> tf.Tensor:
        """Returns a slot of the state as an output: a list of rows becomes one tensor."""
        if slot < self._count:
            return tensor
        ref = self._slots[slot]
        spec = self.kept_forms[ref].spec
        options = {"input_handle": tensor, "element_dtype": spec.dtype}
        if slot in self._by_group:
            rows = tf.raw_ops.TensorListConcat(**options).tensor
        elif spec.dtype.is_numpy_compatible and 0 < _num_bytes([spec]) <= _MAX_STACKED_BYTES:
            rows = tf.raw_ops.TensorListStack(**options, element_shape=-1)
        else:
            return tensor
        self.kept_forms[ref] = StackedForm(spec)
        return rows


def _num_bytes(items: Sequence[Any]) -> int:
    """Adds up the references or specs whose size is known."""
    known = [item for item in items if item.dtype.is_numeric or item.dtype.is_bool]
    return sum((item.shape.num_elements() or 0) * item.dtype.size for item in known)
