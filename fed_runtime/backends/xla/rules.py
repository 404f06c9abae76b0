"""The ops that run in XLA, and how each keeps a batch's padding out of its real results."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends.xla import checks, philox, statistics
from fed_runtime.backends.xla.calls import Axes, Call, Emit, Rule
from fed_runtime.backends.xla.facts import Padding
from fed_runtime.ir.nodes import UNROUNDED

BlocksByAxis = Mapping[int, int] | None


def _zero(dtype: tf.DType) -> Any:
    return False if dtype.is_bool else 0


def _one(dtype: tf.DType) -> Any:
    return True if dtype.is_bool else 1


def _lowest(dtype: tf.DType) -> Any:
    return -np.inf if dtype.is_floating else dtype.min


def _highest(dtype: tf.DType) -> Any:
    return np.inf if dtype.is_floating else dtype.max


def _given_axes(call: Call) -> Axes:
    return {0: call.axes(call.constants[1])}


def _last_axes(count: int, *places: int) -> Callable[[Call], Axes]:
    return lambda call: {place: range(call.rank(place))[-count:] for place in places}


def _all_axes(*places: int) -> Callable[[Call], Axes]:
    return lambda call: {place: range(call.rank(place)) for place in places}


def _row_by_row(rows: Sequence[int], whole: Sequence[int] = (), **options: Any) -> Rule:
    """Returns the rule of an op that takes the inputs `rows` one example at a time."""

    def mixes(call: Call) -> Axes:
        return {place: range(int(place in rows), call.rank(place)) for place in [*rows, *whole]}

    return Rule(mixes=mixes, **options)


def _product_axes(left: str, right: str) -> Callable[[Call], Axes]:
    return lambda call: {
        0: call.axes(-2 if call.attr(left).b else -1, 0),
        1: call.axes(-1 if call.attr(right).b else -2, 1),
    }


def _product(call: Call, padding: Padding, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """TF32 is a setting of the whole worker, and float64 is the way around it."""
    dtype = tf.float64 if UNROUNDED in call.node.attrs else inputs[0].dtype
    left, right = (tf.cast(each, dtype) for each in inputs)
    product = tf.matmul(left, right, call.attr("transpose_a").b, call.attr("transpose_b").b)
    return tf.cast(product, inputs[0].dtype)


def _einsum_axes(call: Call) -> Axes:
    operands, result = call.attr("equation").s.decode().split("->")
    summed = {}
    for place, labels in enumerate(operands.split(",")):
        labels = labels.replace("...", "." * (call.rank(place) - len(labels) + 3))
        summed[place] = [axis for axis, label in enumerate(labels) if label not in result]
    return summed


def _bias_axes(call: Call) -> Axes:
    channels = 1 if call.attr("data_format").s == b"NCHW" else call.rank(0) - 1
    return {0: [axis for axis in range(call.rank(0)) if axis != channels]}


def _split_axes(value: int, axis: int) -> Callable[[Call], Axes]:
    return lambda call: {value: call.axes(call.constants[axis], value)}


def _reshaped_blocks(call: Call) -> BlocksByAxis:
    """Returns the blocks after a reshape. Axes merged in front of a padded one multiply them."""
    source, target = call.inputs[0], call.outputs[0]
    if len(source.padded) != len(target.padded):
        return None
    blocks = {}
    for old, new in zip(sorted(source.padded), sorted(target.padded)):
        before = math.prod(source.shape[:old]) * source.padded[old]
        blocks[new], rest = divmod(before, max(math.prod(target.shape[:new]), 1))
        if rest or not blocks[new] or target.shape[new] % (blocks[new] * call.batch_rows):
            return None
    return blocks


def _kept_whole(place: int) -> Callable[[Call], BlocksByAxis]:
    """Returns the `blocks` of a slice or its gradient, which must keep padded axes whole."""

    def blocks(call: Call) -> BlocksByAxis:
        source, target = call.inputs[place], call.outputs[0]
        lengths = [[fact.shape[axis] for axis in sorted(fact.padded)] for fact in (source, target)]
        if lengths[0] != lengths[1] or _reverses_padding(call):
            return None
        return dict(zip(sorted(target.padded), (b for _, b in sorted(source.padded.items()))))

    return blocks


def _reverses_padding(call: Call) -> bool:
    if not call.node.op.startswith("StridedSlice"):
        return False
    whole = call.inputs[0] if call.node.op == "StridedSlice" else call.outputs[0]
    has = lambda kind, entry: call.attr(f"{kind}_mask").i >> entry & 1
    steps = [
        None if has("ellipsis", entry) else step
        for entry, step in enumerate(call.constants[3])
        if not has("new_axis", entry)
    ]
    if None in steps:
        steps[steps.index(None) : steps.index(None) + 1] = [1] * (len(whole.shape) - len(steps) + 1)
    return any(axis in whole.padded and (step or 0) < 0 for axis, step in enumerate(steps))


def _inherited_but(call: Call, axis: int, blocks: int) -> BlocksByAxis:
    """Returns the first input's blocks, with another number along one axis if that is padded."""
    inherited = {a: call.inputs[0].padded.get(a, 1) for a in call.outputs[0].padded}
    return {**inherited, axis: blocks} if axis in inherited else inherited


