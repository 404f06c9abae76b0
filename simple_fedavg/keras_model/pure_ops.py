"""Traces TensorFlow code into a function with no state: random draws and lookups are replaced."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fed_core import random_ops
from fed_core.compat import inlining, private
from fed_core.errors import UserError
from fed_core.imports import tf


def _look_up_in_copy(table: tf.Tensor, keys: tf.Tensor, default: tf.Tensor) -> tf.Tensor:
    with tf.init_scope():
        items = tf.raw_ops.LookupTableExportV2(
            table_handle=table, Tkeys=keys.dtype, Tvalues=default.dtype
        )
    names, values = (tf.constant(item.numpy()) for item in items)
    copy = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=default.dtype)
    filled = tf.raw_ops.LookupTableImportV2(table_handle=copy, keys=names, values=values)
    with tf.control_dependencies([filled]):
        return tf.raw_ops.LookupTableFindV2(table_handle=copy, keys=keys, default_value=default)


@contextlib.contextmanager
def stateless(seed: tf.Tensor) -> Iterator[Callable[[], tf.Tensor]]:
    """Is `random_ops.seeded`, within which lookups also go to a copy of their table."""

    def replace(kind: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        if kind == "LookupTableFindV2" and not tf.executing_eagerly():
            for table, stand_in in outputs[0].graph.captures:
                if stand_in is outputs[0].op.inputs[0] and hasattr(table, "numpy"):
                    return [_look_up_in_copy(table, *inputs[1:])]
        return outputs

    private.op_callbacks.add_op_callback(replace)
    try:
        with random_ops.seeded(seed) as next_seed:
            yield next_seed
    finally:
        private.op_callbacks.remove_op_callback(replace)


def trace(fn: Callable[..., Any], specs: Sequence[Any]) -> Callable[..., Any]:
    """Traces `fn` once, and returns a function that any graph can call, TFF's included."""
    results = []

    def recorded(*args: Any) -> Any:
        results.append(fn(*args))
        return results[-1]

    with inlining.nested_functions():
        traced = tf.function(recorded, autograph=False).get_concrete_function(*specs)
    _refuse_draws_in_calls(traced.graph)
    if not traced.captured_inputs:
        return traced

    # Captured eager tensors become constants. Captured resources are pruned with their ops.
    def detached(*args: Any) -> Any:
        values = tf.nest.flatten(args)
        for captured in traced.captured_inputs:
            values.append(None if captured.dtype == tf.resource else tf.constant(captured.numpy()))
        copies = {old.ref(): new for old, new in zip(traced.inputs, values, strict=True)}
        wanted = tf.nest.flatten(results[-1])
        _copy_ops(traced.graph, wanted, copies)
        return tf.nest.pack_sequence_as(results[-1], [copies[tensor.ref()] for tensor in wanted])

    return tf.function(detached, autograph=False).get_concrete_function(*specs)


def _refuse_draws_in_calls(graph: tf.Graph) -> None:
    """Refuses random ops in an already traced function, such as a SavedModel's."""
    whole = graph.as_graph_def()
    bodies = {function.signature.name: function.node_def for function in whole.library.function}
    nodes = itertools.chain(whole.node, *bodies.values())
    pending = [node for node in nodes if node.op.endswith("PartitionedCall")]
    while pending:
        node = pending.pop()
        if random_ops.is_random(node.op):
            raise UserError(
                f"The model calls a function that is already traced, in which {node.op} cannot "
                f"draw from the seed. Call the Python function or the Keras layer itself."
            )
        for attr in node.attr.values():
            for function in (attr.func, *attr.list.func):
                pending += bodies.pop(function.name, [])


def _copy_ops(source: tf.Graph, wanted: Sequence[tf.Tensor], copies: dict) -> None:
    """Copies the ops behind `wanted` to the default graph, and adds their results to `copies`."""
    needed, pending = set(), [tensor.op for tensor in wanted]
    while pending:
        if (op := pending.pop()) not in needed:
            needed.add(op)
            pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    whole = source.as_graph_def()
    names = {op.name for op in needed}
    part = tf.compat.v1.GraphDef(
        node=[node for node in whole.node if node.name in names],
        library=whole.library,
        versions=whole.versions,
    )
    inputs = {old.deref().name: new for old, new in copies.items() if old.deref().op in needed}
    if any(new is None for new in inputs.values()):
        raise UserError(
            "The model uses a variable or table that is not among its weights. Create it in a "
            "layer with add_weight, or move that step to the data's preprocessing."
        )
    made = tf.graph_util.import_graph_def(part, inputs, [tensor.name for tensor in wanted])
    copies.update({old.ref(): new for old, new in zip(wanted, made)})
