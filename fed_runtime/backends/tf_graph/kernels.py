"""Faster ways to compute some nodes."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fed_core.compat import private
from fed_core.imports import tf
from fed_runtime.frontend import pooling
from fed_runtime.ir.nodes import CLIENT, SHARED, Node, Op, Ref

CONVOLUTIONS = {"Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"}
_DEPTHWISE = {f"DepthwiseConv2dNative{part}" for part in ("", "BackpropFilter", "BackpropInput")}
_PRODUCTS = {"MatMul", "BatchMatMulV2", "Einsum", *CONVOLUTIONS}
# oneDNN's product is the faster, and transposes without a copy. But at the server it hands any that
# does not fit in the cache to the thread pool, which pays only for a large one. In elements:
_SMALL_MATRIX, _LARGE_MATRIX = 1 << 16, 1 << 19
_WIDE_BATCH = 128  # From so many columns TensorFlow's own kernel packs a stack, value by value.
# oneDNN's batched products and convolutions take long to begin. They pay from so many
# multiplications for each example:
LEAST_BATCHED_WORK, _LEAST_CONVOLUTION_WORK = 1 << 16, 1 << 17
_USUAL_LENGTH = 32  # Stands for a side of a stack's matrices that is not known while tracing.
_FEW_CHANNELS = 16  # With fewer, the usual convolutions are slow at any size.
# Rows that start a multiple of this many values apart compete for the same lines of the cache.
_CLASHING_WIDTH, PADDING = 256, 16
_Attr = tf.compat.v1.AttrValue


def one_dnn(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Operation | None:
    """Emits oneDNN's kernel for a node, where that is faster than the usual one.

    TensorFlow itself uses these kernels only on some processors, or if told so before it is
    imported, and a result must not depend on the order of imports.
    """
    if node.dtypes != (tf.float32,):
        return None
    attrs, inputs, op = dict(node.attrs), list(inputs), f"_MklNative{node.op}"
    if node.op == "MatMul" and (node.depth != SHARED or _suits_server(node, *inputs)):
        op = "_MklMatMul"
        is_gradient = attrs["transpose_a"].b and not attrs["transpose_b"].b
        if is_gradient and _has_many_rows(inputs[1]) and (wider := spread(inputs[1])) is not None:
            return _emit(op, [inputs[0], wider], attrs).outputs[0][:, :-PADDING].op
    elif node.op == "BatchMatMulV2" and _suits_batched_product(node, *inputs):
        op = "_MklBatchMatMulV2"
    elif node.op == "MaxPoolGrad" and (workspace := _workspace(inputs[1])) is not None:
        attrs["workspace_enabled"] = _Attr(b=True)
        inputs.append(workspace)
    elif node.op == "MaxPool" and is_usual(node) and attrs["ksize"].list.i[::3] == [1, 1]:
        attrs["workspace_enabled"] = _Attr(b=True)
    elif not (node.op in CONVOLUTIONS | _DEPTHWISE and _suits_convolution(node, inputs)):
        return None
    made = _emit(op, inputs, attrs)
    is_forward = node.op in ("Conv2D", "DepthwiseConv2dNative")
    if is_forward and (shape := made.outputs[0].shape[1:]).is_fully_defined():
        return tf.reshape(made.outputs[0], [-1, *shape]).op  # An empty batch keeps its old shape.
    if node.op == "MaxPool" and pooling.is_layer_output(node.inputs[0]):
        # A window of NaNs gives the lowest float, which a ReLU would hide.
        pooled = made.outputs[0]
        return tf.where(pooled <= tf.float32.min, math.nan, pooled).op
    return made


def _workspace(pooled: tf.Tensor) -> tf.Tensor | None:
    """Returns where each maximum was, if oneDNN found them."""
    op = pooled.op.inputs[2].op if pooled.op.type == "SelectV2" else pooled.op
    return op.outputs[1] if op.type == "_MklNativeMaxPool" else None


def batched_product(
    left: tf.Tensor, right: tf.Tensor, transpose_left: bool = False, transpose_right: bool = False
) -> tf.Tensor:
    """Multiplies two stacks of matrices, with broadcasting, in oneDNN."""
    attrs = {"adj_x": _Attr(b=transpose_left), "adj_y": _Attr(b=transpose_right)}
    return _emit("_MklBatchMatMulV2", [left, right], attrs).outputs[0]


def group_product(
    left: tf.Tensor, right: tf.Tensor, transpose_left: bool, transpose_right: bool
) -> tf.Tensor:
    """Is `tf.matmul`, where a side has a matrix for each client of a group."""
    is_wide = left.dtype == tf.float32 and (left.shape[-1] or 0) >= _WIDE_BATCH
    multiply = batched_product if is_wide and left.shape.rank == 3 else tf.matmul
    return multiply(left, right, transpose_left, transpose_right)


def spread(matrix: tf.Tensor) -> tf.Tensor | None:
    """Returns a matrix with `PADDING` more columns, if its rows would clash in the cache."""
    width = likely_width(matrix)
    return tf.pad(matrix, [[0, 0], [0, PADDING]]) if width and not width % _CLASHING_WIDTH else None


def likely_width(matrix: tf.Tensor) -> int | None:
    """Returns the number of columns. A reshaped sequence's may be known only before that."""
    shape = matrix.shape.with_rank(2)
    if shape[1] is None and matrix.op.type == "Reshape" and matrix.op.inputs[0].shape.rank:
        return matrix.op.inputs[0].shape[-1]
    return shape[1]