def _joined_blocks(call: Call) -> BlocksByAxis:
    parts, axis = call.inputs[:-1], call.axes(call.constants[len(call.inputs) - 1])[0]
    if any(part.padded != parts[0].padded for part in parts):
        return None
    if axis in parts[0].padded and any(part.shape != parts[0].shape for part in parts):
        return None
    return _inherited_but(call, axis, parts[0].padded.get(axis, 1) * len(parts))


def _tiled_blocks(call: Call) -> BlocksByAxis:
    source, times = call.inputs[0].padded, call.constants[1]
    return {a: source[a] * int(times[a]) if a in source else 1 for a in call.outputs[0].padded}


def _space_to_batch_blocks(call: Call) -> BlocksByAxis:
    return _inherited_but(call, 0, call.inputs[0].padded.get(0, 1) * int(call.constants[1].prod()))


def _batch_to_space_blocks(call: Call) -> BlocksByAxis:
    blocks, rest = divmod(call.inputs[0].padded.get(0, 0), int(call.constants[1].prod()))
    return None if rest else _inherited_but(call, 0, blocks)


def _gathered_axes(call: Call) -> Axes:
    """Returns a gather's axes that mix padding: all but padded ones with a single block."""
    is_vectors = call.node.op == "GatherNd"
    axes = range(call.inputs[1].shape[-1]) if is_vectors else call.axes(call.constants[2])
    return {0: [axis for axis in axes if call.inputs[0].padded.get(axis) != 1]}


def _segment_blocks(call: Call) -> BlocksByAxis:
    data, ids = call.inputs[:2]
    if ids.padded != {axis: b for axis, b in data.padded.items() if axis < len(ids.shape)}:
        return None
    return {a: data.padded[a - 1 + len(ids.shape)] if a else 1 for a in call.outputs[0].padded}


def _leading_only(call: Call) -> BlocksByAxis:
    """Returns the blocks of a generated sequence, of which only axis 0 may be padded."""
    return None if set(call.outputs[0].padded) - {0} else dict.fromkeys(call.outputs[0].padded, 1)


def _range_blocks(call: Call) -> BlocksByAxis:
    starts_at_zero = call.constants[0] == 0 and call.constants[2] == 1
    return _leading_only(call) if starts_at_zero or not call.outputs[0].padded else None


