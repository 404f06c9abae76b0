"""The nodes of one dataflow graph for a whole federated computation.

A node's depth says how often it runs: once, for each client, or in a body such as a loop's. It is
the greatest depth among its inputs, so whatever depends on no client is computed once.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from fed_core.imports import tf
from fed_runtime.ir.elements import Element

SHARED, CLIENT = 0, 1
UNROUNDED = "_unrounded"  # An attribute of a `MatMul` whose inputs a device must not round to TF32.
Key = tuple[int, int]


class Ref(NamedTuple):
    """One output of a node. Port -1 stands for the node's effects."""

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
    def key(self) -> Key:
        """A hashable id that does not keep the node alive."""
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
        inputs = {node for node in nodes if isinstance(node.kind, Input)}
        used = {place for place, param in enumerate(params) if param.node in inputs}
        return cls(params, results, [n for n in nodes if n not in inputs], outside, depth, used)


@dataclasses.dataclass(frozen=True)
class Op:
    """One of TensorFlow's ops, with an `AttrValue` for each of its attributes."""

    name: str
    attrs: Mapping[str, Any]

    @property
    def identity(self) -> tuple:
        """A key that is equal for equal ops."""
        attrs = [attr.SerializeToString(deterministic=True) for attr in self.attrs.values()]
        return self.name, *attrs


@dataclasses.dataclass(frozen=True)
class Input:
    """An argument of the computation, or a body's parameter."""


@dataclasses.dataclass(frozen=True)
class After:
    """Returns its inputs unchanged, after the side effects in its `needs` have happened."""


@dataclasses.dataclass(frozen=True)
class Traced:
    """The tensors that a Python function makes of the inputs, when a back end traces it."""

    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Cond:
    """Takes (predicate, *arguments), and calls one of two bodies with the arguments."""

    yes: Body
    no: Body


@dataclasses.dataclass(frozen=True)
class While:
    """A loop that applies `step` while `test` holds. It returns the state's entries at `places`."""

    test: Body
    step: Body
    places: list[int]

    def arguments(self, start: Sequence[Any], changed: Sequence[Any]) -> list[Any]:
        """Returns the arguments of either body: `start`, with new values at `places`."""
        return list({**dict(enumerate(start)), **dict(zip(self.places, changed))}.values())


@dataclasses.dataclass(frozen=True)
class Reduce:
    """Takes (sequence, *state). `step` maps (*state, *element) to the next state."""

    step: Body
    element: Element


@dataclasses.dataclass(frozen=True)
class Map:
    """Takes a sequence. `transform` maps each `source` element to a `target` element."""

    transform: Body
    source: Element
    target: Element


@dataclasses.dataclass(frozen=True)
class Sum:
    """Takes (zeros, term), and adds the clients' terms up."""


@dataclasses.dataclass(frozen=True)
class Concat:
    """Takes (start, rows), and joins the clients' rows in the cohort's order."""


@dataclasses.dataclass(frozen=True)
class Fold:
    """Takes the start of the accumulators. `accumulate` adds a client, and `merge` a shard."""

    accumulate: Body
    merge: Body


AGGREGATES = (Sum, Concat, Fold)
Kind = Op | Input | After | Traced | Cond | While | Reduce | Map | Sum | Concat | Fold


def bodies_of(kind: Kind) -> list[Body]:
    """Returns the bodies of a kind of node."""
    return [field for field in vars(kind).values() if isinstance(field, Body)]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One operation of the graph. The order of the nodes' numbers is a topological order."""

    number: int
    kind: Kind
    inputs: tuple[Ref, ...]
    dtypes: tuple[tf.DType, ...]
    stateful: bool  # It has effects, which must happen, and in order.
    pinned: bool  # It stays at the depth where it was made, and is never merged with another.
    needs: tuple[Ref, ...]  # The inputs, what its bodies use from outside, and earlier effects.
    depth: int
    aggregations: int  # The longest chain of aggregations that leads to it, itself included.
    shapes: dict[int, tf.TensorShape] = dataclasses.field(default_factory=dict)

    @property
    def outputs(self) -> list[Ref]:
        """A reference to each result."""
        return [Ref(self, port) for port in range(len(self.dtypes))]

    @property
    def op(self) -> str:
        """The name of its TensorFlow op, or "" for another kind of node."""
        return self.kind.name if isinstance(self.kind, Op) else ""

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes of its TensorFlow op."""
        return self.kind.attrs if isinstance(self.kind, Op) else {}

    @property
    def is_constant(self) -> bool:
        """Whether it is a constant, which is emitted again wherever it is used."""
        return self.op == "Const"


def reach(roots: Iterable[Ref], inside: Callable[[Node], bool]) -> tuple[list[Node], list[Ref]]:
    """Returns the `inside` nodes that `roots` depend on, in order, and their outside inputs."""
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
    """Records a shape that the computation's types declare for `ref`, and returns `ref`."""
    ref.node.shapes[ref.port] = ref.shape.merge_with(shape)
    return ref


def keys(refs: Iterable[Ref]) -> list[Key]:
    """Returns the key of each reference."""
    return [ref.key for ref in refs]
