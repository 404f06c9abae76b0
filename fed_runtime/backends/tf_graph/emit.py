"""Writes nodes of our graph into the TensorFlow function being traced."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import (
    control_flow,
    cross_entropy,
    einsum,
    kernels,
    sequences,
    vectorize,
    winograd,
)
from fed_runtime.backends.tf_graph.recurrence import Recurrence
from fed_runtime.backends.tf_graph.sequences import as_tensor
from fed_runtime.backends.tf_graph.tapes import Tape
from fed_runtime.backends.tf_graph.vectorize import Group, Stacked
from fed_runtime.execution.columns import stacked_shape
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref


def small_constant(value: Any) -> Any:
    """Returns the value of a tensor such as a shape, if it is known while tracing; else None."""
    if isinstance(value, tf.Tensor) and value.dtype.is_integer and value.shape.is_fully_defined():
        return tf.get_static_value(value) if value.shape.num_elements() <= 16 else None
    return None


class Emitter:
    """Holds the values of one function or loop body.

    Those not found here come from `outer`,
    and `top` is the emitter outside all loops.

    With a `group`, values may be `Stacked`, and nodes that use them are computed for the whole
    group at once. It is then given only nodes that a `GroupPlan` has admitted.
    """

    def __init__(
        self,
        outer: Callable[[Ref], Any],
        given: Mapping[Ref, Any] | None = None,
        group: Group | None = None,
        top: "Emitter | None" = None,
    ) -> None:
        self.values = dict(given or {})
        self._outer, self._group, self._top = outer, group, top or self
        self._factors: dict[Ref, tuple[tf.Tensor, tf.Tensor]] = {}
        self._graph = tf.compat.v1.get_default_graph()
        self._last_effect: list[Any] = []
        self._users: collections.Counter = collections.Counter()
        self._convolved: set[Ref] = set()  # The images from which a kernel's gradient is made.
        self._shortcuts: Mapping[Node, Callable] = {}

    def __call__(self, ref: Ref) -> Any:
        if ref not in self.values:
            with self._graph.as_default(), tf.control_dependencies(None):  # A body may be asking.
                self.values[ref] = self._fetch(ref)
        return self.values[ref]

    def _fetch(self, ref: Ref) -> Any:
        if ref.node.is_constant:
            return self._create(ref.node, [])[1][0]
        value = self._outer(ref)
        known = small_constant(value)
        return value if known is None else tf.constant(known, ref.dtype)

    def emit(self, nodes: Sequence[Node], roots: Iterable[Ref]) -> None:
        """Emits nodes in their order. `roots` are the values that will be asked for."""
        self._users.update([*roots, *(ref for node in nodes for ref in node.needs)])
        self._convolved.update(n.inputs[0] for n in nodes if n.op == "Conv2DBackpropFilter")
        for node in nodes:
            if not node.is_constant:
                self._emit(node)

    def run(self, nodes: Sequence[Node], results: Sequence[Ref]) -> list[Any]:
        """Emits nodes, and returns `results` as tensors or `Stacked`."""
        self.emit(nodes, results)
        return [as_tensor(self(ref)) for ref in results]

    def call(
        self, body: ir.Body, args: Sequence[Any], shortcuts: Mapping[Node, Callable] | None = None
    ) -> list[Any]:
        """Emits a body, and returns its results. `shortcuts` stand for some of its nodes."""
        inner = Emitter(self, dict(zip(body.params, args, strict=True)), self._group, self._top)
        inner._shortcuts = shortcuts or {}
        return inner.run(body.nodes, body.results)

    def _emit(self, node: Node) -> None:
        inputs = [self._shaped(ref, self(ref)) for ref in node.inputs]
        with tf.control_dependencies(self._last_effect):  # It may be an assertion that guards this.
            done, outputs = self._outputs(node, inputs)
        if node.stateful:
            self._last_effect = [done]
        for ref, value in zip(node.outputs, outputs, strict=True):
            if isinstance(value, tf.Tensor) and ref.shape.rank is not None:
                value.set_shape(ref.shape)
            self.values[ref] = self._shaped(ref, value)

    def _shaped(self, ref: Ref, value: Any) -> Any:
        """Gives a group's value the shape that its plan relied on."""
        if self._group and isinstance(value, Stacked):
            value.tensor.set_shape(stacked_shape(self._group.inference.shape(ref)))
        elif self._group and isinstance(value, tf.Tensor) and not value.shape.is_fully_defined():
            value.set_shape(self._group.inference.shape(ref))
        return value

    def _outputs(self, node: Node, inputs: list[Any]) -> tuple[Any, Sequence[Any]]:
        """Returns something that is ready once the node has run, and the node's outputs."""
        match node.kind:
            case ir.After():  # A tf.function runs every effect in it anyway.
                return None, inputs
            case ir.Reduce() as reduce:
                return self._reduce(reduce, inputs[0], inputs[1:])
            case ir.While() as loop:
                return self._while(loop, inputs)
            case ir.Cond() as cond:
                outputs = self._cond(cond, node.dtypes, inputs[0], inputs[1:])
            case ir.Map() as mapping:
                outputs = [self._map(mapping, as_tensor(inputs[0]))]
            case ir.Traced(function):
                outputs = tf.nest.flatten(function(*map(as_tensor, inputs)))
            case _:
                return self._op(node, [as_tensor(value) for value in inputs])
        return outputs[0], outputs

    def _op(self, node: Node, inputs: list[Any]) -> tuple[Any, Sequence[Any]]:
        if node in self._shortcuts:
            return None, tf.nest.flatten(self._shortcuts[node](self))
        scaled = kernels.scaled_product(node, self._users)
        if scaled and self(scaled[0]).shape.rank == 0:
            return None, [self._scaled_product(node, *scaled)]
        if any(isinstance(value, Stacked) for value in inputs):
            return None, self._apply(node, inputs)
        if node.op in ("Shape", "ShapeN"):  # Folded where they are known.
            return None, [tf.shape(value, node.dtypes[0]) for value in inputs]
        return self._create(node, inputs)

    def _scaled_product(self, node: Node, factor: Ref, product: Node) -> Any:
        """Emits c·(AᵀB) as Aᵀ(c·B), unless c is over 1, with which c·B alone could overflow."""
        left, right = map(self, product.inputs)
        inside, is_large = self._top._split_factor(factor)
        (result,) = self._apply(product, [left, *self._apply(node, [inside, right])])
        tensor = result.tensor if isinstance(result, Stacked) else result
        (scaled,) = control_flow.when(is_large, lambda: [tensor * self(factor)], [tensor])
        scaled.set_shape(tensor.shape)
        return Stacked(scaled) if isinstance(result, Stacked) else scaled

    def _split_factor(self, factor: Ref) -> tuple[tf.Tensor, tf.Tensor]:
        if factor not in self._factors:
            with self._graph.as_default(), tf.control_dependencies(None):
                is_large = tf.abs(value := self(factor)) > 1
                self._factors[factor] = tf.where(is_large, tf.ones_like(value), value), is_large
        return self._factors[factor]

    def _apply(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        plain = lambda tensors: self._create(node, tensors)[1]
        if self._group and any(isinstance(value, Stacked) for value in inputs):
            return vectorize.apply(node, inputs, plain, self._group)
        return plain(inputs)

    def _create(self, node: Node, inputs: list[tf.Tensor]) -> tuple[tf.Operation, list[tf.Tensor]]:
        is_trained = node.op != "Conv2D" or node.inputs[0] in self._convolved
        op = (is_trained and winograd.emit(node, inputs)) or kernels.one_dnn(node, inputs)
        op = op or cross_entropy.by_log_softmax(node, inputs) or einsum.as_product(node, inputs)
        op = op or kernels.widened(node, inputs, self._create)
        graph = tf.compat.v1.get_default_graph()  # A loop's body may be asking.
        op = op or graph.create_op(node.op, list(inputs), attrs=dict(node.attrs))
        return op, op.outputs[: len(node.dtypes)]

    def _in_loop(self, value: Any) -> tf.Tensor:
        """Returns a value in the form that loops and branches carry."""
        return self._group.stack(value) if self._group else as_tensor(value)

    def _out_of_loop(self, tensors: Iterable[tf.Tensor]) -> list[Any]:
        return list(map(Stacked, tensors) if self._group else tensors)

    def _reduce(self, reduce: ir.Reduce, sequence: Any, start: list[Any]) -> tuple[Any, list[Any]]:
        shapes = [param.shape for param in reduce.step.params[: len(start)]]
        if self._group:
            shapes = [stacked_shape(shape) for shape in shapes]

        def step(state: list[tf.Tensor], item: Any) -> list[tf.Tensor]:
            args = self._out_of_loop([*state, *reduce.element.flatten(item)])
            return [self._in_loop(value) for value in self.call(reduce.step, args)]

        start = [self._in_loop(value) for value in start]
        done, state = sequences.reduce(sequence, reduce.element, start, shapes, step)
        return done, self._out_of_loop(state)

    def _while(self, loop: ir.While, args: list[Any]) -> tuple[Any, list[Any]]:
        """The loop carries its own state without the tape's stacks, the records, and the tape."""
        plan = Recurrence(loop, args, lambda node, inputs: self._create(node, inputs)[1][0])
        tape = Tape(loop, plan.step, args)
        places = [place for index, place in enumerate(loop.places) if index not in tape.stacks]
        start = [*(as_tensor(args[place]) for place in places), *plan.empty_records()]
        split = len(start)
        start += tape.start()

        def arguments(state: list[tf.Tensor]) -> list[Any]:
            return loop.arguments(args, tape.restored(state[: len(places)]))

        def tested(state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            (more,) = self.call(loop.test, arguments(state))
            return tf.reshape(tf.cast(more, tf.bool), []), state

        def advance(_: tf.Tensor, state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            run = lambda pops: self.call(tape.step, arguments(state), plan.shortcuts | pops)
            rest, results = tape.advance(state[split:], run)
            return tested([*plan.advanced(state[:split], results), *rest])

        shapes = [loop.step.params[place].shape for place in places]
        shapes += [handle.shape for handle in start[len(places) :]]
        done, end = control_flow.loop(lambda more: more, advance, *tested(start), shapes)
        return done, plan.finish(tape.restored(end[:split], tape.tracks(end[split:])))

    def _cond(
        self, cond: ir.Cond, dtypes: Sequence[tf.DType], predicate: Any, args: list[Any]
    ) -> list[Any]:
        def branch(body: ir.Body) -> Callable[[], list[tf.Tensor]]:
            return lambda: [self._in_loop(value) for value in self.call(body, args)]

        yes, no = branch(cond.yes), branch(cond.no)
        is_free = [not body.nodes and not self._group for body in (cond.yes, cond.no)]
        if isinstance(predicate, Stacked):  # Most often all the clients take the first branch.
            mixed = lambda: vectorize.choose(predicate, yes(), no())
            outputs = control_flow.cond(tf.reduce_all(predicate.tensor), (yes, mixed), dtypes)
        else:
            outputs = control_flow.cond(predicate, (yes, no), dtypes, is_free)
        return self._out_of_loop(outputs)

    def _map(self, mapping: ir.Map, handle: tf.Tensor) -> tf.Tensor:
        source = mapping.source

        @tf.autograph.experimental.do_not_convert
        def transform(*args: Any) -> Any:
            leaves = source.flatten(args if type(source.structure) is tuple else args[0])
            return mapping.target.pack(self.call(mapping.transform, leaves))

        dataset = tf.data.experimental.from_variant(handle, source.structure)
        return tf.data.experimental.to_variant(dataset.map(transform))
