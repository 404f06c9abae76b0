"""Writes nodes of our graph into the TensorFlow function being traced."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fed_core.imports import tf
from fed_runtime import control_flow, kernels, sequences, vectorize
from fed_runtime import graph as ir
from fed_runtime.graph import Node, Ref
from fed_runtime.profiles import Profile
from fed_runtime.sequences import Packed, as_tensor
from fed_runtime.vectorize import NotVectorizedError, Stacked


def is_constant(node: Node) -> bool:
    """Tells whether a node is made anew wherever it is used, so that its value is known there."""
    return node.op == "Const"


def small_constant(value: Any) -> Any:
    """Returns the value of a tensor such as a shape, if it is known while tracing; else None."""
    if isinstance(value, tf.Tensor) and value.dtype.is_integer and value.shape.is_fully_defined():
        return tf.get_static_value(value) if value.shape.num_elements() <= 16 else None
    return None


class Emitter:
    """Holds the values of one function or loop body. Those not found here come from `outer`.

    With a `width`, the number of clients in a group, values may be `Stacked`, and nodes that use
    them are computed for the whole group at once, or raise `NotVectorizedError`.
    """

    def __init__(
        self,
        profile: Profile,
        outer: Callable[[Ref], Any],
        given: Mapping[Ref, Any] | None = None,
        width: tf.Tensor | None = None,
    ) -> None:
        self.values = dict(given or {})
        self._profile, self._outer, self._width = profile, outer, width
        self._graph = tf.compat.v1.get_default_graph()
        self._last_effect: list[Any] = []
        self._users: collections.Counter = collections.Counter()

    def __call__(self, ref: Ref) -> Any:
        if ref not in self.values:
            with self._graph.as_default(), tf.control_dependencies(None):  # A body may be asking.
                self.values[ref] = self._fetch(ref)
        return self.values[ref]

    def _fetch(self, ref: Ref) -> Any:
        if is_constant(ref.node):
            return self._create(ref.node, [])[1][0]
        value = self._outer(ref)
        known = small_constant(value)
        return value if known is None else tf.constant(known, ref.dtype)

    def emit(self, nodes: Sequence[Node], roots: Iterable[Ref], partly: bool = False) -> list[Node]:
        """Emits nodes in their order. With `partly`, returns those that are not vectorized."""
        self._users.update([*roots, *(ref for node in nodes for ref in node.needs)])
        left = []
        for node in nodes:
            try:
                if not is_constant(node):
                    self._emit(node)
            except NotVectorizedError:
                if not partly:
                    raise
                left.append(node)
        return left

    def run(self, nodes: Sequence[Node], results: Sequence[Ref]) -> list[Any]:
        """Emits nodes, and returns `results` as tensors or `Stacked`."""
        self.emit(nodes, results)
        return [as_tensor(self(ref)) for ref in results]

    def call(self, body: ir.Body, args: Sequence[Any]) -> list[Any]:
        """Emits a body, and returns its results."""
        inner = Emitter(self._profile, self, dict(zip(body.params, args, strict=True)), self._width)
        return inner.run(body.nodes, body.results)

    def _emit(self, node: Node) -> None:
        if self._width is not None and (node.pinned or node.op == ir.AFTER):
            raise NotVectorizedError
        inputs = [self(ref) for ref in node.inputs]
        with tf.control_dependencies(self._last_effect):  # It may be an assertion that guards this.
            done, outputs = self._outputs(node, inputs)
        if node.stateful:
            self._last_effect = [done]
        for ref, value in zip(node.outputs, outputs, strict=True):
            if isinstance(value, Stacked):
                value.tensor.set_shape(vectorize.stacked_shape(ref.shape))
            elif isinstance(value, tf.Tensor) and ref.shape.rank is not None:
                value.set_shape(ref.shape)
            self.values[ref] = value

    def _outputs(self, node: Node, inputs: list[Any]) -> tuple[Any, Sequence[Any]]:
        """Returns something that is ready once the node has run, and the node's outputs."""
        if node.op == ir.AFTER:  # A tf.function runs every effect in it anyway.
            return None, inputs
        if node.op == ir.REDUCE:
            return self._reduce(node, inputs[0], inputs[1:])
        if node.op == ir.WHILE:
            return self._while(node, inputs)
        if node.op == ir.COND:
            outputs = self._cond(node, inputs[0], inputs[1:])
            return outputs[0], outputs
        if faster := kernels.scaled_product(node, inputs, self._users, self, self._apply):
            return None, faster
        if self._width is not None and any(isinstance(x, Stacked | Packed) for x in inputs):
            return None, self._apply(node, inputs)
        inputs = [as_tensor(value) for value in inputs]
        if node.op == ir.MAP:
            outputs = [self._map(node, inputs[0])]
        elif node.op == ir.PYTHON:
            outputs = [node.detail(*inputs)]
        elif node.op in ("Shape", "ShapeN"):  # Folded where they are known.
            outputs = [tf.shape(value, node.dtypes[0]) for value in inputs]
        else:
            return self._create(node, inputs)
        return outputs[0], outputs

    def _apply(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        plain = lambda tensors: self._create(node, tensors)[1]
        if any(isinstance(value, Stacked | Packed) for value in inputs):
            return vectorize.apply(node, inputs, plain, self._width)
        return plain(inputs)

    def _create(self, node: Node, inputs: list[tf.Tensor]) -> tuple[tf.Operation, list[tf.Tensor]]:
        op = None
        if self._profile.one_dnn:
            op = kernels.widened(node, inputs, self._create) or kernels.one_dnn(node, inputs)
        op = op or self._graph.create_op(node.op, list(inputs), attrs=dict(node.attrs))
        return op, op.outputs[: len(node.dtypes)]

    def _in_loop(self, value: Any) -> tf.Tensor:
        """Returns a value in the form that loops and branches carry."""
        return as_tensor(value) if self._width is None else vectorize.stack(value, self._width)

    def _out_of_loop(self, tensors: Iterable[tf.Tensor]) -> list[Any]:
        return list(tensors if self._width is None else map(Stacked, tensors))

    def _reduce(self, node: Node, sequence: Any, start: list[Any]) -> tuple[Any, list[Any]]:
        body, element = node.bodies[0], node.detail
        shapes = [param.shape for param in body.params[: len(start)]]
        if self._width is not None:
            if not isinstance(sequence, Packed):
                raise NotVectorizedError
            shapes = [vectorize.stacked_shape(shape) for shape in shapes]

        def step(state: list[tf.Tensor], item: Any) -> list[tf.Tensor]:
            args = self._out_of_loop([*state, *element.flatten(item)])
            return [self._in_loop(value) for value in self.call(body, args)]

        start = [self._in_loop(value) for value in start]
        done, state = sequences.reduce(sequence, element, start, shapes, step)
        return done, self._out_of_loop(state)

    def _while(self, node: Node, args: list[Any]) -> tuple[Any, list[Any]]:
        if self._width is not None:
            raise NotVectorizedError
        (test, step), places = node.bodies, node.detail

        def call(body: ir.Body, state: list[tf.Tensor]) -> list[tf.Tensor]:
            return self.call(
                body, list({**dict(enumerate(args)), **dict(zip(places, state))}.values())
            )

        def tested(state: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            return tf.reshape(tf.cast(call(test, state)[0], tf.bool), []), state

        start = tested([as_tensor(args[place]) for place in places])
        shapes = [step.params[place].shape for place in places]
        advance = lambda _, state: tested(call(step, state))
        return control_flow.loop(lambda more: more, advance, *start, shapes)

    def _cond(self, node: Node, predicate: Any, args: list[Any]) -> list[Any]:
        def branch(index: int) -> Callable[[], list[tf.Tensor]]:
            return lambda: [self._in_loop(value) for value in self.call(node.bodies[index], args)]

        yes, no = branch(0), branch(1)
        is_free = [not body.nodes and self._width is None for body in node.bodies]
        if isinstance(predicate, Stacked):  # Most often all the clients take the first branch.
            if vectorize.can_fail(node):
                raise NotVectorizedError
            mixed = lambda: vectorize.choose(predicate, yes(), no())
            outputs = control_flow.cond(tf.reduce_all(predicate.tensor), (yes, mixed), node.dtypes)
        else:
            outputs = control_flow.cond(predicate, (yes, no), node.dtypes, is_free)
        return self._out_of_loop(outputs)

    def _map(self, node: Node, handle: tf.Tensor) -> tf.Tensor:
        source, target = node.detail

        @tf.autograph.experimental.do_not_convert
        def transform(*args: Any) -> Any:
            unpacked = type(source.structure) is tuple
            return target.pack(
                self.call(node.bodies[0], source.flatten(args if unpacked else args[0]))
            )

        dataset = tf.data.experimental.from_variant(handle, source.structure)
        return tf.data.experimental.to_variant(dataset.map(transform))
