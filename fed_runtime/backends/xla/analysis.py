"""The pass that decides which nodes XLA can compute, and follows a batch's padding through them.

Shapes come from TensorFlow's shape functions, asked twice: for a full batch, and for one with a
row more. An axis that differs between the two answers is padded.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends import inference
from fed_runtime.backends.xla import tensor_lists, trip_count
from fed_runtime.backends.xla.calls import Call, Rule
from fed_runtime.backends.xla.facts import (
    Array,
    Fact,
    Known,
    Refusal,
    TensorList,
    as_array,
    first_refusal,
)
from fed_runtime.backends.xla.rules import RULES
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref

Outputs = Sequence[Fact] | Refusal
_SIZES = {
    "Shape": lambda shape: shape,
    "ShapeN": lambda shape: shape,
    "Size": lambda shape: np.prod(shape),
    "Rank": len,
}


class Analysis:
    """Facts about one program's values, for batches that are padded to `batch_rows`.

    Attributes:
        refused: The nodes that XLA cannot compute.
        calls: For each op that a rule computes, its call.
    """

    def __init__(self, shapes: inference.Inference, batch_rows: int) -> None:
        self._inference, self.batch_rows = shapes, batch_rows
        self._facts: dict[Ref, Fact] = {}
        self._scratch = tf.Graph()
        self._memo: dict[tuple, Outputs] = {}
        self._in_branch = False
        self.refused: dict[Node, Refusal] = {}
        self.calls: dict[Node, Call] = {}

    def __getitem__(self, ref: Ref) -> Fact:
        if ref not in self._facts:
            self._facts[ref] = self._from_host(ref)
        return self._facts[ref]

    def _from_host(self, ref: Ref) -> Fact:
        """Returns what is known of a value that the host computes and sends."""
        if not inference.is_plain(ref.dtype):
            return self.refused.get(ref.node) or Refusal(f"it uses values of type {ref.dtype.name}")
        if ref.node.depth == ir.SHARED and (value := self._inference.constant(ref)) is not None:
            return Known(ref.dtype, [value])
        if ref.node.depth <= ir.CLIENT and (shape := self._inference.shape(ref)).is_fully_defined():
            return Array(ref.dtype, tuple(shape))
        return self.refused.get(ref.node) or Refusal("it uses a value whose shape can change")

    def visit(self, node: Node) -> None:
        """Decides whether XLA can compute a node. Its inputs must have been visited."""
        self._settle(node, self._outputs(node))

    def visit_loop(self, node: Node, loop: ir.Reduce, batch: Sequence[Array]) -> None:
        """Decides whether XLA can compute a loop over batches."""
        state = [as_array(self[ref]) for ref in node.inputs[1:]]
        ends = first_refusal(state) or self._body(loop.step, [*state, *batch])
        self._settle(node, self._carried(state, ends))

    def refuse(self, node: Node, reason: str) -> None:
        """Keeps a node on the host."""
        self._settle(node, Refusal(reason))

    def _settle(self, node: Node, outputs: Outputs) -> None:
        if isinstance(outputs, Refusal):
            self.refused[node] = outputs
            if node.depth > ir.CLIENT:  # At the clients' own depth, the host can compute it.
                self._facts.update(dict.fromkeys(node.outputs, outputs))
        else:
            self._facts.update(zip(node.outputs, outputs, strict=True))

    def _outputs(self, node: Node) -> Outputs:
        inputs = [self[ref] for ref in node.inputs]
        match node.kind:
            case ir.Cond() as cond:
                outputs = self._cond(cond, inputs[0], inputs[1:])
            case ir.While() as loop:
                outputs = self._while(loop, inputs)
            case ir.After():
                effects = [self.refused.get(ref.node) for ref in node.needs if ref.port < 0]
                outputs = first_refusal(effects) or inputs
            case ir.Op(name="Assert"):  # The host words the message, so only the condition matters.
                outputs = first_refusal(inputs[:1]) or []
            case ir.Op():
                outputs = first_refusal(inputs) or self._op(node, inputs)
            case _:
                outputs = Refusal("it has a nested sequence, or a seeded op that keeps a state")
        if node.depth > ir.CLIENT or isinstance(outputs, Refusal):
            return outputs
        # Outside bodies any value may have to cross to the host, which a list cannot.
        is_list = any(isinstance(fact, TensorList) for fact in outputs)
        return first_refusal(outputs) or (Refusal("it has a TensorList") if is_list else outputs)

    def _body(self, body: ir.Body, args: Sequence[Fact]) -> Outputs:
        self._facts.update(zip(body.params, args, strict=True))
        for node in body.nodes:
            self.visit(node)
        effects = [self.refused.get(node) for node in body.nodes if node.stateful]
        results = [self[ref] for ref in body.results]
        return first_refusal([*effects, *results]) or results

    def _carried(self, start: Sequence[Fact], ends: Outputs) -> Outputs:
        """Merges the facts of two paths that meet: at a loop's start, or at a branch's end."""
        if isinstance(ends, Refusal):
            return ends
        for first, second in zip(start, ends, strict=True):
            if not tensor_lists.unify(first, second):
                if refusal := first_refusal([first, as_array(second)]):
                    return refusal
                if first != as_array(second):
                    return Refusal("a loop or a branch changes the shape of a value")
        return start

    def _cond(self, cond: ir.Cond, predicate: Fact, args: Sequence[Fact]) -> Outputs:
        if isinstance(predicate, Known) and predicate.is_constant:
            return self._body(cond.yes if predicate.at(1) else cond.no, args)
        if isinstance(checked := as_array(predicate), Refusal):
            return checked
        outer, self._in_branch = self._in_branch, True
        yes, no = self._body(cond.yes, args), self._body(cond.no, args)
        self._in_branch = outer
        return yes if isinstance(yes, Refusal) else self._carried(list(map(_varying, yes)), no)

    def _while(self, loop: ir.While, args: Sequence[Fact]) -> Outputs:
        if self._in_branch:  # Lanes that do not take the branch would run it too, perhaps for ever.
            return Refusal("it has a loop inside a branch")
        if unbounded := [f for f in args if isinstance(f, TensorList) and not f.capacity]:
            # They record a value at each turn, for the gradient.
            if (turns := trip_count.of(loop, args, self.__getitem__)) is None:
                return Refusal("it has a loop whose length depends on the data")
            for items in unbounded:
                items.capacity = max(turns, 1)
        state = [_varying(args[place]) for place in loop.places]
        args = loop.arguments(args, state)
        ends, more = self._body(loop.step, args), self._body(loop.test, args)
        return more if isinstance(more, Refusal) else self._carried(state, ends)

    def _op(self, node: Node, inputs: Sequence[Fact]) -> Outputs:
        if tensor_lists.handles(node):
            return tensor_lists.analyze(node, inputs)
        if node.pinned and node.op != "CheckNumerics":
            return Refusal(f"it has the op {node.op}, which keeps a state")
        known = [fact for fact in inputs if isinstance(fact, Known)]
        if len(known) == len(inputs) and not node.pinned and (folded := self._folded(node, known)):
            return folded
        facts = list(map(as_array, inputs))
        arrays = [fact for fact in facts if isinstance(fact, Array)]
        if refusal := first_refusal(facts):
            return refusal
        if node.op in _SIZES:
            return [self._size(node.op, fact, dtype) for fact, dtype in zip(arrays, node.dtypes)]
        if node.op not in RULES or not all(map(inference.is_plain, node.dtypes)):
            return Refusal(f"XLA has no rule for the op {node.op}")
        return self._by_rule(node, RULES[node.op], inputs, arrays)

    def _size(self, op: str, fact: Array, dtype: tf.DType) -> Known:
        rows = range(1, self.batch_rows + 2) if fact.padded else [self.batch_rows]
        shapes = [fact.shape_with(count, self.batch_rows) for count in rows]
        return Known.of(dtype, [np.asarray(_SIZES[op](s), dtype.as_numpy_dtype) for s in shapes])

    def _folded(self, node: Node, inputs: Sequence[Known]) -> Outputs | None:
        """Computes an op for every number of rows, if its results are small and not padded."""
        key = (*_identity(node), *(fact.key for fact in inputs))
        if key in self._memo:
            return self._memo[key]
        evaluate = lambda rows: inference.evaluate(node, [fact.at(rows) for fact in inputs])
        # With one row the gradient of a broadcast also sums over that row, to the same effect.
        is_constant = node.op == "BroadcastGradientArgs" or all(f.is_constant for f in inputs)
        full = evaluate(self.batch_rows)
        longer = full if is_constant else evaluate(self.batch_rows + 1)
        if not full or not longer or not all(map(inference.is_plain, node.dtypes)):
            return None
        sizes = [(a.shape == b.shape, a.size) for a, b in zip(full, longer)]
        if not all(same and size <= inference.MAX_CONSTANT_SIZE for same, size in sizes):
            return None
        shorter = (
            [] if is_constant else [evaluate(rows) or [] for rows in range(1, self.batch_rows)]
        )
        table = [*shorter, full, longer]
        if not all(table):
            return Refusal(f"the op {node.op} fails for some size of batch")
        self._memo[key] = [Known.of(*pair) for pair in zip(node.dtypes, zip(*table))]
        return self._memo[key]

    def _by_rule(
        self, node: Node, rule: Rule, inputs: Sequence[Fact], arrays: list[Array]
    ) -> Outputs:
        known: dict[int, Known] = {}
        for place in (place % len(inputs) for place in rule.known):
            if not isinstance(fact := inputs[place], Known):
                return Refusal(f"the op {node.op} has a shape that depends on the data")
            known[place] = fact
        mixing = Refusal(
            f"the op {node.op} mixes a batch's rows in a way that padding would change"
        )
        constants = {place: fact.at(self.batch_rows) for place, fact in known.items()}
        call = Call(node, arrays, constants, self.batch_rows)
        mixed = [axis in arrays[p].padded for p, axes in rule.mixes(call).items() for axis in axes]
        if (any(mixed) and rule.fill is None) or not all(map(self._scales, known.values())):
            return mixing
        outputs = self._shapes(node, arrays, known)
        if isinstance(outputs, Refusal):
            return outputs
        call.outputs = [fact for fact in outputs if isinstance(fact, Array)]
        if rule.blocks:
            if (blocks := rule.blocks(call)) is None:
                return mixing
            call.outputs[0] = dataclasses.replace(call.outputs[0], padded=blocks)
        else:
            axes = {(fact.shape[axis], b) for fact in arrays for axis, b in fact.padded.items()}
            if len(by_length := dict(axes)) < len(axes):
                return mixing
            for port, fact in enumerate(call.outputs):
                inherited = {axis: by_length.get(fact.shape[axis], 1) for axis in fact.padded}
                call.outputs[port] = dataclasses.replace(fact, padded=inherited)
        self.calls[node] = call
        return call.outputs

    def _scales(self, fact: Known) -> bool:
        """Tells whether each entry of a shape is fixed, or a multiple of the number of rows."""
        table = np.reshape(fact.values, (len(fact.values), -1))
        rows = np.arange(1, len(table) + 1)[:, np.newaxis]
        return bool(((table == table[0]).all(0) | (table == rows * table[0]).all(0)).all())

    def _shapes(self, node: Node, inputs: list[Array], known: dict[int, Known]) -> Outputs:
        """Returns the outputs' shapes and padded axes, assuming one block in each."""
        key = (*_identity(node), *((f.shape, *f.padded) for f in inputs))
        key += tuple(fact.key for fact in known.values())
        if key not in self._memo:
            varies = any(f.padded for f in inputs) or not all(f.is_constant for f in known.values())
            full = self._ask(node, inputs, known, self.batch_rows)
            longer = self._ask(node, inputs, known, self.batch_rows + 1) if varies else full
            self._memo[key] = self._compared(node, full, longer)
        return self._memo[key]

    def _ask(self, node: Node, inputs: list[Array], known: dict[int, Known], rows: int) -> list:
        with self._scratch.as_default():
            tensors = [
                tf.constant(known[place].at(rows))
                if place in known
                else tf.compat.v1.placeholder(fact.dtype, fact.shape_with(rows, self.batch_rows))
                for place, fact in enumerate(inputs)
            ]
            try:
                op = self._scratch.create_op(node.op, tensors, attrs=dict(node.attrs))
            except ValueError:  # This is how a shape function says that shapes do not fit.
                return [tf.TensorShape(None)]
        shapes = [output.shape for output in op.outputs]
        # Its last output is a workspace of no stated shape.
        return [*shapes[:-1], tf.TensorShape([])] if node.op == "FusedBatchNormV3" else shapes

    def _compared(self, node: Node, full: list, longer: list) -> Outputs:
        refusal = Refusal(f"the op {node.op} has a shape that does not follow the batch's size")
        if not all(shape.is_fully_defined() for shape in [*full, *longer]):
            return refusal
        outputs, rows = [], self.batch_rows
        for dtype, first, second in zip(node.dtypes, map(tuple, full), map(tuple, longer)):
            padded = {axis: 1 for axis, pair in enumerate(zip(first, second)) if len({*pair}) > 1}
            outputs.append(Array(dtype, first, padded))
            is_whole = not any(first[axis] % rows for axis in padded)
            if not is_whole or outputs[-1].shape_with(rows + 1, rows) != second:
                return refusal
        return outputs


def _varying(fact: Fact) -> Fact:
    """Returns what is known of a value that a loop or a branch may change."""
    return fact if isinstance(fact, TensorList) else as_array(fact)


def _identity(node: Node) -> tuple:
    assert isinstance(node.kind, ir.Op)
    return node.kind.identity
