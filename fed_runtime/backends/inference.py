"""The pass that finds shapes and small constants, so that other passes can decide before emitting.

It asks TensorFlow's shape functions, by making each op in a scratch graph that never runs.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from fed_core.compat import private
from fed_core.imports import tf
from fed_runtime import values
from fed_runtime.ir import nodes as ir
from fed_runtime.ir.nodes import Node, Ref

MAX_CONSTANT_SIZE = 64  # Shapes and axes are smaller.


def evaluate(node: Node, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """Returns the results of a pure op on known inputs, or None if TensorFlow rejects them."""
    attrs = tuple(x for name, attr in node.attrs.items() for x in (name, _python_value(attr)))
    with private.eager_context.eager_mode(), tf.device("CPU:0"):
        tensors = [values.to_tensor(np.asarray(value)) for value in inputs]
        context = private.eager_context.context()
        try:
            results = private.execute(node.op.encode(), len(node.dtypes), tensors, attrs, context)
        except tf.errors.OpError:
            return None
    return [np.asarray(result.numpy()) for result in results]


def _python_value(attr: tf.compat.v1.AttrValue) -> object:
    kind = attr.WhichOneof("value")
    if kind == "list":
        return [item for _, items in attr.list.ListFields() for item in items]
    return tf.TensorShape(attr.shape) if kind == "shape" else getattr(attr, kind)


def is_plain(dtype: tf.DType) -> bool:
    """Tells whether a type is one of booleans, integers or real numbers."""
    return dtype.is_bool or dtype.is_integer or dtype.is_floating


class Inference:
    """Infers shapes and constants on demand, visiting only the nodes that an answer depends on."""

    def __init__(self) -> None:
        self._scratch = tf.Graph()
        self._tensors: dict[Ref, tf.Tensor] = {}
        self._constants: dict[Ref, np.ndarray] = {}
        self._done: set[Node] = set()

    def shape(self, ref: Ref) -> tf.TensorShape:
        """Returns what is known of a shape."""
        if ref.shape.is_fully_defined():
            return ref.shape
        self._infer([ref])
        return self._tensors[ref].shape

    def constant(self, ref: Ref) -> np.ndarray | None:
        """Returns a small value that is the same in every call, or None."""
        if is_plain(ref.dtype) and not _is_settled(ref):
            self._infer([ref])
        return self._constants.get(ref)

    def bind(self, body: ir.Body, args: Sequence[Ref], places: Iterable[int]) -> None:
        """Binds a body's parameters at `places` to those arguments, before it is queried."""
        for place in places:
            if body.params[place].node not in self._done:
                param, arg = body.params[place], args[place]
                with self._scratch.as_default():
                    self._record(param, self._placeholder(param, self.shape(arg)))
                    if (constant := self.constant(arg)) is not None:
                        self._record(param, tf.constant(constant, param.dtype), constant)
                self._done.add(param.node)

    def _infer(self, refs: Iterable[Ref]) -> None:
        order: set[Node] = set()
        pending = [ref.node for ref in refs]
        while pending:
            if (node := pending.pop()) not in self._done and node not in order:
                order.add(node)
                if isinstance(node.kind, ir.Op | ir.Traced | ir.After):
                    pending += [ref.node for ref in node.inputs if not _is_settled(ref)]
        with self._scratch.as_default():
            for node in sorted(order, key=lambda node: node.number):
                if node not in self._done:
                    self._add(node)
                    self._done.add(node)

    def _add(self, node: Node) -> None:
        kind = node.kind
        if isinstance(kind, ir.Cond):
            for body in (kind.yes, kind.no):
                self.bind(body, node.inputs[1:], body.used)
            for ref, yes, no in zip(node.outputs, kind.yes.results, kind.no.results):
                shape = self.shape(yes).most_specific_compatible_shape(self.shape(no))
                self._record(ref, self._placeholder(ref, shape))
        elif isinstance(kind, ir.After):
            for ref, source in zip(node.outputs, node.inputs):
                self._record(ref, self._tensor(source), self._constants.get(source))
        elif isinstance(kind, ir.Traced) and not node.pinned:
            self._add_made(node, tf.nest.flatten(kind.function(*map(self._tensor, node.inputs))))
        elif isinstance(kind, ir.Op) and tf.resource not in node.dtypes:
            self._add_op(node)
        else:
            for ref in node.outputs:
                self._record(ref, self._placeholder(ref))

    def _add_op(self, node: Node) -> None:
        inputs = [self._tensor(ref) for ref in node.inputs]
        if node.op in ("Shape", "ShapeN"):  # These functions fold what is known.
            made = [tf.shape(tensor, node.dtypes[0]) for tensor in inputs]
        elif node.op == "Size":
            made = [tf.size(inputs[0], node.dtypes[0])]
        elif node.op == "Rank":
            made = [tf.rank(inputs[0])]
        elif node.is_constant and not _is_small(shape := _constant_shape(node)):
            made = [self._placeholder(node.outputs[0], shape)]
        else:
            made = self._scratch.create_op(node.op, inputs, attrs=dict(node.attrs)).outputs
        known = [self._constants[ref] for ref in node.inputs if ref in self._constants]
        can_fold = inputs and len(known) == len(inputs) and not node.pinned
        small = all(is_plain(t.dtype) and (t.shape.rank == 1 or _is_small(t.shape)) for t in made)
        if can_fold and small and (results := evaluate(node, known)):
            made = [tf.constant(result) for result in results]
        self._add_made(node, made)

    def _add_made(self, node: Node, tensors: Sequence[tf.Tensor]) -> None:
        for ref, tensor in zip(node.outputs, tensors):
            known = tensor.op.type == "Const" and is_plain(ref.dtype) and _is_small(tensor.shape)
            self._record(ref, tensor, np.asarray(tf.get_static_value(tensor)) if known else None)

    def _record(self, ref: Ref, tensor: tf.Tensor, constant: np.ndarray | None = None) -> None:
        if ref.shape.rank is not None:
            tensor.set_shape(ref.shape)
        self._tensors[ref] = tensor
        if constant is not None:
            self._constants[ref] = constant

    def _tensor(self, ref: Ref) -> tf.Tensor:
        if ref not in self._tensors:
            self._tensors[ref] = self._placeholder(ref)
        return self._tensors[ref]

    def _placeholder(self, ref: Ref, shape: tf.TensorShape | None = None) -> tf.Tensor:
        return tf.compat.v1.placeholder(ref.dtype, ref.shape if shape is None else shape)


def _is_small(shape: tf.TensorShape) -> bool:
    return shape.is_fully_defined() and shape.num_elements() <= MAX_CONSTANT_SIZE


def _constant_shape(node: Node) -> tf.TensorShape:
    return tf.TensorShape(node.attrs["value"].tensor.tensor_shape)


def _is_settled(ref: Ref) -> bool:
    """Tells whether a reference's shape is known and its value cannot be a useful constant."""
    may_be_shape = (ref.dtype.is_integer or ref.dtype.is_bool) and _is_small(ref.shape)
    return ref.shape.is_fully_defined() and not may_be_shape and not ref.node.is_constant