def _emit(op: str, inputs: list[tf.Tensor], attrs: Mapping[str, Any]) -> tf.Operation:
    known = {attr.name for attr in private.op_def_registry.get(op).attr}
    attrs = {name: value for name, value in attrs.items() if name in known}
    attrs["_kernel"] = _Attr(s=b"MklNameChangeOp")
    return tf.compat.v1.get_default_graph().create_op(op, inputs, attrs=attrs, name=op.lstrip("_"))


def _suits_server(node: Node, left: tf.Tensor, right: tf.Tensor) -> bool:
    sizes = lambda t, flag: t.shape.with_rank(2).as_list()[:: -1 if node.attrs[flag].b else 1]
    (rows, _), (inner, columns) = sizes(left, "transpose_a"), sizes(right, "transpose_b")
    size = max(rows or 0, inner or 0) * (columns or 0)
    transposes = node.attrs["transpose_a"].b or node.attrs["transpose_b"].b
    if node.attrs["transpose_b"].b and size:
        return True  # The usual kernel takes many times as long to transpose its right side.
    return size >= _LARGE_MATRIX or (transposes and 0 < size <= _SMALL_MATRIX)


def _suits_batched_product(node: Node, left: tf.Tensor, right: tf.Tensor) -> bool:
    if left.shape.rank is None or right.shape.rank is None:
        return False
    sizes = lambda t, flag: t.shape[-2:].as_list()[:: -1 if node.attrs[flag].b else 1]
    (rows, inner), (also_inner, columns) = sizes(left, "adj_x"), sizes(right, "adj_y")
    count = max(math.prod(size or 1 for size in side.shape[:-2]) for side in (left, right))
    each = math.prod(size or _USUAL_LENGTH for size in (rows, inner or also_inner, columns))
    return count * each >= LEAST_BATCHED_WORK


def _has_many_rows(matrix: tf.Tensor) -> bool:
    """Tells whether a matrix has a row for each position of each sequence in a batch."""
    if matrix.op.type == "Reshape":
        source = matrix.op.inputs[0].shape
        return (source.rank or 0) > 2 and matrix.shape[1:].is_compatible_with(source[-1:])
    return matrix.op.type == "TensorListConcat"


def is_usual(node: Node) -> bool:
    """Tells whether a convolution or pooling has its channels last, and no explicit padding."""
    return node.attrs["data_format"].s == b"NHWC" and node.attrs["padding"].s != b"EXPLICIT"


def _suits_convolution(node: Node, inputs: Sequence[tf.Tensor]) -> bool:
    """Tells whether a convolution is known to have no dilation or groups, and to suit oneDNN."""
    if not is_usual(node) or set(node.attrs["dilations"].list.i) != {1}:
        return False
    images, kernel = inputs[:2]
    is_sizes = node.op.endswith("BackpropFilter")
    shape = tf.TensorShape(tf.get_static_value(kernel)) if is_sizes else kernel.shape
    *window, channels, filters = shape.with_rank(4).as_list()
    if {*window} <= {1, None} and set(node.attrs["strides"].list.i) != {1}:
        return False  # oneDNN's own kernel for a strided 1x1 window can give a wrong gradient.
    sides = images.shape.with_rank(4)[1:3] if is_sizes else ()
    if any(side and size and side < size for side, size in zip(sides, window)):
        return False  # For an image smaller than the window, it takes 15 to 120 times as long.
    if node.op in _DEPTHWISE:
        return filters == 1 and (channels or 0) >= _FEW_CHANNELS
    places = (images if node.op == "Conv2D" else inputs[2]).shape.with_rank(4)[1:3]
    work = places.concatenate(shape).num_elements()
    if work and work < _LEAST_CONVOLUTION_WORK and channels >= _FEW_CHANNELS:
        return False
    if node.op == "Conv2DBackpropInput":  # Groups would stop the filter's gradient, on the CPU.
        return True
    return channels is not None and channels == images.shape.with_rank(4)[3]


def widened(
    node: Node,
    inputs: Sequence[tf.Tensor],
    create: Callable[[Node, list[tf.Tensor]], tuple[tf.Operation, list[tf.Tensor]]],
) -> tf.Operation | None:
    """Computes a 16-bit product in float32 and rounds it, as the usual kernels are slow."""
    if node.op not in _PRODUCTS or node.dtypes[0] not in (tf.float16, tf.bfloat16):
        return None
    attrs = {**node.attrs, "T": _Attr(type=tf.float32.as_datatype_enum)}
    wide = dataclasses.replace(node, kind=Op(node.op, attrs), dtypes=(tf.float32,))
    inputs = [tf.cast(value, tf.float32) if value.dtype.is_floating else value for value in inputs]
    _, (product,) = create(wide, inputs)
    return tf.cast(product, node.dtypes[0]).op


def scaled_product(node: Node, users: Mapping[Ref, int]) -> tuple[Ref, Node] | None:
    """Recognizes c·(AᵀB) in a body, for a shared c, and returns c and the product.

    Computed as Aᵀ(c·B), an SGD step scales a batch and not a whole gradient. 16-bit floats have
    too little range for that.
    """
    if node.op != "Mul" or node.dtypes[0] not in (tf.float32, tf.float64) or node.depth <= CLIENT:
        return None
    for ref, factor in zip(node.inputs, reversed(node.inputs)):
        product = ref.node
        is_gradient = product.op == "MatMul" and product.attrs["transpose_a"].b
        is_own = users[ref] == 1 and product.depth == node.depth
        if is_gradient and is_own and factor.node.depth == SHARED:
            return factor, product
    return None
