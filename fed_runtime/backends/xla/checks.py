"""Detects the inputs on which TensorFlow's CPU kernels raise an error and XLA's do not."""

from collections.abc import Sequence

from fed_core.imports import tf
from fed_runtime.backends.xla.calls import Call
from fed_runtime.backends.xla.facts import Padding

Tensors = Sequence[tf.Tensor]


def _anywhere(call: Call, padding: Padding, place: int, is_wrong: tf.Tensor) -> tf.Tensor:
    real = padding.masked(is_wrong, call.inputs[place], range(call.rank(place)), False)
    return tf.reduce_any(real)


def _outside(indices: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    indices = tf.cast(indices, tf.int64)
    return (indices < 0) | (indices >= tf.cast(limit, tf.int64))


def zero_divisor(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor | None:
    """Returns whether an integer is divided by zero."""
    return _anywhere(call, padding, 1, inputs[1] == 0) if inputs[1].dtype.is_integer else None


def negative_power(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor | None:
    """Returns whether an integer is raised to a negative power."""
    return _anywhere(call, padding, 1, inputs[1] < 0) if inputs[1].dtype.is_integer else None


def not_finite(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """Returns whether `CheckNumerics` finds NaN or infinity."""
    return _anywhere(call, padding, 0, ~tf.math.is_finite(inputs[0]))


def label(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """Returns whether a label is not one of the classes."""
    return _anywhere(call, padding, 1, _outside(inputs[1], padding.length(call.inputs[0], 1)))


def index(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """Returns whether `GatherV2` reads outside its axis."""
    length = padding.length(call.inputs[0], call.axes(call.constants[2])[0])
    return _anywhere(call, padding, 1, _outside(inputs[1], length))


def index_vector(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """Returns whether `GatherNd` reads outside its first axes."""
    lengths = [padding.length(call.inputs[0], axis) for axis in range(call.inputs[1].shape[-1])]
    return _anywhere(call, padding, 1, _outside(inputs[1], tf.stack(lengths)))


def segment(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """Returns whether a segment id is too large. A negative one only drops its row."""
    count = tf.cast(padding.length(call.outputs[0], 0), tf.int64)
    return _anywhere(call, padding, 1, tf.cast(inputs[1], tf.int64) >= count)


def empty_range(call: Call, padding: Padding, inputs: Tensors) -> tf.Tensor:
    """Returns whether random integers are drawn from an empty range."""
    return inputs[4] >= inputs[5]
