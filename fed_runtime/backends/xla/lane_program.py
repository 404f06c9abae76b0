"""Lowers a part of a phase to the three functions that the worker runs in lanes."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends.xla import hlo
from fed_runtime.backends.xla.analysis import Analysis
from fed_runtime.backends.xla.emit import Emitter
from fed_runtime.backends.xla.facts import Array, Padding, as_array
from fed_runtime.backends.xla.placement import batch_facts
from fed_runtime.execution.columns import PackedForm
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Key, Node, Ref, keys
from fed_runtime.ir.schedule import Phase
from fed_xla.records import WORD_BYTES, Layout, Records

_MAX_SMALL_BYTES = 1 << 12  # Larger values stay on the device until the host asks for them.
_FAILED = Array(tf.bool, ())


@dataclasses.dataclass(frozen=True, eq=False)
class LaneProgram:
    """What `fed_xla.lanes.Program` takes, and the keys of the values in its records.

    Attributes:
        name: A unique id.
        data: The column of batches.
        contents: The keys of the values in `shared`, `inputs`, `sums`, `small` and `large`. Before
            the small ones stands whether the client failed.
        working_bytes: About what one lane needs for a step, besides its state.
    """

    name: str
    description: dict[str, Any]
    constants: Records
    layouts: Mapping[str, Layout]
    data: Key
    contents: Mapping[str, list[Key]]
    working_bytes: int

    @property
    def batch_rows(self) -> int:
        """The rows of a batch, with its padding."""
        return self.description["batch_rows"]

    def num_bytes(self, record: str) -> int:
        """Returns the size of one of its records."""
        return self.layouts[record].words * WORD_BYTES


def lower(work: Phase, loop: Node, form: PackedForm, analysis: Analysis) -> LaneProgram:
    """Returns the program of a part that the analysis has accepted."""
    assert isinstance(loop.kind, ir.Reduce)
    body, element = loop.kind.step, loop.kind.element

    def sent(refs: Sequence[Ref]) -> list[Ref]:
        return [r for r in refs if isinstance(analysis[r], Array) and not r.node.is_constant]

    def facts(refs: Sequence[Ref]) -> list[Array]:
        return [fact for ref in refs if isinstance(fact := as_array(analysis[ref]), Array)]

    shared, inputs = sent(work.shared), sent(work.columns)
    # A client's own values that the steps read are carried in its state.
    carried = sent([ref for ref in body.outside if ref.node.depth == ir.CLIENT and ref.port >= 0])
    state = [_FAILED, *facts([*loop.outputs, *carried])]
    batch = batch_facts(form, analysis.batch_rows)
    terms = [node.inputs[1] for node in work.folds]
    large = [ref for ref in work.kept if facts([ref])[0].num_bytes > _MAX_SMALL_BYTES]
    small = [ref for ref in work.kept if ref not in large]
    before, _ = ir.reach(loop.needs, set(work.nodes).__contains__)
    no_padding = Padding(None, analysis.batch_rows)

    def begin(*args: tf.Tensor) -> list[tf.Tensor]:
        emitter = Emitter(analysis, no_padding, dict(zip([*shared, *inputs], args)))
        emitter.emit(before)
        return [emitter.failed, *map(emitter, [*loop.inputs[1:], *carried])]

    def step(*args: tf.Tensor) -> list[tf.Tensor]:
        failed, *rest = args[len(shared) : len(shared) + len(state)]
        current, fixed = rest[: len(loop.outputs)], rest[len(loop.outputs) :]
        rows, *leaves = args[len(shared) + len(state) :]
        given = dict([*zip(shared, args), *zip(carried, fixed)])
        emitter = Emitter(analysis, Padding(rows, analysis.batch_rows), given)
        fails, stepped = emitter.call(body, [*current, *element.flatten(form.element.pack(leaves))])
        return [failed | fails, *stepped, *fixed]

    def finish(*args: tf.Tensor) -> list[tf.Tensor]:
        failed, *ends = args[len(shared) + len(inputs) :]
        given = dict([*zip([*shared, *inputs], args), *zip(loop.outputs, ends)])
        emitter = Emitter(analysis, no_padding, given)
        emitter.emit([node for node in work.nodes if node is not loop])
        return [*map(emitter, terms), failed | emitter.failed, *map(emitter, [*small, *large])]

    literals: list[np.ndarray] = []
    functions = {
        "begin": hlo.lower(begin, facts([*shared, *inputs]), literals),
        "step": hlo.lower(step, [*facts(shared), *state, Array(tf.int32, ()), *batch], literals),
        "finish": hlo.lower(finish, [*facts([*shared, *inputs]), *state], literals),
    }
    records = {
        "shared": facts(shared),
        "inputs": facts(inputs),
        "row": [Array(leaf.dtype, leaf.shape[1:]) for leaf in batch],
        "state": state,
        "sums": facts(terms),
        "small": [_FAILED, *facts(small)],
        "large": facts(large),
        "constants": [Array(tf.as_dtype(array.dtype), array.shape) for array in literals],
    }
    specs = {name: list(map(hlo.spec_of, record)) for name, record in records.items()}
    layouts = {name: Layout(record) for name, record in specs.items()}
    contents = {"shared": shared, "inputs": inputs, "small": small, "large": large}
    return LaneProgram(
        name=uuid.uuid4().hex,
        description={"functions": functions, "records": specs, "batch_rows": batch[0].shape[0]},
        constants=Records.of_one(layouts["constants"], literals),
        layouts=layouts,
        data=loop.inputs[0].key,
        contents={k: keys(refs) for k, refs in {**contents, "sums": work.accumulators}.items()},
        working_bytes=hlo.working_bytes(functions["step"]),
    )
