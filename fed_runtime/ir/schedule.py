"""Cuts a graph at its aggregations, into stages at the server and phases at the clients.

An aggregation runs in the first phase that can. Every other node runs as late as possible, so
that clients keep little from one phase to the next.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from fed_runtime.ir import nodes as ir
from fed_runtime.ir.graph import Computation
from fed_runtime.ir.nodes import Node, Ref


@dataclasses.dataclass
class Stage:
    """Work at the server."""

    nodes: list[Node]
    inputs: list[Ref]
    outputs: list[Ref] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Phase:
    """Work at each client.

    Attributes:
        nodes: What each client computes.
        shared: The server's values that it needs.
        columns: The values that each client brings, from the argument or from an earlier phase.
        aggregates: The aggregations that end it.
        fetched: The clients' values that the server needs.
        kept: Those, and the values that later phases need.
        released: The columns and kept values that no later phase needs.
    """

    nodes: list[Node]
    shared: list[Ref]
    columns: list[Ref]
    aggregates: list[Node]
    fetched: list[Ref]
    kept: list[Ref] = dataclasses.field(default_factory=list)
    released: list[Ref] = dataclasses.field(default_factory=list)

    @property
    def folds(self) -> list[Node]:
        """The aggregations that have accumulators."""
        return [node for node in self.aggregates if not isinstance(node.kind, ir.Concat)]

    @property
    def concats(self) -> list[Node]:
        """The aggregations that join fetched rows."""
        return [node for node in self.aggregates if isinstance(node.kind, ir.Concat)]

    @property
    def accumulators(self) -> list[Ref]:
        """The results of the folds."""
        return [ref for node in self.folds for ref in node.outputs]


def starts(aggregate: Node) -> Sequence[Ref]:
    """Returns the values that an aggregation starts from."""
    return aggregate.inputs if isinstance(aggregate.kind, ir.Fold) else aggregate.inputs[:1]


def schedule(computation: Computation) -> list[Stage | Phase]:
    """Returns the steps of a computation."""
    results = [result for result in computation.results if result]
    live, _ = ir.reach([result.ref for result in results], lambda _: True)
    at_server = [result.ref for result in results if not result.at_clients]
    aggregates, fetched = collections.defaultdict(list), collections.defaultdict(list)
    for node in live:
        if isinstance(node.kind, ir.AGGREGATES):
            aggregates[node.aggregations - 1].append(node)
    for ref in (result.ref for result in results if result.at_clients):
        fetched[ref.node.aggregations].append(ref)

    done = {node for node in live if isinstance(node.kind, (ir.Input, *ir.AGGREGATES))}
    stages, phases = [], []
    for level in sorted({*aggregates, *fetched}):
        phases.append(claim_phase(aggregates[level], fetched[level], (), done))
        stages.append(Stage(*_claim(phases[-1].shared, ir.SHARED, done)))
    stages.append(Stage(*_claim(at_server, ir.SHARED, done)))
    link(phases)

    # A constant is made anew inside each function, and is an output only where Python needs it.
    inputs = [ref for stage in stages for ref in stage.inputs]
    inputs += [ref for phase in phases for ref in phase.shared]
    wanted = {ref for ref in inputs if not ref.node.is_constant} | {*at_server}
    wanted |= {ref for phase in phases for node in phase.aggregates for ref in starts(node)}
    for stage in stages:
        stage.outputs = [ref for node in stage.nodes for ref in node.outputs if ref in wanted]
        wanted -= {*stage.outputs}
    steps: list[Stage | Phase] = [stages[0]]
    for phase, stage in zip(phases, stages[1:]):
        steps += [phase, stage]
    return [step for step in steps if isinstance(step, Phase) or step.outputs]


def claim_phase(
    aggregates: list[Node], fetched: list[Ref], others: Iterable[Ref], done: set[Node]
) -> Phase:
    """Returns a phase of the nodes that these need and that are not `done`; adds them to it."""
    rows = [node.inputs[1] for node in aggregates if isinstance(node.kind, ir.Concat)]
    roots = [*(ref for node in aggregates for ref in node.needs), *fetched, *others]
    nodes, outside = _claim(roots, ir.CLIENT, done)
    shared = [ref for ref in outside if ref.node.depth == ir.SHARED]
    columns = [ref for ref in outside if ref.node.depth == ir.CLIENT]
    return Phase(nodes, shared, columns, aggregates, list(dict.fromkeys([*fetched, *rows])))


def link(phases: Sequence[Phase], needed_later: Iterable[Ref] = ()) -> None:
    """Fills in what each of a series of phases keeps and releases."""
    needed = set(needed_later)
    for phase in reversed(phases):
        later = [ref for node in phase.nodes for ref in node.outputs if ref in needed]
        phase.kept = list(dict.fromkeys([*phase.fetched, *later]))
        phase.released = [ref for ref in [*phase.columns, *phase.kept] if ref not in needed]
        needed.update(phase.columns)


def _claim(roots: Iterable[Ref], depth: int, done: set[Node]) -> tuple[list[Node], list[Ref]]:
    def is_new(node: Node) -> bool:
        return node.depth == depth and (node not in done or node.is_constant)

    nodes, outside = ir.reach(roots, is_new)
    done.update(nodes)
    return nodes, [ref for ref in outside if ref.port >= 0]
