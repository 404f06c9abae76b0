"""Computes one op for a group of clients at once, on tensors with a leading axis of clients.

These are the ops of dense layers, embeddings, losses, metrics and optimizers. `tf.vectorized_map`
knows more, but it traces slowly, and it copies every tensor that passes a `cond`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.imports import tf
from fed_runtime.graph import Node

Plain = Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]


class NotVectorizedError(Exception):
    """The node must be computed for one client at a time."""


class Stacked(NamedTuple):
    """A value that differs within a group: a row for each client."""

    tensor: tf.Tensor


def shape_of(value: Any) -> tf.TensorShape:
    """Returns the static shape that one client sees."""
    return value.tensor.shape[1:] if isinstance(value, Stacked) else value.shape


def stacked_shape(shape: tf.TensorShape) -> tf.TensorShape:
    """Returns a shape with the clients' axis in front."""
    return tf.TensorShape([None]).concatenate(shape)


def stack(value: Any, width: tf.Tensor) -> tf.Tensor:
    """Returns a row for each client, also of a value that they share."""
    if isinstance(value, Stacked):
        return value.tensor
    rows = tf.broadcast_to(value, tf.concat([[width], tf.shape(_shared(value))], 0))
    rows.set_shape(stacked_shape(value.shape))
    return rows


def can_fail(node: Node) -> bool:
    """Tells whether some values make a node raise, so that it cannot run just in case."""
    inner = [child for body in node.bodies for child in body.nodes]
    return node.op in _CHECK_VALUES or any(map(can_fail, inner))


def choose(predicate: Stacked, yes: list[tf.Tensor], no: list[tf.Tensor]) -> list[tf.Tensor]:
    """Returns each client's rows from the branch that it takes."""
    if not all(
        a.shape[1:].is_fully_defined() and a.shape[1:] == b.shape[1:] for a, b in zip(yes, no)
    ):
        raise NotVectorizedError
    return [tf.where(_padded(predicate, a.shape.rank - 1), a, b) for a, b in zip(yes, no)]


def apply(node: Node, inputs: list[Any], plain: Plain, width: tf.Tensor) -> list[Any]:
    """Returns a node's outputs. `plain` emits the node's own op, on other inputs."""
    known = lambda x: isinstance(x, Stacked | tf.Tensor) and shape_of(x).rank is not None
    if node.op not in _RULES or not all(map(known, inputs)):
        raise NotVectorizedError
    if node.op in ("Shape", "ShapeN", "Size"):  # The same for every client.
        shapes = [_dynamic_shape(value, node.dtypes[0]) for value in inputs]
        return [tf.reduce_prod(shapes[0])] if node.op == "Size" else shapes
    return [
        Stacked(t) for t in tf.nest.flatten(_RULES[node.op](_Call(node, plain, width), *inputs))
    ]


class _Call(NamedTuple):
    node: Node
    plain: Plain
    width: tf.Tensor

    def stack(self, value: Any) -> tf.Tensor:
        return stack(value, self.width)

    def flag(self, name: str) -> bool:
        return self.node.attrs[name].b


def _shared(value: Any) -> tf.Tensor:
    if not isinstance(value, tf.Tensor):
        raise NotVectorizedError
    return value


def _static(value: Any) -> np.ndarray:
    if (known := tf.get_static_value(_shared(value))) is None:
        raise NotVectorizedError
    return known


def _axes(axes: Any) -> np.ndarray:
    """Moves axes past that of the clients."""
    axes = np.asarray(axes)
    return (axes + (axes >= 0)).astype(axes.dtype)


def _dynamic_shape(value: Any, dtype: tf.DType) -> tf.Tensor:
    shape = shape_of(value)
    if shape.is_fully_defined():
        return tf.constant(shape.as_list(), dtype)
    return (
        tf.shape(value.tensor, dtype)[1:] if isinstance(value, Stacked) else tf.shape(value, dtype)
    )


def _padded(value: Any, rank: int) -> tf.Tensor:
    """Returns a tensor that broadcasts, client by client, against others of `rank`."""
    if not isinstance(value, Stacked):
        return value
    tensor = value.tensor
    for _ in range(rank - shape_of(value).rank):
        tensor = tf.expand_dims(tensor, 1)
    return tensor


def _elementwise(call: _Call, *inputs: Any) -> Any:
    rank = max(shape_of(value).rank for value in inputs)
    return call.plain([_padded(value, rank) for value in inputs])


def _same_shapes(call: _Call, *inputs: Any) -> Any:
    return call.plain([call.stack(value) for value in inputs])


def _reduction(call: _Call, value: Stacked, axes: Any) -> Any:
    return call.plain([value.tensor, tf.constant(_axes(_static(axes)))])


def _with_width(call: _Call, first: Any, shape: Any) -> tf.Tensor:
    return tf.concat([[tf.cast(first, _shared(shape).dtype)], shape], 0)


def _reshape(call: _Call, value: Stacked, shape: Any) -> Any:
    result = tf.reshape(call.stack(value), _with_width(call, call.width, shape))
    result.set_shape(stacked_shape(tf.reshape(_like(value), shape).shape))
    return result


def _like(value: Stacked) -> tf.Tensor:
    """Returns one client's row, to infer a static shape from; it is never computed."""
    return value.tensor[0]


