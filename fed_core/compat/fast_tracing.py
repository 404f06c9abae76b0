"""Takes work that changes no graph out of what TensorFlow 2.14 does for every op that it traces."""

import contextlib
import functools
import inspect
import threading
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps, func_graph
from tensorflow.python.util import tf_stack

_HANDLES = frozenset({tf.resource, tf.variant})
_stock_resource_inputs = auto_control_deps._get_resource_inputs
_stock_extract_stack = tf_stack.extract_stack
_thread = threading.local()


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


def _resource_inputs(op: tf.Operation) -> Iterable[Any]:
    """An op reaches a resource only through a handle, to the resource or to a dataset."""
    if _HANDLES.isdisjoint(tensor.dtype for tensor in op.inputs):
        return ()
    return _stock_resource_inputs(op)
