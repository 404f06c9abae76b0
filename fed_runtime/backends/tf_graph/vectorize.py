"""Computes one op for a group of clients at once, on tensors with a leading axis of clients.

These are the ops of dense layers, embeddings, losses, metrics and optimizers. `tf.vectorized_map`
knows more, but it traces slowly, and it copies every tensor that passes a `cond`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends.inference import Inference
from fed_runtime.backends.tf_graph import kernels
from fed_runtime.execution.columns import stacked_shape
from fed_runtime.ir.nodes import Node

Plain = Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]


class Stacked(NamedTuple):
    """A value that differs within a group: a row for each client."""

    tensor: tf.Tensor


class Group(NamedTuple):
    """The clients being computed together: how many, and what is known of their values."""

    width: tf.Tensor
    inference: Inference

    def stack(self, value: Any) -> tf.Tensor:
        """Returns a row for each client, also of a value that they share."""
        if isinstance(value, Stacked):
            return value.tensor
        rows = tf.broadcast_to(value, tf.concat([[self.width], tf.shape(value)], 0))
        rows.set_shape(stacked_shape(value.shape))
        return rows


class _Call(NamedTuple):
    node: Node
    plain: Plain
    group: Group

    def attr(self, name: str) -> Any:
        return self.node.attrs[name]


class _Rule(NamedTuple):
    """How to vectorize an op, and when.

    Attributes:
        emit: (call, *inputs) -> the outputs for the whole group.
        shared: The places of the inputs that must be the same for all clients.
        constant: The places of the inputs that must be known. `emit` gets those as arrays.
        holds: Any further condition.
        any_rank: Whether the first input's rank may be unknown.
    """

    emit: Callable[..., Any]
    shared: tuple[int, ...] = ()
    constant: tuple[int, ...] = ()
    holds: Callable[[Node, Inference], bool] = lambda node, inference: True
    any_rank: bool = False


def applies(node: Node, stacked: Sequence[bool], inference: Inference) -> bool:
    """Tells whether `apply` can compute a node, given which of its inputs differ by client."""
    rule = RULES.get(node.op)
    return (
        rule is not None
        and all(inference.shape(ref).rank is not None for ref in node.inputs[rule.any_rank :])
        and not any(stacked[place] for place in rule.shared)
        and all(inference.constant(node.inputs[place]) is not None for place in rule.constant)
        and rule.holds(node, inference)
    )


def apply(node: Node, inputs: Sequence[Any], plain: Plain, group: Group) -> list[Any]:
    """Returns a node's outputs. `plain` emits the node's own op, on other inputs."""
    rule, args = RULES[node.op], list(inputs)
    for place in rule.constant:
        args[place] = group.inference.constant(node.inputs[place])
    outputs = tf.nest.flatten(rule.emit(_Call(node, plain, group), *args))
    return outputs if node.op in SAME_FOR_ALL else [Stacked(tensor) for tensor in outputs]


def shape_of(value: Any) -> tf.TensorShape:
    """Returns the static shape that one client sees."""
    return value.tensor.shape[1:] if isinstance(value, Stacked) else value.shape


def choose(predicate: Stacked, yes: list[tf.Tensor], no: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns each client's rows from the branch that it takes."""
    return [tf.where(_aligned(predicate, a.shape.rank - 1), a, b) for a, b in zip(yes, no)]


def _axes(axes: Any) -> np.ndarray:
    """Moves axes past that of the clients."""
    axes = np.asarray(axes)
    return (axes + (axes >= 0)).astype(axes.dtype)


def _aligned(value: Any, rank: int) -> tf.Tensor:
    """Returns a tensor that broadcasts, client by client, against others of `rank`."""
    if not isinstance(value, Stacked):
        return value
    tensor = value.tensor
    for _ in range(rank - shape_of(value).rank):
        tensor = tf.expand_dims(tensor, 1)
    return tensor


def _prefixed(first: Any, vector: tf.Tensor) -> tf.Tensor:
    return tf.concat([[tf.cast(first, vector.dtype)], vector], 0)


def _shapes(call: _Call, *inputs: Any) -> Any:
    def shape(value: Any) -> tf.Tensor:
        if shape_of(value).is_fully_defined():
            return tf.constant(shape_of(value).as_list(), dtype)
        if isinstance(value, Stacked):
            return tf.shape(value.tensor, dtype)[1:]
        return tf.shape(value, dtype)

    dtype = call.node.dtypes[0]
    return [shape(value) for value in inputs]