def _broadcast_to(call: _Call, value: Stacked, shape: Any) -> Any:
    rank = _shared(shape).shape[0]
    if rank is None:
        raise NotVectorizedError
    return tf.broadcast_to(_padded(value, rank), _with_width(call, call.width, shape))


def _matmul(call: _Call, left: Any, right: Any) -> Any:
    flags = call.flag("transpose_a"), call.flag("transpose_b")
    return tf.matmul(_padded(left, 2), _padded(right, 2), *flags)


def _channels_last(call: _Call) -> None:
    if call.node.attrs["data_format"].s != b"NHWC":
        raise NotVectorizedError


def _bias_add(call: _Call, value: Any, bias: Any) -> Any:
    _channels_last(call)
    return _padded(value, 0) + _padded(bias, shape_of(value).rank)


def _bias_add_grad(call: _Call, value: Stacked) -> Any:
    _channels_last(call)
    return tf.reduce_sum(value.tensor, list(range(1, shape_of(value).rank)))


def _cross_entropy(call: _Call, logits: Any, labels: Any) -> Any:
    logits, labels = call.stack(logits), call.stack(labels)
    shape = tf.shape(logits)
    rows = [-1, shape[2]]
    sparse = labels.shape.rank == 2
    loss, gradient = call.plain(
        [tf.reshape(logits, rows), tf.reshape(labels, [-1] if sparse else rows)]
    )
    return tf.reshape(loss, shape[:2]), tf.reshape(gradient, shape)


def _l2_loss(call: _Call, value: Stacked) -> Any:
    rows = tf.reshape(value.tensor, [call.width, 1, -1])
    return tf.reshape(tf.matmul(rows, rows, transpose_b=True), [-1]) / 2


def _squeeze(call: _Call, value: Stacked) -> Any:
    axes = list(call.node.attrs["squeeze_dims"].list.i)
    if not axes:
        raise NotVectorizedError
    return tf.squeeze(value.tensor, _axes(axes).tolist())


def _gather(call: _Call, params: Any, indices: Any, axis: Any) -> Any:
    if _static(axis) != 0 or call.node.attrs["batch_dims"].i:
        raise NotVectorizedError
    if isinstance(params, Stacked):
        return tf.gather(params.tensor, call.stack(indices), axis=1, batch_dims=1)
    return tf.gather(params, indices.tensor)


def _segment_sum(call: _Call, data: Any, ids: Any, count: Any) -> Any:
    count = tf.cast(_shared(count), tf.int32)
    offsets = _padded(Stacked(tf.range(call.width) * count), shape_of(ids).rank)
    ids = tf.cast(call.stack(ids), tf.int32)
    ids = tf.where(ids < 0, ids, ids + offsets)
    sums = tf.math.unsorted_segment_sum(call.stack(data), ids, call.width * count)
    return tf.reshape(sums, tf.concat([[call.width, count], tf.shape(sums)[1:]], 0))


def _strided_slice(call: _Call, value: Any, *bounds: Any) -> Any:
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = {f"{kind}_mask": call.node.attrs[f"{kind}_mask"].i << 1 for kind in kinds}
    masks["begin_mask"] |= 1
    masks["end_mask"] |= 1
    bounds = tuple(_with_width(call, first, b) for first, b in zip((0, 0, 1), bounds))
    return tf.strided_slice(call.stack(value), *bounds, **masks)


_ELEMENTWISE = """
    Abs Add AddV2 Cast Ceil DivNoNan Elu Equal Erf Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogSoftmax LogicalAnd
    LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal
    Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Softmax Softplus Sqrt Square
    SquaredDifference Sub Tanh ZerosLike
"""
_SAME_SHAPES = """
    AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SqrtGrad TanhGrad
"""
_CHECK_VALUES = {"FloorDiv", "FloorMod", "GatherV2", "Pow", "UnsortedSegmentSum"}
_CHECK_VALUES |= {"SparseSoftmaxCrossEntropyWithLogits"}
_WITH_AXES = "All Any ArgMax ArgMin ExpandDims Max Mean Min Prod Sum"
_RULES: dict[str, Any] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_SAME_SHAPES.split(), _same_shapes),
    **dict.fromkeys(_WITH_AXES.split(), _reduction),
    **dict.fromkeys(["Shape", "ShapeN", "Size"]),
    "BiasAdd": _bias_add,
    "BiasAddGrad": _bias_add_grad,
    "BroadcastTo": _broadcast_to,
    "ConcatV2": lambda call, *xs: tf.concat([*map(call.stack, xs[:-1])], _axes(_static(xs[-1]))),
    "GatherV2": _gather,
    "L2Loss": _l2_loss,
    "MatMul": _matmul,
    "Pack": lambda call, *xs: tf.stack(
        [*map(call.stack, xs)], int(_axes(call.node.attrs["axis"].i))
    ),
    "Reshape": _reshape,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "Squeeze": _squeeze,
    "StridedSlice": _strided_slice,
    "Tile": lambda call, x, times: tf.tile(call.stack(x), _with_width(call, 1, times)),
    "Transpose": lambda call, x, order: tf.transpose(call.stack(x), [0, *_axes(_static(order))]),
    "UnsortedSegmentSum": _segment_sum,
}
