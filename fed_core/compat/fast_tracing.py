"""Takes work that changes no graph out of what TensorFlow 2.14 does for every op that it traces."""

import contextlib
import functools
import inspect
import threading
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import (
    auto_control_deps,
    func_graph,
    op_callbacks,
    op_def_library,
    ops,
)
from tensorflow.python.util import tf_stack

_HANDLES = frozenset({tf.resource, tf.variant})
_stock_resource_inputs = auto_control_deps._get_resource_inputs
_stock_extract_stack = tf_stack.extract_stack
_stock_apply_op = op_def_library._apply_op_helper
_stock_check_type = op_def_library._SatisfiesTypeConstraint
_PLAIN_ATTRS = frozenset({type(None), bool, int, str, tf.DType})
_checked_ops: dict[tuple, "_CheckedOp | None"] = {}
_thread = threading.local()


class _CheckedOp(typing.NamedTuple):
    """What TensorFlow has worked out from an op's input types and attributes."""

    op_def: Any
    inputs: list[str]
    attrs: dict[str, Any]
    output_structure: list[Any]


def install() -> None:
    """Applies the patches."""
    # `FuncGraph.as_default` defines a context manager in each call. TensorFlow's decorator differs
    # from Python's only in that it inspects the function, for documentation's sake.
    func_graph.tf_contextlib = contextlib
    # Python 3.11 lists a protocol's members anew in each `isinstance`; later ones do it once.
    typing._get_protocol_attrs = functools.lru_cache(typing._get_protocol_attrs)  # type: ignore[attr-defined]
    # A wrapper inspects this method's signature in each call, to warn of a deprecated argument.
    tf.Graph.create_op = inspect.unwrap(tf.Graph.create_op)
    auto_control_deps._get_resource_inputs = _resource_inputs
    tf_stack.extract_stack = _extract_stack
    op_def_library._apply_op_helper = _apply_op
    op_def_library._SatisfiesTypeConstraint = _check_type


@contextlib.contextmanager
def one_traceback() -> Iterator[None]:
    """Within the block, this thread's new ops all name the block as the place that made them.

    It suits code that copies ops from another graph, where each op's own traceback says nothing,
    and graphs that are serialized, which drops the tracebacks.
    """
    before, _thread.stack = getattr(_thread, "stack", None), _stock_extract_stack()
    try:
        yield
    finally:
        _thread.stack = before


def _extract_stack(stacklevel: int = 1) -> Any:
    shared = getattr(_thread, "stack", None)
    return _stock_extract_stack(stacklevel + 1) if shared is None else shared


def _check_type(dtype: Any, attr_def: Any, param_name: str) -> None:
    """TensorFlow writes its error message first, which takes longer than making the op."""
    if attr_def.HasField("allowed_values") and dtype not in attr_def.allowed_values.list.type:
        _stock_check_type(dtype, attr_def, param_name)


def _apply_op(op_type_name: str, name: str | None = None, **arguments: Any) -> tuple:
    """Makes an op. Its arguments are checked once for each set of input types and attributes."""
    graph = ops.get_default_graph()
    signature = _signature(op_type_name, arguments, graph)
    if signature is None:
        return _stock_apply_op(op_type_name, name, **arguments)
    if (checked := _checked_ops.get(signature)) is None:
        made = _stock_apply_op(op_type_name, name, **arguments)
        if signature not in _checked_ops:
            _checked_ops[signature] = _checked(made[2], made[0], arguments)
        return made
    inputs = [arguments[key] for key in checked.inputs]
    with graph.name_scope(name or op_type_name) as scope:
        op = graph._create_op_internal(
            op_type_name, inputs, name=scope, attrs=checked.attrs, op_def=checked.op_def
        )
    return checked.output_structure, False, op, op.outputs


def _signature(op_type_name: str, arguments: dict[str, Any], graph: tf.Graph) -> tuple | None:
    """Is None unless the arguments are plain attributes and tensors that `graph` can take."""
    if tf.executing_eagerly() or op_callbacks.should_invoke_op_callbacks():
        return None
    parts: list[Any] = [op_type_name]
    for key, value in arguments.items():
        if type(value) is ops.SymbolicTensor and (graph.building_function or value.graph is graph):
            parts += key, ops.SymbolicTensor, value.dtype.as_datatype_enum
        elif type(value) in _PLAIN_ATTRS:
            parts += key, type(value), value
        else:
            return None
    return tuple(parts)


def _checked(op: tf.Operation, structure: list, arguments: dict[str, Any]) -> _CheckedOp | None:
    """Is None unless the op has no effects, and each of its inputs was given as one tensor."""
    op_def = op.op_def
    inputs = [arg.name for arg in op_def.input_arg]
    is_special = any(a.is_ref or a.number_attr or a.type_list_attr for a in op_def.input_arg)
    given = [arguments.get(key) for key in inputs]
    if op_def.is_stateful or is_special or any(type(t) is not ops.SymbolicTensor for t in given):
        return None
    if [t.dtype for t in given] != [t.dtype for t in op.inputs]:  # One was converted.
        return None
    attrs = op.node_def.attr
    return _CheckedOp(op_def, inputs, {a.name: attrs[a.name] for a in op_def.attr}, structure)


def _resource_inputs(op: tf.Operation) -> Iterable[Any]:
    """An op reaches a resource only through a handle, to the resource or to a dataset."""
    if _HANDLES.isdisjoint(tensor.dtype for tensor in op.inputs):
        return ()
    return _stock_resource_inputs(op)
