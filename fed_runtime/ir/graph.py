"""Builds the graph of a computation. Equal pure nodes are made once."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from fed_core.imports import tf
from fed_runtime.ir import nodes
from fed_runtime.ir.elements import Element
from fed_runtime.ir.nodes import CLIENT, SHARED, Body, Node, Ref, declare

_Attr = tf.compat.v1.AttrValue


class Result(NamedTuple):
    """One leaf of a computation's result."""

    ref: Ref
    at_clients: bool


class Computation(NamedTuple):
    """A whole computation as a graph.

    Attributes:
        arguments: An input for each leaf of the argument, and then for each large constant.
        results: The leaves of the result. Before those of a value at each client stands None.
        library: The FunctionDefs that its ops name.
    """

    arguments: list[Ref]
    results: list[Result | None]
    library: list[Any]


class Graph:
    """Creates the nodes of a graph, and tracks the current depth and side effects.

    With `static_shapes`, it keeps padding wherever dropping it would make a shape follow the data.
    """

    def __init__(self, *, static_shapes: bool = False) -> None:
        self.static_shapes = static_shapes
        self.library: dict[str, Any] = {}  # The FunctionDefs that nodes name.
        self.large_constants: dict[Ref, tf.Tensor] = {}
        self._numbers = itertools.count()
        self._known: dict[Hashable, Node] = {}
        self.depth = SHARED
        self._effects: list[Ref] = []

    def add(
        self,
        kind: nodes.Kind,
        inputs: Sequence[Ref],
        dtypes: Sequence[tf.DType],
        *,
        stateful: bool = False,
        random: bool = False,
        after: Sequence[Ref] = (),
    ) -> list[Ref]:
        """Returns a node's outputs."""
        bodies = nodes.bodies_of(kind)
        inner = [node for body in bodies for node in body.nodes]
        stateful = stateful or any(node.stateful for node in inner)
        # Handles stay where they were made, as they cannot travel between machines.
        has_handles = tf.variant in dtypes or tf.resource in dtypes
        pinned = stateful or random or has_handles or isinstance(kind, nodes.Input)
        pinned = pinned or any(node.pinned for node in inner)
        key = None
        if isinstance(kind, nodes.Op) and not pinned:
            key = (kind.identity, *inputs)
        if key in self._known:
            return self._known[key].outputs
        needs = (*inputs, *(ref for body in bodies for ref in body.outside), *after)
        depth = max([self.depth if pinned else SHARED, *(ref.node.depth for ref in needs)])
        aggregations = max((ref.node.aggregations for ref in needs), default=0)
        if isinstance(kind, nodes.AGGREGATES):
            depth, aggregations, stateful = SHARED, aggregations + 1, False
        number, ends = next(self._numbers), (tuple(inputs), tuple(dtypes))
        node = Node(number, kind, *ends, stateful, pinned, needs, depth, aggregations)
        if key:
            self._known[key] = node
        if stateful:
            self._effects.append(Ref(node, -1))
        return node.outputs

    def op(self, name: str, *inputs: Ref) -> Ref:
        """Returns the result of a pure TensorFlow op that keeps its inputs' type."""
        dtype = inputs[0].dtype
        return self.add(nodes.Op(name, {"T": _type(dtype)}), inputs, [dtype])[0]

    def cast(self, value: Ref, dtype: tf.DType) -> Ref:
        """Returns a value in another type."""
        attrs = {"SrcT": _type(value.dtype), "DstT": _type(dtype), "Truncate": _Attr(b=False)}
        return self.add(nodes.Op("Cast", attrs), [value], [dtype])[0]

    def concat(self, values: Sequence[Ref], axis: int) -> Ref:
        """Returns values joined along an axis."""
        dtype, index = values[0].dtype, _type(tf.int32)
        constant = {"value": _Attr(tensor=tf.make_tensor_proto(axis, tf.int32)), "dtype": index}
        inputs = [*values, *self.add(nodes.Op("Const", constant), [], [tf.int32])]
        attrs = {"N": _Attr(i=len(values)), "T": _type(dtype), "Tidx": index}
        return self.add(nodes.Op("ConcatV2", attrs), inputs, [dtype])[0]

    def traced(self, function: Callable[..., Any], dtype: tf.DType, *inputs: Ref) -> Ref:
        """Returns the one tensor that a pure function makes of `inputs`."""
        return self.add(nodes.Traced(function), inputs, [dtype])[0]

    def input(self, spec: tf.TensorSpec) -> Ref:
        """Returns a new argument at the current depth."""
        return declare(self.add(nodes.Input(), (), [spec.dtype])[0], spec.shape)

    def large_constant(self, value: tf.Tensor) -> Ref:
        """Returns an input that every call must be given this value for.

        TensorFlow would keep a dozen copies of it as a `Const`, one for each form of its function.
        """
        with self.at(SHARED):
            ref = self.input(tf.TensorSpec(value.shape, value.dtype))
        self.large_constants[ref] = value
        return ref

    @contextlib.contextmanager
    def at(self, depth: int) -> Iterator[None]:
        """Within the block, inputs and effects are made at this depth."""
        outer, self.depth = self.depth, depth
        try:
            yield
        finally:
            self.depth = outer

    def with_effects(self, build: Callable[[], list[Ref]]) -> list[Ref]:
        """Calls `build`, and makes its results depend on the stateful nodes that it created."""
        first = next(self._numbers)
        outer, self._effects = self._effects, []
        results = build()
        effects, self._effects = self._effects, outer
        if not effects:
            return results
        # Results that are only passed through are not wrapped, so that later passes can see that.
        tied = [ref for ref in results if ref.node.number > first] or results
        done = self.add(nodes.After(), tied, [ref.dtype for ref in tied], after=effects)
        renamed = {old: declare(new, old.shape) for old, new in zip(tied, done)}
        return [renamed.get(ref, ref) for ref in results]

    def body(self, specs: Sequence[tf.TensorSpec], build: Callable[[list[Ref]], list[Ref]]) -> Body:
        """Returns the body that `build` makes from parameters of these specs."""
        depth = max(self.depth, CLIENT) + 1
        with self.at(depth):
            params = [self.input(spec) for spec in specs]
            results = self.with_effects(lambda: build(params))
        return Body.of(params, results, depth)

    def reduce(
        self,
        sequence: Ref,
        start: list[Ref],
        specs: Sequence[tf.TensorSpec],
        element: Element,
        step: Callable[[list[Ref], list[Ref]], list[Ref]],
    ) -> list[Ref]:
        """Returns the state after `step` has seen each element."""

        def loop(moving: list[int]) -> Body:
            def build(params: list[Ref]) -> list[Ref]:
                state = {**dict(enumerate(start)), **dict(zip(moving, params))}
                results = step(list(state.values()), params[len(moving) :])
                return [results[i] for i in moving]

            return self.body([*(specs[i] for i in moving), *element.specs], build)

        moving = list(range(len(start)))
        body = loop(moving)
        changed = [i for i in moving if body.results[i] != body.params[i]]
        if changed != moving:  # State that is only handed through leaves the loop.
            moving, body = changed, loop(changed)
        inputs = [sequence, *(start[i] for i in moving)]
        dtypes = [specs[i].dtype for i in moving]
        ends = dict(zip(moving, self.add(nodes.Reduce(body, element), inputs, dtypes)))
        return [declare(ends.get(i, ref), specs[i].shape) for i, ref in enumerate(start)]


def _type(dtype: tf.DType) -> Any:
    return _Attr(type=dtype.as_datatype_enum)
