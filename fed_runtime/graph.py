"""One dataflow graph for a whole federated computation, with a node for each TensorFlow op.

A node's depth says how often it runs: once, for each client, or in a body such as a loop's. It is
the greatest depth among its inputs, so whatever depends on no client is computed once. Equal pure
nodes are made once.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from fed_core.imports import tf

SHARED, CLIENT = 0, 1

# Our own ops. TensorFlow's names have no colon.
INPUT = ":input"  # An argument, or a body's parameter.
AFTER = ":after"  # Its inputs, once the effects among its needs have happened.
PYTHON = ":python"  # What `detail`, a function of tensors, returns.
COND = ":cond"  # (predicate, *arguments), with two bodies.
WHILE = ":while"  # (*state), with a test and a step; `detail` has the places that it changes.
REDUCE = ":reduce"  # (sequence, *state), with the body (*state, *element) -> state.
MAP = ":map"  # (sequence), with the body (*element) -> element.
SUM = ":sum"  # (zeros, term): the clients' terms added up.
CONCAT = ":concat"  # (start, rows): the clients' rows joined in cohort order.
FOLD = ":fold"  # (*zero), with the bodies accumulate and merge.
AGGREGATES = (SUM, CONCAT, FOLD)


class Ref(NamedTuple):
    """One output of a node."""

    node: "Node"
    port: int

    @property
    def dtype(self) -> tf.DType:
        """The type of its elements."""
        return self.node.dtypes[self.port]

    @property
    def shape(self) -> tf.TensorShape:
        """Its shape, as far as the computation declares it."""
        return self.node.shapes.get(self.port, tf.TensorShape(None))

    @property
    def key(self) -> tuple[int, int]:
        """A name for it that holds nothing alive."""
        return self.node.number, self.port


class Body(NamedTuple):
    """A function within the graph. Its nodes may also use values from outside."""

    params: list[Ref]
    results: list[Ref]
    nodes: list["Node"]
    outside: list[Ref]
    depth: int
    used: set[int]  # The places of the parameters that the results need.

    @classmethod
    def of(cls, params: list[Ref], results: list[Ref], depth: int) -> Self:
        """Returns the body that computes `results`."""
        nodes, outside = reach(results, lambda node: node.depth >= depth)
        inputs = {node for node in nodes if node.op == INPUT}
        used = {place for place, param in enumerate(params) if param.node in inputs}
        return cls(params, results, [n for n in nodes if n not in inputs], outside, depth, used)


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An op. Running nodes in the order of their numbers respects data and effects."""

    number: int
    op: str
    inputs: tuple[Ref, ...]
    dtypes: tuple[tf.DType, ...]
    attrs: dict[str, Any]
    bodies: tuple[Body, ...]
    detail: Any
    stateful: bool  # It has effects, which must happen, and in order.
    pinned: bool  # It runs each time that the place where it was made does.
    needs: tuple[Ref, ...]  # The inputs, what its bodies use from outside, and earlier effects.
    depth: int
    epoch: int  # How many aggregations in a row precede it.
    shapes: dict[int, tf.TensorShape] = dataclasses.field(default_factory=dict)

    @property
    def outputs(self) -> list[Ref]:
        """A reference to each result."""
        return [Ref(self, port) for port in range(len(self.dtypes))]


def reach(roots: Iterable[Ref], inside: Callable[[Node], bool]) -> tuple[list[Node], list[Ref]]:
    """Returns the nodes `inside` that `roots` need, in order, and what they need from outside."""
    nodes: set[Node] = set()
    outside: dict[Ref, None] = {}
    pending = list(roots)
    while pending:
        ref = pending.pop()
        if not inside(ref.node):
            outside[ref] = None
        elif ref.node not in nodes:
            nodes.add(ref.node)
            pending += ref.node.needs
    return sorted(nodes, key=lambda node: node.number), list(outside)


def declare(ref: Ref, shape: Any) -> Ref:
    """Records a shape that the computation promises."""
    ref.node.shapes[ref.port] = ref.shape.merge_with(shape)
    return ref


