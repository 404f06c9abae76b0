"""The pass that decides which of a phase's nodes are computed for a whole group of clients."""

import enum
from collections.abc import Mapping, Sequence

from fed_runtime.backends.inference import Inference
from fed_runtime.backends.tf_graph import vectorize
from fed_runtime.execution.columns import Form, PackedForm, StackedForm
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref


class _Held(enum.Enum):
    """How a group holds a value."""

    ONCE = enum.auto()  # It is the same for all its clients.
    IN_ROWS = enum.auto()
    AS_BATCHES = enum.auto()


class GroupPlan:
    """What a group computes at once.

    Attributes:
        together: The nodes that it does, in order.
        apart: The nodes that are left for one client at a time: those with no rule, and all that
            follow from them.
        inference: The shapes and constants that the rules rely on.
    """

    def __init__(
        self, nodes: Sequence[Node], columns: Mapping[Ref, Form], inference: Inference
    ) -> None:
        self.inference = inference
        held = {StackedForm: _Held.IN_ROWS, PackedForm: _Held.AS_BATCHES}
        self._held = {ref: held[type(form)] for ref, form in columns.items() if type(form) in held}
        self.together: list[Node] = []
        self.apart: list[Node] = []
        for node in nodes:
            (self.together if self._admit(node) else self.apart).append(node)

    def has_rows(self, ref: Ref) -> bool:
        """Tells whether the group can give a value as one tensor of rows of a known shape."""
        is_tensor = self._how(ref) in (_Held.ONCE, _Held.IN_ROWS)
        return is_tensor and self.inference.shape(ref).is_fully_defined()

    def _how(self, ref: Ref) -> _Held | None:
        return _Held.ONCE if ref.node.depth == ir.SHARED else self._held.get(ref)

    def _admit(self, node: Node) -> bool:
        held = self._decide(node)
        if held is not None:
            self._held.update(dict.fromkeys(node.outputs, held))
        return held is not None

    def _decide(self, node: Node) -> _Held | None:
        if node.pinned or any(self._how(ref) is None for ref in node.needs):
            return None
        inputs = [self._how(ref) for ref in node.inputs]
        match node.kind:
            case ir.Reduce(step):
                fits = inputs[0] is _Held.AS_BATCHES and _Held.AS_BATCHES not in inputs[1:]
                in_rows = [_Held.IN_ROWS] * len(step.params)
                return _Held.IN_ROWS if fits and self._admit_body(step, in_rows) else None
            case ir.Cond() as cond:
                return _Held.IN_ROWS if self._admit_cond(node, cond, inputs) else None
            case ir.Op() | ir.Traced() if all(held is _Held.ONCE for held in inputs):
                return _Held.ONCE
            case ir.Op() if _Held.AS_BATCHES not in inputs:
                stacked = [held is _Held.IN_ROWS for held in inputs]
                if vectorize.applies(node, stacked, self.inference):
                    return _Held.ONCE if node.op in vectorize.SAME_FOR_ALL else _Held.IN_ROWS
        return None

    def _admit_cond(self, node: Node, cond: ir.Cond, inputs: list[_Held | None]) -> bool:
        for body in (cond.yes, cond.no):
            self.inference.bind(body, node.inputs[1:], body.used)
            if not self._admit_body(body, inputs[1:]):
                return False
        if inputs[0] is _Held.ONCE:
            return True
        # Clients that disagree compute both branches, and each takes its own rows.
        shapes = map(self.inference.shape, node.outputs)
        is_scalar = self.inference.shape(node.inputs[0]).rank == 0
        return is_scalar and not _can_fail(node) and all(s.is_fully_defined() for s in shapes)

    def _admit_body(self, body: ir.Body, params: Sequence[_Held | None]) -> bool:
        self._held.update({ref: held for ref, held in zip(body.params, params) if held})
        is_tensor = lambda ref: self._how(ref) in (_Held.ONCE, _Held.IN_ROWS)
        return all(map(self._admit, body.nodes)) and all(map(is_tensor, body.results))


def _can_fail(node: Node) -> bool:
    """Tells whether some values make a node raise, so that it cannot run just in case."""
    inner = [child for body in ir.bodies_of(node.kind) for child in body.nodes]
    return node.op in vectorize.CHECK_VALUES or any(map(_can_fail, inner))
