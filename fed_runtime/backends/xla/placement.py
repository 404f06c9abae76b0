"""The pass that divides a phase between the device and the host.

A loop over a client's batches goes to the device if XLA can compute it, with all that follows from
it as far as XLA can. What the loop needs and XLA cannot compute comes before it, on the host.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from fed_runtime.backends.xla.analysis import Analysis
from fed_runtime.backends.xla.facts import Array
from fed_runtime.execution.columns import Form, PackedForm
from fed_runtime.ir import nodes as ir
from fed_runtime.ir import schedule
from fed_runtime.ir.nodes import Node, Ref
from fed_runtime.ir.schedule import Phase

_MAX_BATCH_ROWS = 1 << 15  # The analysis computes shapes for each number of rows up to the most.


@dataclasses.dataclass
class Part:
    """Some of a phase's work, itself in the form of a phase.

    Attributes:
        loop: For a part on the device, its loop over batches.
        gates: For a part on the host, the columns that it reads only in a branch, each with the
            predicate of that branch. Other clients' values need not leave the device.
    """

    work: Phase
    loop: Node | None = None
    gates: dict[Ref, Ref] = dataclasses.field(default_factory=dict)


def batch_facts(form: PackedForm, batch_rows: int) -> list[Array]:
    """Returns the leaves of one batch, which is padded unless its type fixes its size."""
    fixed = max(leaf.shape[0] or 0 for leaf in form.leaves)
    padded = {} if fixed else {0: 1}
    return [
        Array(leaf.dtype, (fixed or batch_rows, *leaf.shape[1:]), padded) for leaf in form.leaves
    ]


class Placement:
    """Divides one program's phases, in their order.

    Attributes:
        notes: Which work stays on the host, and why.
        warnings: Those of the notes that are about a loop, which is most of a round's work.
    """

    def __init__(self, analysis: Analysis, forms: Mapping[Ref, Form]) -> None:
        self._analysis, self._forms = analysis, forms
        self._on_device: set[Ref] = set()
        self.notes: list[str] = []
        self.warnings: list[str] = []

    def left_loop(self, reason: str) -> None:
        """Records that a loop over batches falls back to the CPU, and why."""
        self.warnings.append(f"a loop over a client's batches, as {reason}")
        self.notes.append(self.warnings[-1])

    def divide(self, phase: Phase) -> list[Part]:
        """Returns the parts, in the order in which they run."""
        own = set(phase.nodes)
        needs = [ref for node in [*own, *phase.aggregates] for ref in node.needs]
        done = {ref.node for ref in [*needs, *phase.columns]} - own
        folds, parts = list(phase.folds), []
        for loop in self._analyze(phase):
            before, _ = ir.reach(loop.needs, lambda node: node in own and node not in done)
            if on_host := [Ref(node, -1) for node in before if node in self._analysis.refused]:
                parts.append(Part(schedule.claim_phase([], [], on_host, done)))
            following = self._following(loop, phase.nodes, done)
            sums = [
                n for n in folds if isinstance(n.kind, ir.Sum) and n.inputs[1].node in following
            ]
            folds = [node for node in folds if node not in sums]
            work = schedule.claim_phase(sums, [], [Ref(node, -1) for node in following], done)
            parts.append(Part(work, loop))
            self._on_device.update(ref for node in work.nodes for ref in node.outputs)

        rest = [node for node in phase.nodes if node not in done]
        fetched = [ref for ref in phase.fetched if ref not in self._on_device]
        # Work that does not follow from a loop is left too, though nothing refused it.
        causes = [refusal.reason for refusal in map(self._analysis.refused.get, rest) if refusal]
        if parts and (causes or folds):
            cause = (*causes, "it is folded by a function of its own")[0]
            self.notes.append(f"the aggregator's work on each update, as for any codec ({cause})")
        gates = self._gates(rest, [*fetched, *(ref for node in folds for ref in node.needs)])
        if predicates := [ref for ref in gates.values() if ref.node not in done]:
            parts.append(Part(schedule.claim_phase([], [], predicates, done)))
        if rest or folds or fetched:
            work = schedule.claim_phase(folds, fetched, [Ref(node, -1) for node in rest], done)
            parts.append(Part(work, gates=gates))
        schedule.link([part.work for part in parts], [*phase.kept, *phase.columns, *gates.values()])
        return parts

    def _analyze(self, phase: Phase) -> list[Node]:
        """Decides on the nodes that could be on the device, and returns the loops that are."""
        analysis = self._analysis
        loops = [node for node in phase.nodes if isinstance(node.kind, ir.Reduce)]
        own = set(phase.nodes)
        before_loops = set(ir.reach([Ref(node, -1) for node in loops], own.__contains__)[0])
        for node in phase.nodes if loops else []:
            causes = [analysis.refused.get(ref.node) for ref in node.needs if ref.node in own]
            if isinstance(node.kind, ir.Reduce):
                self._analyze_loop(node, node.kind)
            elif node not in before_loops and (cause := next(filter(None, causes), None)):
                analysis.refuse(node, cause.reason)
            else:
                analysis.visit(node)
        for refusal in filter(None, map(analysis.refused.get, loops)):
            self.left_loop(refusal.reason)
        return [node for node in loops if node not in analysis.refused]

    def _analyze_loop(self, node: Node, loop: ir.Reduce) -> None:
        form = self._forms.get(node.inputs[0])
        if not isinstance(form, PackedForm):
            reason = "its data is a tf.data pipeline or has rows of no fixed shape"
            self._analysis.refuse(node, f"{reason} (fed_runtime.batched gives arrays)")
        elif not all(leaf.dtype.is_bool or leaf.dtype.is_numeric for leaf in form.leaves):
            self._analysis.refuse(node, "its data has strings")
        elif self._analysis.batch_rows > _MAX_BATCH_ROWS:
            self._analysis.refuse(node, f"a batch has over {_MAX_BATCH_ROWS:,} rows")
        else:
            # The form's leaves are in the type's order, which the loop's parameters may not be.
            batch = batch_facts(form, self._analysis.batch_rows)
            order = loop.element.flatten(form.element.pack(range(len(batch))))
            self._analysis.visit_loop(node, loop, [batch[place] for place in order])

    def _following(self, loop: Node, nodes: Sequence[Node], done: set[Node]) -> set[Node]:
        """Returns the loop and the nodes after it that the device can compute without the host."""
        possible, following = set[Node](), {loop}
        for node in nodes:
            sources = {ref.node for ref in node.needs if ref.node.depth == ir.CLIENT} - done
            is_other_loop = isinstance(node.kind, ir.Reduce) and node is not loop
            if node not in self._analysis.refused and not is_other_loop and sources <= possible:
                possible.add(node)
                following.update([node] if sources & following else [])
        return following

    def _gates(self, nodes: Sequence[Node], other_uses: Sequence[Ref]) -> dict[Ref, Ref]:
        """Maps the device's values that `nodes` read only inside one branch to its predicate."""
        predicates: dict[Ref, set[Ref | None]] = {ref: {None} for ref in other_uses}
        for node in nodes:
            ungated = node.needs
            if isinstance(cond := node.kind, ir.Cond):
                args = node.inputs[1:]
                ungated = (
                    node.inputs[0],
                    *(args[place] for place in cond.no.used),
                    *cond.no.outside,
                )
                for ref in [*(args[place] for place in cond.yes.used), *cond.yes.outside]:
                    predicates.setdefault(ref, set()).add(node.inputs[0])
            for ref in ungated:
                predicates.setdefault(ref, set()).add(None)
        gates = {}
        for ref, (predicate, *others) in predicates.items():
            is_gated = predicate is not None and not others and predicate.node.depth == ir.CLIENT
            if predicate and is_gated and ref in self._on_device:
                gates[ref] = predicate
        # A value that a predicate itself needs is needed for every client.
        _, needed = ir.reach(gates.values(), set(nodes).__contains__)
        return {ref: predicate for ref, predicate in gates.items() if ref not in needed}
