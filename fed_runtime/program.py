"""Compiles a TFF computation into stages at the server and phases at the clients, in turn.

An aggregation runs in the first phase that can. Every other node runs as late as possible, so
that clients keep little from one phase to the next.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fed_core.imports import tf, tff
from fed_runtime import functions, tff_import, values
from fed_runtime import graph as ir
from fed_runtime.client_loop import ClientLoop
from fed_runtime.columns import Form, ListForm, PackedForm, StackedForm
from fed_runtime.emit import Emitter, is_constant, small_constant
from fed_runtime.functions import Function
from fed_runtime.graph import Node, Ref
from fed_runtime.profiles import Profile

Key = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Stage:
    """Work at the server."""

    function: Function
    inputs: list[Key]
    outputs: list[Key]


@dataclasses.dataclass(frozen=True)
class Phase:
    """Work at the clients.

    Attributes:
        loop: (groups, *shared, *accumulators, *columns' tensors) -> (*accumulators, *kept).
        merge: (*shared, *accumulators, *accumulators) -> accumulators.
        zeros: Where the accumulators start; `totals` is where they end.
        fetched: The kept values that the server needs.
        concats: For each CONCAT node, its start, its rows and its result.
        released: The values that no later phase needs.
        width: How many clients may be in one group.
    """

    loop: Function
    merge: Function | None
    shared: list[Key]
    zeros: list[Key]
    totals: list[Key]
    columns: dict[Key, Form]
    kept: dict[Key, StackedForm | ListForm]
    fetched: list[Key]
    concats: list[tuple[Key, Key, Key]]
    width: int
    released: list[Key] = dataclasses.field(default_factory=list)

    @property
    def reads_batches(self) -> bool:
        """Whether a group's clients must have batches of the same sizes."""
        return any(isinstance(form, PackedForm) for form in self.columns.values())


class Program:
    """A computation, compiled for the forms of its arguments' leaves; None is a shared leaf.

    Attributes:
        arguments: A key for each leaf of the argument.
        steps: The stages and phases; `phases` has the latter alone.
        results: For each leaf of the result its key, and whether it is at each client. Before the
            leaves of a value at each client stands None.
        ordered: Whether the clients must be folded in the cohort's order.
        library: The FunctionDefs that the computation brought along.
    """

    def __init__(
        self, comp: tff.Computation, forms: Sequence[Form | None], profile: Profile
    ) -> None:
        self._profile = profile
        self._forms: dict[Ref, Form] = {}
        self._specs: dict[Ref, tf.TensorSpec] = {}
        self._constants: dict[Ref, Any] = {}
        self.steps: list[Stage | Phase] = []
        self.phases: list[Phase] = []
        self.ordered = False

        graph, signature = ir.Graph(), comp.type_signature
        parameter = signature.parameter or tff.StructType([])
        arguments = [
            self._argument(graph, *leaf) for leaf in zip(values.leaf_specs(parameter), forms)
        ]
        function = tff_import.evaluate(graph, tff.framework.serialize_computation(comp), {})
        leaves = iter(values.flat(function(values.nested(parameter, iter(arguments)))))
        results = list(_placed(signature.result, leaves))
        self.arguments = [ref.key for ref in arguments]
        self.results = [result and (result[0].key, result[1]) for result in results]
        self.library = list(graph.library.values())
        functions.register(self.library)
        at = lambda clients: [r[0] for r in results if r and r[1] == clients]
        self._schedule(at(False), at(True))
        del self._forms, self._specs, self._constants  # They hold the whole graph.

    def _argument(self, graph: ir.Graph, spec: tf.TensorSpec, form: Form | None) -> Ref:
        with graph.at(ir.SHARED if form is None else ir.CLIENT):
            ref = graph.input(spec)
        if form is None:
            self._specs[ref] = spec
        else:
            self._forms[ref] = form
        return ref

    def _schedule(self, at_server: list[Ref], at_clients: list[Ref]) -> None:
        live, _ = ir.reach([*at_server, *at_clients], lambda node: True)
        by_epoch: dict[int, tuple[list[Node], list[Ref]]] = {}
        for node in live:
            if node.op in ir.AGGREGATES:
                by_epoch.setdefault(node.epoch - 1, ([], []))[0].append(node)
        for ref in at_clients:
            by_epoch.setdefault(ref.node.epoch, ([], []))[1].append(ref)

        # Who computes each node must be settled before anything is traced.
        done = {node for node in live if node.op == ir.INPUT or node.op in ir.AGGREGATES}

        def claim(roots: list[Ref], depth: int) -> tuple[list[Node], list[Ref]]:
            new = lambda node: node.depth == depth and (node not in done or is_constant(node))
            nodes, outside = ir.reach(roots, new)
            done.update(nodes)
            return nodes, [ref for ref in outside if ref.port >= 0]

        plan = []
        for _, (aggregates, fetched) in sorted(by_epoch.items()):
            nodes, outside = claim([*(r for n in aggregates for r in n.needs), *fetched], ir.CLIENT)
            shared = [ref for ref in outside if ref.node.depth == ir.SHARED]
            plan.append((claim(shared, ir.SHARED), (nodes, outside), shared, aggregates, fetched))
        last = claim(at_server, ir.SHARED)
        crossing = {ref for step in plan for ref in [*step[0][1], *step[1][1]]} | {
            *last[1],
            *at_server,
        }
        starts = {ref for node in live if node.op in ir.AGGREGATES for ref in _starts(node)}
        wanted = lambda ref: ref in starts or ref in at_server or not is_constant(ref.node)
        crossing = set(filter(wanted, crossing))

        for server, (nodes, outside), _, aggregates, fetched in plan:
            self._add_stage(*server, crossing)
            self._add_phase(nodes, outside, aggregates, fetched, crossing)
        self._add_stage(*last, crossing)
        needed: set[Key] = set()
        for phase in reversed(self.phases):
            phase.released.extend({*phase.columns, *phase.kept} - needed)
            needed.update(phase.columns)

    def _importer(
        self, refs: list[Ref]
    ) -> tuple[list[Ref], Callable[[Sequence[tf.Tensor]], Emitter]]:
        """Returns the shared values that must be arguments, and what makes an emitter of those."""
        refs = [ref for ref in refs if not is_constant(ref.node) and ref not in self._constants]
        known = lambda ref: tf.constant(self._constants[ref], ref.dtype)
        return refs, lambda args: Emitter(self._profile, known, dict(zip(refs, args)))

    def _add_stage(self, nodes: list[Node], outside: list[Ref], crossing: set[Ref]) -> None:
        outputs = [
            r for node in nodes for r in node.outputs if r in crossing and r not in self._specs
        ]
        inputs, emitter = self._importer(outside)

        def run(*args: tf.Tensor) -> list[tf.Tensor]:
            tensors = emitter(args).run(nodes, outputs)
            for ref, tensor in zip(outputs, tensors):
                self._specs[ref] = tf.TensorSpec(tensor.shape, tensor.dtype)
                if (known := small_constant(tensor)) is not None:
                    self._constants[ref] = known
            return tensors

        if outputs:
            function = Function(run, [self._specs[ref] for ref in inputs], self._profile)
            self.steps.append(Stage(function, _keys(inputs), _keys(outputs)))

    def _add_phase(
        self,
        nodes: list[Node],
        outside: list[Ref],
        aggregates: list[Node],
        fetched: list[Ref],
        crossing: set[Ref],
    ) -> None:
        folds = [node for node in aggregates if node.op != ir.CONCAT]
        concats = [node for node in aggregates if node.op == ir.CONCAT]
        fetched = list(dict.fromkeys([*fetched, *(node.inputs[1] for node in concats)]))
        later = [ref for node in nodes for ref in node.outputs if ref in crossing]
        columns = {ref: self._forms[ref] for ref in outside if ref.node.depth == ir.CLIENT}
        loop = ClientLoop(
            self._profile, nodes, columns, folds, list(dict.fromkeys(fetched + later))
        )
        shared, emitter = self._importer([ref for ref in outside if ref.node.depth == ir.SHARED])
        self._specs.update(
            {r: tf.TensorSpec(r.shape, r.dtype) for n in aggregates for r in n.outputs}
        )
        shared_specs = [self._specs[ref] for ref in shared]
        total_specs = [self._specs[ref] for ref in loop.accumulators]

        def run(groups: tf.Tensor, *args: tf.Tensor) -> list[tf.Tensor]:
            take = _taker(args)
            outer, totals = emitter(take(len(shared))), take(len(total_specs))
            feeds = {ref: take(len(form.specs())) for ref, form in columns.items()}
            return loop.emit(outer, groups, totals, feeds)

        def merge(*args: tf.Tensor) -> list[tf.Tensor]:
            take = _taker(args)
            outer, merged = emitter(take(len(shared))), []
            left, right = _taker(take(len(total_specs))), take
            for node in folds:
                pair = [*left(len(node.dtypes)), *right(len(node.dtypes))]
                merged += outer.call(node.bodies[1], pair) if node.bodies else [tf.add(*pair)]
            return merged

        feed_specs = [spec for form in columns.values() for spec in form.specs()]
        specs = [tf.TensorSpec([None], tf.int32), *shared_specs, *total_specs, *feed_specs]
        phase = Phase(
            loop=Function(run, specs, self._profile),
            merge=Function(merge, shared_specs + 2 * total_specs, self._profile) if folds else None,
            shared=_keys(shared),
            zeros=_keys([ref for node in folds for ref in _starts(node)]),
            totals=_keys(loop.accumulators),
            columns={ref.key: form for ref, form in columns.items()},
            kept={ref.key: loop.kept_forms[ref] for ref in loop.kept},
            fetched=_keys(fetched),
            concats=[(n.inputs[0].key, n.inputs[1].key, n.outputs[0].key) for n in concats],
            width=loop.width,
        )
        self._forms.update(loop.kept_forms)
        self.ordered |= loop.ordered
        self.steps.append(phase)
        self.phases.append(phase)


def _starts(aggregate: Node) -> Sequence[Ref]:
    return aggregate.inputs if aggregate.op == ir.FOLD else aggregate.inputs[:1]


def _keys(refs: Sequence[Ref]) -> list[Key]:
    return [ref.key for ref in refs]


def _taker(items: Sequence[Any]) -> Callable[[int], list[Any]]:
    """Returns a function that gives the next so many items."""
    rest = iter(items)
    return lambda count: list(itertools.islice(rest, count))


def _placed(type_: tff.Type, leaves: Any) -> Any:
    if isinstance(type_, tff.StructType):
        for part in type_:
            yield from _placed(part, leaves)
    else:
        each = values.at_each_client(type_)
        yield from [None] * each
        yield from ((next(leaves), each) for _ in values.leaf_types(type_))
