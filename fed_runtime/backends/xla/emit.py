"""Writes analyzed nodes into a TensorFlow function of static shapes, for one client."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fed_core.compat import private
from fed_core.imports import tf
from fed_runtime.backends.xla import tensor_lists
from fed_runtime.backends.xla.analysis import Analysis
from fed_runtime.backends.xla.facts import Known, Padding, Refusal, TensorList
from fed_runtime.backends.xla.rules import RULES
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref

# Their gradients find the extreme by equality. So their input must be computed once: XLA would
# compute it again for each use, and round it differently.
_FIND_EXTREMES = {"Max", "MaxPool", "MaxPool3D", "Min"}


class Emitter:
    """Emits nodes into one function or body, and holds the tensors that they produce.

    Attributes:
        failed: Whether the CPU back end would have raised an error in what has been emitted.
    """

    def __init__(self, analysis: Analysis, padding: Padding, given: Mapping[Ref, Any]) -> None:
        self._analysis, self._padding, self._values = analysis, padding, dict(given)
        self.failed = tf.constant(False)

    def __call__(self, ref: Ref) -> Any:
        """Returns a value, or None for one that is refused and so only feeds a message."""
        fact = self._analysis[ref]
        if isinstance(fact, Known):
            if fact.is_constant:
                return tf.constant(fact.values[0], fact.dtype)
            return tf.gather(tf.constant(np.stack(fact.values), fact.dtype), self._padding.rows - 1)
        if isinstance(fact, Refusal):
            return None
        if ref.node.is_constant and ref not in self._values:
            self._values[ref] = _create(ref.node, [])[0]
        return self._values[ref]

    def emit(self, nodes: Sequence[Node]) -> None:
        """Emits nodes in their order."""
        compared = {node.inputs[0] for node in nodes if node.op in _FIND_EXTREMES}
        for node in nodes:
            if node not in self._analysis.refused:
                for ref, value in zip(node.outputs, self._outputs(node)):
                    if ref in compared and ref.dtype.is_floating and value is not None:
                        (value,) = private.xla.optimization_barrier(value)
                    self._values[ref] = value

    def call(self, body: ir.Body, args: Sequence[Any]) -> tuple[tf.Tensor, list[Any]]:
        """Emits a body, and returns whether it fails and its results."""
        outside = {ref: self._values[ref] for ref in body.outside if ref in self._values}
        inner = Emitter(self._analysis, self._padding, {**outside, **dict(zip(body.params, args))})
        inner.emit(body.nodes)
        return inner.failed, [inner(ref) for ref in body.results]

    def _passed(self, refs: Sequence[Ref]) -> list[Any]:
        """Returns the values that a node passes on; None for constants, which are remade on use."""
        return [None if isinstance(self._analysis[ref], Known) else self(ref) for ref in refs]

    def _fail_if(self, condition: tf.Tensor | None) -> None:
        if condition is not None:
            self.failed |= condition

    def _outputs(self, node: Node) -> Sequence[Any]:
        facts = [self._analysis[ref] for ref in node.outputs]
        match node.kind:
            case ir.After():
                return self._passed(node.inputs)
            case ir.Cond() as cond:
                failed, outputs = self._cond(cond, node.inputs[0], self._passed(node.inputs[1:]))
            case ir.While() as loop:
                failed, outputs = self._while(loop, node.inputs)
            case ir.Op(name="Assert"):
                failed, outputs = ~tf.reduce_all(self(node.inputs[0])), []
            case _ if all(isinstance(fact, Known) for fact in facts):
                return []
            case _ if tensor_lists.handles(node):
                lists = [*facts, self._analysis[node.inputs[0]]]
                items = next(fact for fact in lists if isinstance(fact, TensorList))
                outputs, failed = tensor_lists.emit(node, items, list(map(self, node.inputs)))
            case _:
                return self._by_rule(node)
        self._fail_if(failed)
        return outputs

    def _by_rule(self, node: Node) -> Sequence[tf.Tensor]:
        call, rule = self._analysis.calls[node], RULES[node.op]
        inputs = [
            tf.constant(call.constants[place]) if place in call.constants else self(ref)
            for place, ref in enumerate(node.inputs)
        ]
        if rule.fails:
            self._fail_if(rule.fails(call, self._padding, inputs))
        if rule.fill:
            for place, axes in rule.mixes(call).items():
                tensor, fill = inputs[place], rule.fill(inputs[place].dtype)
                inputs[place] = self._padding.masked(tensor, call.inputs[place], list(axes), fill)
        made = rule.emit(call, self._padding, inputs) if rule.emit else _create(node, inputs)
        outputs = tf.nest.flatten(made)
        for tensor, fact in zip(outputs, call.outputs, strict=True):
            tensor.set_shape(fact.shape)
        return outputs

    def _cond(self, cond: ir.Cond, predicate: Ref, args: list[Any]) -> tuple[tf.Tensor, list[Any]]:
        def branch(body: ir.Body) -> Callable[[], tuple[tf.Tensor, list[Any]]]:
            return lambda: self.call(body, args)

        fact = self._analysis[predicate]
        if isinstance(fact, Known) and fact.is_constant:
            return self.call(cond.yes if fact.at(1) else cond.no, args)
        is_yes = tf.reshape(self(predicate), [])
        return tf.compat.v1.cond(is_yes, branch(cond.yes), branch(cond.no), strict=True)

    def _while(self, loop: ir.While, inputs: Sequence[Ref]) -> tuple[tf.Tensor, list[Any]]:
        args = self._passed(inputs)

        def tested(failed: tf.Tensor, state: list[Any]) -> tuple[tf.Tensor, tf.Tensor, list[Any]]:
            test_failed, (more,) = self.call(loop.test, loop.arguments(args, state))
            failed |= test_failed
            return tf.reshape(tf.cast(more, tf.bool), []), failed, state

        def advance(_: tf.Tensor, failed: tf.Tensor, state: list[Any]) -> Any:
            step_failed, state = self.call(loop.step, loop.arguments(args, state))
            return tested(failed | step_failed, state)

        start = tested(tf.constant(False), [self(inputs[place]) for place in loop.places])
        return tf.while_loop(lambda more, *_: more, advance, start)[1:]


def _create(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(node.op, inputs, attrs=dict(node.attrs)).outputs