def _elementwise(call: _Call, *inputs: Any) -> Any:
    rank = max(shape_of(value).rank for value in inputs)
    return call.plain([_aligned(value, rank) for value in inputs])


def _same_shapes(call: _Call, *inputs: Any) -> Any:
    return call.plain([call.group.stack(value) for value in inputs])


def _with_axes(call: _Call, value: Any, axes: np.ndarray) -> Any:
    return call.plain([call.group.stack(value), tf.constant(_axes(axes))])


def _sum(call: _Call, value: Any, axes: tf.Tensor) -> Any:
    """Its axes need not be known, as they are not in the gradient of a broadcast."""
    if (known := call.group.inference.constant(call.node.inputs[1])) is not None:
        return _with_axes(call, value, known)
    return call.plain([value.tensor, axes + tf.cast(axes >= 0, axes.dtype)])


def _have_one_rank(node: Node, inference: Inference) -> bool:
    return len({inference.shape(ref).rank for ref in node.inputs}) == 1


def _reshape(call: _Call, value: Stacked, shape: tf.Tensor) -> Any:
    return tf.reshape(value.tensor, _prefixed(call.group.width, shape))


def _broadcast_to(call: _Call, value: Stacked, shape: tf.Tensor) -> Any:
    return tf.broadcast_to(_aligned(value, shape.shape[0]), _prefixed(call.group.width, shape))


def _has_known_rank(node: Node, inference: Inference) -> bool:
    return inference.shape(node.inputs[1]).is_fully_defined()


def _matmul(call: _Call, left: Any, right: Any) -> Any:
    flags = call.attr("transpose_a").b, call.attr("transpose_b").b
    return kernels.group_product(_aligned(left, 2), _aligned(right, 2), *flags)


def _has_channels_last(node: Node, inference: Inference) -> bool:
    return node.attrs["data_format"].s == b"NHWC"


def _bias_add(call: _Call, value: Any, bias: Any) -> Any:
    return _aligned(value, 0) + _aligned(bias, shape_of(value).rank)


def _bias_add_grad(call: _Call, value: Stacked) -> Any:
    return tf.reduce_sum(value.tensor, list(range(1, shape_of(value).rank)))


def _sparse_cross_entropy(call: _Call, logits: Any, labels: Any) -> Any:
    logits, labels = call.group.stack(logits), call.group.stack(labels)
    shape = tf.shape(logits)
    loss, gradient = call.plain([tf.reshape(logits, [-1, shape[2]]), tf.reshape(labels, [-1])])
    return tf.reshape(loss, shape[:2]), tf.reshape(gradient, shape)


def _cross_entropy(call: _Call, *inputs: Any) -> Any:
    stacked = [call.group.stack(value) for value in inputs]
    shape = tf.broadcast_dynamic_shape(*map(tf.shape, stacked))  # The op broadcasts its inputs.
    rows = [tf.reshape(tf.broadcast_to(tensor, shape), [-1, shape[2]]) for tensor in stacked]
    loss, gradient = call.plain(rows)
    return tf.reshape(loss, shape[:2]), tf.reshape(gradient, shape)


def _l2_loss(call: _Call, value: Stacked) -> Any:
    rows = tf.reshape(value.tensor, [call.group.width, 1, -1])
    return tf.reshape(tf.matmul(rows, rows, transpose_b=True), [-1]) / 2


def _squeeze(call: _Call, value: Stacked) -> Any:
    return tf.squeeze(value.tensor, _axes(call.attr("squeeze_dims").list.i).tolist())


def _gather(call: _Call, params: Any, indices: Any, axis: np.ndarray) -> Any:
    if isinstance(params, Stacked):
        return tf.gather(params.tensor, call.group.stack(indices), axis=1, batch_dims=1)
    return tf.gather(params, call.group.stack(indices))


def _gathers_rows(node: Node, inference: Inference) -> bool:
    return inference.constant(node.inputs[2]) == 0 and not node.attrs["batch_dims"].i


def _segment_sum(call: _Call, data: Any, ids: Any, count: tf.Tensor) -> Any:
    """Gives each client segments of its own. An id past them is past everyone's, and an error."""
    width, count = tf.cast(call.group.width, tf.int64), tf.cast(count, tf.int64)
    offsets = _aligned(Stacked(tf.range(width) * count), shape_of(ids).rank)
    ids = tf.cast(call.group.stack(ids), tf.int64)
    ids = tf.where(
        ids < 0, ids, tf.where(ids < count, ids + offsets, tf.maximum(ids, width * count))
    )
    sums = tf.math.unsorted_segment_sum(call.group.stack(data), ids, width * count)
    return tf.reshape(sums, tf.concat([[width, count], tf.shape(sums, tf.int64)[1:]], 0))


