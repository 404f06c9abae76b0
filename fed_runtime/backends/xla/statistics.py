"""The ops that divide by the number of rows, written out so that they count only the real ones."""

from collections.abc import Sequence

from fed_core.imports import tf
from fed_runtime.backends.xla.calls import Call
from fed_runtime.backends.xla.facts import Padding

Tensors = Sequence[tf.Tensor]


def mean(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """`Mean`, of an input whose padding is zeros."""
    value, axes = inputs[0], call.axes(call.constants[1]) if call.rank(0) else []
    wide = tf.float32 if value.dtype in (tf.float16, tf.bfloat16) else value.dtype
    total = tf.reduce_sum(tf.cast(value, wide), axes, call.attr("keep_dims").b)
    divide = tf.realdiv if wide.is_floating else tf.truncatediv
    return tf.cast(divide(total, padding.count(call.inputs[0], axes, wide)), value.dtype)


class _Channels:
    """Sums and means over all the axes of a normalization's input but that of the channels."""

    def __init__(self, call: Call, padding: Padding) -> None:
        self._fact, self._padding, rank = call.inputs[0], padding, call.rank(0)
        channels = 1 if call.attr("data_format").s.startswith(b"NC") else rank - 1
        self._axes = [axis for axis in range(rank) if axis != channels]
        self._shape = [-1 if axis == channels else 1 for axis in range(rank)]
        self.count = padding.count(self._fact, self._axes, tf.float32)

    def sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._padding.masked(tensor, self._fact, self._axes, 0), self._axes)

    def spread(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.reshape(vector, self._shape)


def batch_norm(call: Call, padding: Padding, inputs: Tensors) -> list[tf.Tensor]:
    """`FusedBatchNormV3`: the output, the moving statistics, and the batch's for the gradient."""
    value, scale, offset, *moving = inputs
    channels, wide = _Channels(call, padding), tf.cast(value, tf.float32)
    average, variance = moving
    if call.attr("is_training").b:
        average = channels.sum(wide) / channels.count
        variance = channels.sum(tf.square(wide - channels.spread(average))) / channels.count
        fresh = [average, variance * (channels.count / tf.maximum(channels.count - 1, 1))]
        share = call.attr("exponential_avg_factor").f
        mixed = lambda old, new: new if share == 1 else (1 - share) * old + share * new
        moving = list(map(mixed, moving, fresh))
    gain = scale * tf.math.rsqrt(variance + call.attr("epsilon").f)
    result = (wide - channels.spread(average)) * channels.spread(gain) + channels.spread(offset)
    return [tf.cast(result, value.dtype), *moving, average, variance, tf.zeros([])]


def batch_norm_gradient(call: Call, padding: Padding, inputs: Tensors) -> list[tf.Tensor]:
    """`FusedBatchNormGradV3`: the gradients of the input, the scale and the offset."""
    gradient, value, scale, average, variance, _ = (tf.cast(x, tf.float32) for x in inputs)
    channels = _Channels(call, padding)
    inverse = tf.math.rsqrt(variance + call.attr("epsilon").f)
    normalized = (value - channels.spread(average)) * channels.spread(inverse)
    of_scale, of_offset = channels.sum(gradient * normalized), channels.sum(gradient)
    if call.attr("is_training").b:
        through_batch = channels.spread(of_offset) + normalized * channels.spread(of_scale)
        gradient -= through_batch / channels.count
    of_value = tf.cast(gradient * channels.spread(scale * inverse), inputs[0].dtype)
    return [of_value, of_scale, of_offset, tf.zeros([0]), tf.zeros([0])]