def _random(draw: Callable, fails: Emit | None = None) -> Rule:
    def emit(call: Call, padding: Padding, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        output = call.outputs[0]
        return draw(output.shape, *inputs[1:3], *(inputs[4:] or [output.dtype]))

    def blocks(call: Call) -> BlocksByAxis:
        return None if call.constants[3] == _THREEFRY else _leading_only(call)

    return Rule(known=(0, 3), blocks=blocks, fails=fails, emit=emit)


def _reduction(fill: Callable[[tf.DType], Any], emit: Emit | None = None) -> Rule:
    return Rule(known=(1,), mixes=_given_axes, fill=fill, emit=emit)


def _position(fill: Callable[[tf.DType], Any]) -> Rule:
    """Returns the rule of `ArgMax` or `ArgMin`, which need a padded axis to have one block."""

    def blocks(call: Call) -> BlocksByAxis:
        (axis,), source = call.axes(call.constants[1]), call.inputs[0].padded
        others = {a - (a > axis): count for a, count in source.items() if a != axis}
        return others if source.get(axis, 1) == 1 else None

    return _reduction(fill)._replace(blocks=blocks)


_THREEFRY = 2  # The one generator for which TensorFlow's CPU kernels do not run Philox.
_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd Bitcast BitwiseAnd BitwiseOr
    BitwiseXor Cast Ceil ClipByValue Cos Cosh DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor
    Greater GreaterEqual Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma
    Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike
    RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad
    Select SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign
    SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad Xdivy Xlog1py Xlogy
    ZerosLike LeftShift RightShift
"""
_CONVOLUTIONS = {
    "Conv2D": ("Conv2DBackpropInput", "Conv2DBackpropFilter"),
    "Conv3D": ("Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"),
    "DepthwiseConv2dNative": (
        "DepthwiseConv2dNativeBackpropInput",
        "DepthwiseConv2dNativeBackpropFilter",
    ),
}
RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), Rule()),
    **dict.fromkeys(["Div", "FloorDiv", "FloorMod", "Mod"], Rule(fails=checks.zero_divisor)),
    "Pow": Rule(fails=checks.negative_power),
    "CheckNumerics": Rule(fails=checks.not_finite, emit=lambda call, padding, inputs: inputs[0]),
    # Shapes.
    **dict.fromkeys(["BroadcastTo", "ExpandDims", "OneHot", "Transpose"], Rule(known=(1,))),
    **dict.fromkeys(["EnsureShape", "Pack", "Squeeze"], Rule()),
    **dict.fromkeys(["MirrorPad", "Pad", "PadV2"], Rule(known=(1,), blocks=_kept_whole(0))),
    "ConcatV2": Rule(known=(-1,), blocks=_joined_blocks),
    "Fill": Rule(known=(0,)),
    "Range": Rule(known=(0, 1, 2), blocks=_range_blocks),
    "Reshape": Rule(known=(1,), blocks=_reshaped_blocks),
    "ReverseV2": Rule(known=(1,), mixes=_given_axes),
    "Slice": Rule(known=(1, 2), blocks=_kept_whole(0)),
    "Split": Rule(known=(0,), mixes=_split_axes(1, 0)),
    "SplitV": Rule(known=(1, 2), mixes=_split_axes(0, 2)),
    "StridedSlice": Rule(known=(1, 2, 3), blocks=_kept_whole(0)),
    "StridedSliceGrad": Rule(known=(0, 1, 2, 3), blocks=_kept_whole(4)),
    "Tile": Rule(known=(1,), blocks=_tiled_blocks),
    "Unpack": Rule(mixes=lambda call: {0: call.axes(call.attr("axis").i)}),
    "MatrixBandPart": Rule(mixes=_last_axes(2, 0)),
    # Reductions and products.
    **dict.fromkeys(["Any", "Cumsum", "Sum"], _reduction(_zero)),
    **dict.fromkeys(["All", "Prod"], _reduction(_one)),
    "Max": _reduction(_lowest),
    "Min": _reduction(_highest),
    "ArgMax": _position(_lowest),
    "ArgMin": _position(_highest),
    "Mean": _reduction(_zero, statistics.mean),
    "L2Loss": Rule(mixes=_all_axes(0), fill=_zero),
    "BiasAddGrad": Rule(mixes=_bias_axes, fill=_zero),
    "MatMul": Rule(mixes=_product_axes("transpose_a", "transpose_b"), fill=_zero, emit=_product),
    "BatchMatMulV2": Rule(mixes=_product_axes("adj_x", "adj_y"), fill=_zero),
    "Einsum": Rule(mixes=_einsum_axes, fill=_zero),
    **dict.fromkeys(["LogSoftmax", "Softmax"], Rule(mixes=_last_axes(1, 0), fill=_lowest)),
    "SoftmaxCrossEntropyWithLogits": Rule(mixes=_last_axes(1, 0, 1)),
    "SparseSoftmaxCrossEntropyWithLogits": Rule(mixes=_last_axes(1, 0), fails=checks.label),
    "InTopKV2": Rule(known=(2,), mixes=_last_axes(1, 0)),
    # Embeddings.
    "GatherV2": Rule(known=(2,), mixes=_gathered_axes, fails=checks.index),
    "GatherNd": Rule(mixes=_gathered_axes, fails=checks.index_vector),
    "UnsortedSegmentSum": Rule(
        known=(2,),
        mixes=lambda call: {0: range(call.rank(1))},
        fill=_zero,
        blocks=_segment_blocks,
        fails=checks.segment,
    ),
    # Convolutions, pooling and normalization.
    **dict.fromkeys(_CONVOLUTIONS, _row_by_row([0], [1])),
    **{op: _row_by_row([2], [1], known=(0,)) for op, _ in _CONVOLUTIONS.values()},
    **{op: Rule((1,), _all_axes(0, 2), _zero) for _, op in _CONVOLUTIONS.values()},
    **dict.fromkeys(["AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"], _row_by_row([0])),
    **dict.fromkeys(["AvgPoolGrad", "AvgPool3DGrad"], _row_by_row([1], known=(0,))),
    **dict.fromkeys(["MaxPoolGrad", "MaxPool3DGrad"], _row_by_row([0, 1, 2])),
    "SpaceToBatchND": _row_by_row([0], known=(1, 2), blocks=_space_to_batch_blocks),
    "BatchToSpaceND": _row_by_row([0], known=(1, 2), blocks=_batch_to_space_blocks),
    "FusedBatchNormV3": Rule(emit=statistics.batch_norm),
    "FusedBatchNormGradV3": Rule(emit=statistics.batch_norm_gradient),
    # Random numbers.
    "StatelessRandomGetKeyCounter": Rule(emit=lambda c, p, inputs: philox.key_and_counter(*inputs)),
    "StatelessRandomNormalV2": _random(philox.normal),
    "StatelessRandomUniformFullIntV2": _random(philox.bits),
    "StatelessRandomUniformIntV2": _random(philox.integers, checks.empty_range),
    "StatelessRandomUniformV2": _random(philox.uniform),
}