class Graph:
    """Makes nodes."""

    def __init__(self) -> None:
        self.library: dict[str, Any] = {}  # The FunctionDefs that nodes name.
        self._numbers = itertools.count()
        self._known: dict[Hashable, Node] = {}
        self.depth = SHARED
        self._effects: list[Ref] = []

    def add(
        self,
        op: str,
        inputs: Sequence[Ref],
        dtypes: Sequence[tf.DType],
        attrs: dict[str, Any] | None = None,
        *,
        bodies: Sequence[Body] = (),
        detail: Any = None,
        stateful: bool = False,
        random: bool = False,
        after: Sequence[Ref] = (),
        identity: Hashable = None,
    ) -> list[Ref]:
        """Returns a node's outputs. Pure nodes with the same inputs and `identity` are one."""
        inner = [node for body in bodies for node in body.nodes]
        stateful = stateful or any(node.stateful for node in inner)
        # Handles stay where they were made, as they cannot travel between machines.
        has_handles = tf.variant in dtypes or tf.resource in dtypes
        pinned = stateful or random or has_handles or op == INPUT or any(n.pinned for n in inner)
        key = None if identity is None or pinned else (op, tuple(inputs), identity)
        if key in self._known:
            return self._known[key].outputs
        needs = (*inputs, *(ref for body in bodies for ref in body.outside), *after)
        depth = max([self.depth if pinned else SHARED, *(ref.node.depth for ref in needs)])
        epoch = max((ref.node.epoch for ref in needs), default=0)
        if op in AGGREGATES:
            depth, epoch, stateful = SHARED, epoch + 1, False
        node = Node(
            *(next(self._numbers), op, tuple(inputs), tuple(dtypes), attrs or {}, tuple(bodies)),
            *(detail, stateful, pinned, needs, depth, epoch),
        )
        if key:
            self._known[key] = node
        if stateful:
            self._effects.append(Ref(node, -1))
        return node.outputs

    def op(self, op: str, *inputs: Ref) -> Ref:
        """Returns the result of a pure TensorFlow op that keeps its inputs' type."""
        attrs = {"T": tf.compat.v1.AttrValue(type=inputs[0].dtype.as_datatype_enum)}
        return self.add(op, inputs, [inputs[0].dtype], attrs, identity=())[0]

    def python(self, fn: Callable[..., Any], dtype: tf.DType, *inputs: Ref) -> Ref:
        """Returns the one tensor that a pure function makes of `inputs`."""
        return self.add(PYTHON, inputs, [dtype], detail=fn)[0]

    def input(self, spec: tf.TensorSpec) -> Ref:
        """Returns a new argument at the current depth."""
        return declare(self.add(INPUT, (), [spec.dtype])[0], spec.shape)

    @contextlib.contextmanager
    def at(self, depth: int) -> Iterator[None]:
        """Within the block, inputs and effects are made at this depth."""
        outer, self.depth = self.depth, depth
        try:
            yield
        finally:
            self.depth = outer

    def with_effects(self, build: Callable[[], list[Ref]]) -> list[Ref]:
        """Returns what `build` does, tied to the stateful nodes that it made on the way."""
        first = next(self._numbers)
        outer, self._effects = self._effects, []
        results = build()
        effects, self._effects = self._effects, outer
        if not effects:
            return results
        # What is only handed through stays recognizable as such.
        tied = [ref for ref in results if ref.node.number > first] or results
        done = self.add(AFTER, tied, [ref.dtype for ref in tied], after=effects)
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
        element: Any,
        step: Callable[[list[Ref], list[Ref]], list[Ref]],
    ) -> list[Ref]:
        """Returns the state after `step` has seen each element; see `sequences.Element`."""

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
        ends = dict(zip(moving, self.add(REDUCE, inputs, dtypes, bodies=[body], detail=element)))
        return [declare(ends.get(i, ref), specs[i].shape) for i, ref in enumerate(start)]
