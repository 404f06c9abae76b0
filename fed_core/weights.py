"""Arithmetic on whole sets of weights: nests of tensors or arrays, eagerly or in a graph."""

import collections
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fed_core import packed
from fed_core.errors import UserError
from fed_core.imports import tf, tff

Weights: TypeAlias = Sequence[tf.Tensor]  # A tensor for each of a model's weights, in their order.
Specs: TypeAlias = Sequence[tf.TensorSpec]
Nest: TypeAlias = tf.types.experimental.TensorLike  # Or tuples, lists and dicts of such.


def zeros_like(weights: Any) -> Any:
    """Returns zeros in the structure of `weights`, whose leaves may also be `tf.TensorSpec`s."""
    return tf.nest.map_structure(lambda w: tf.zeros(w.shape, w.dtype), weights)


def copy(weights: Any) -> Any:
    """Returns a copy as tensors, which later changes to `weights` do not affect."""
    detach = lambda w: w.copy() if isinstance(w, np.ndarray) else w
    return tf.nest.map_structure(lambda w: tf.convert_to_tensor(detach(w)), weights)


def add(left: Any, right: Any) -> Any:
    """Returns left + right."""
    return _pairwise(tf.add, left, right)


def subtract(left: Any, right: Any) -> Any:
    """Returns left - right."""
    return _pairwise(tf.subtract, left, right)


def _pairwise(op: Callable[[Any, Any], tf.Tensor], left: Any, right: Any) -> Any:
    """Applies `op` to matching leaves. A list matches a tuple; the shapes must be equal."""
    shapes = [
        [tf.TensorShape(getattr(w, "shape", ())) for w in tf.nest.flatten(x)] for x in (left, right)
    ]
    fit = map(tf.TensorShape.is_compatible_with, *shapes)
    if len(shapes[0]) != len(shapes[1]) or not all(fit):
        first, second = (" ".join(map(str, side)) for side in shapes)
        raise UserError(f"The two sets of weights must have the same shapes: {first}; {second}.")
    return tf.nest.map_structure(op, left, right, check_types=False)


def scale(weights: Any, factor: Any) -> Any:
    """Returns factor * weights."""
    times = lambda w: w * tf.cast(tf.convert_to_tensor(factor, dtype_hint=w.dtype), w.dtype)
    return tf.nest.map_structure(lambda w: times(tf.convert_to_tensor(w)), weights)


def mean(total: Any, weight: tf.Tensor) -> Any:
    """Returns total / weight, or zeros where the weight is 0."""
    return tf.nest.map_structure(
        lambda t: tf.math.divide_no_nan(t, tf.cast(weight, t.dtype)), total
    )


def norm(weights: Any) -> tf.Tensor:
    """Returns the L2 norm of all the weights together, as float64.

    It is 0 only if every weight is, and finite only if every weight is, so it also serves as the
    test for both. The usual case takes one pass and no copy.
    """
    tensors = [tf.convert_to_tensor(w) for w in tf.nest.flatten(weights)]
    tensors = [t if t.dtype.size >= 4 else tf.cast(t, tf.float32) for t in tensors]
    if not tensors:
        return tf.zeros([], tf.float64)

    def root_of_squares(parts: list[tf.Tensor]) -> tf.Tensor:
        return tf.sqrt(2 * tf.add_n([tf.cast(tf.nn.l2_loss(t), tf.float64) for t in parts]))

    quick = root_of_squares(tensors)
    in_range = (quick > 1e-12) & (quick < 1e18)  # Beyond it, float32 squares vanish or overflow.

    def careful() -> tf.Tensor:
        widest = max((t.dtype for t in tensors), key=lambda dtype: dtype.size)
        values = packed.join([tf.cast(t, widest) for t in tensors])  # Few ops for many tensors.
        top = tf.cast(tf.maximum(tf.reduce_max(values), -tf.reduce_min(values)), tf.float64)
        unit = tf.where((top > 0) & tf.math.is_finite(top), top, 1)
        scaled = lambda: unit * root_of_squares([tf.cast(values, tf.float64) / unit])
        return tf.cond(tf.equal(quick, 0) & (top <= 0), lambda: quick, scaled)

    return tf.cond(in_range, lambda: quick, careful)


def num_bytes(weights: Any) -> int:
    """Returns the total bytes of a nest of tensors, arrays or specs of known shape."""
    return sum(
        tf.TensorShape(w.shape).num_elements() * tf.as_dtype(w.dtype).size
        for w in tf.nest.flatten(weights)
    )


def with_containers(value_type: tff.Type) -> tff.Type:
    """Returns the type with a Python container at every level, which `tf.nest` needs."""
    if not isinstance(value_type, tff.StructType):
        return value_type
    items = [(name, with_containers(part)) for name, part in tff.structure.to_elements(value_type)]
    default = collections.OrderedDict if items and items[0][0] else tuple
    return tff.StructWithPythonType(items, value_type.python_container or default)


def show(weights: Any) -> None:
    """Prints each tensor's index, dtype, shape, and first and last values, in a graph too."""
    for i, tensor in enumerate(tf.nest.flatten(copy(weights))):
        heading = f"{i}: {tensor.dtype.name}{tensor.shape.as_list()}\n"
        tf.print(heading, tensor, sep="", output_stream=sys.stdout)