def _strided_slice(call: _Call, value: Stacked, *bounds: tf.Tensor) -> Any:
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {f"{kind}_mask": call.attr(f"{kind}_mask").i << 1 for kind in kinds}
    masks["begin_mask"] |= 1
    masks["end_mask"] |= 1
    return tf.strided_slice(value.tensor, *map(_prefixed, (0, 0, 1), bounds), **masks)


def _concat(call: _Call, *inputs: Any) -> Any:
    return tf.concat([call.group.stack(value) for value in inputs[:-1]], _axes(inputs[-1]))


def _pack(call: _Call, *inputs: Any) -> Any:
    return tf.stack([call.group.stack(value) for value in inputs], int(_axes(call.attr("axis").i)))


def _unpack(call: _Call, value: Stacked) -> Any:
    return tf.unstack(value.tensor, call.attr("num").i, int(_axes(call.attr("axis").i)))


def _tile(call: _Call, value: Stacked, times: tf.Tensor) -> Any:
    return tf.tile(value.tensor, _prefixed(1, times))


def _transpose(call: _Call, value: Any, order: np.ndarray) -> Any:
    return tf.transpose(call.group.stack(value), [0, *_axes(order)])


_ELEMENTWISE = """
    Abs Add AddV2 Bitcast Cast Ceil DivNoNan Elu Equal Erf Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogSoftmax LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal
    Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Softmax Softplus Sqrt Square
    SquaredDifference Sub Tanh ZerosLike Asinh Atan Cos Cosh Erfc Rint Sin Sinh Softsign BitwiseAnd
"""
_SAME_SHAPES = """
    AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SqrtGrad TanhGrad
"""
_WITH_AXES = "All Any ArgMax ArgMin ExpandDims Max Mean Min Prod"
SAME_FOR_ALL = {"Shape", "ShapeN", "Size"}  # A group's clients have values of the same shapes.
CHECK_VALUES = {"FloorDiv", "FloorMod", "GatherV2", "Pow", "UnsortedSegmentSum"}
CHECK_VALUES |= {"SparseSoftmaxCrossEntropyWithLogits"}
RULES = {
    **dict.fromkeys(_ELEMENTWISE.split(), _Rule(_elementwise)),
    **dict.fromkeys(_SAME_SHAPES.split(), _Rule(_same_shapes)),
    **dict.fromkeys(_WITH_AXES.split(), _Rule(_with_axes, constant=(1,))),
    **dict.fromkeys(["Shape", "ShapeN"], _Rule(_shapes)),
    "BiasAdd": _Rule(_bias_add, holds=_has_channels_last),
    "BiasAddGrad": _Rule(_bias_add_grad, holds=_has_channels_last),
    "BroadcastTo": _Rule(_broadcast_to, shared=(1,), holds=_has_known_rank),
    "ConcatV2": _Rule(_concat, constant=(-1,)),
    "GatherV2": _Rule(_gather, constant=(2,), holds=_gathers_rows),
    "L2Loss": _Rule(_l2_loss),
    "MatMul": _Rule(_matmul),
    "Pack": _Rule(_pack),
    "Reshape": _Rule(
        _reshape, shared=(1,), holds=lambda n, i: i.shape(n.inputs[1]).rank == 1, any_rank=True
    ),
    "Select": _Rule(_same_shapes, holds=_have_one_rank),
    "Size": _Rule(lambda call, value: tf.reduce_prod(_shapes(call, value)[0])),
    "SoftmaxCrossEntropyWithLogits": _Rule(_cross_entropy),
    "SparseSoftmaxCrossEntropyWithLogits": _Rule(_sparse_cross_entropy),
    "Squeeze": _Rule(_squeeze, holds=lambda node, _: bool(node.attrs["squeeze_dims"].list.i)),
    "StridedSlice": _Rule(_strided_slice, shared=(1, 2, 3)),
    "Sum": _Rule(_sum, shared=(1,)),
    "Tile": _Rule(_tile, shared=(1,)),
    "Transpose": _Rule(_transpose, constant=(1,)),
    "Unpack": _Rule(_unpack),
    "UnsortedSegmentSum": _Rule(_segment_sum, shared=(2,)),
}
