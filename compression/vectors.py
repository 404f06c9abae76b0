"""A list of tensors as one vector, and back; and a tensor as a matrix."""

from fed_core import packed
from fed_core.imports import tf

Tensors = list[tf.Tensor]
Shapes = list[tf.TensorShape]


def size(items: Tensors | Shapes) -> int:
    """Returns the number of coordinates in tensors or shapes."""
    return sum(getattr(item, "shape", item).num_elements() for item in items)


def flatten(tensors: Tensors, length: int | None = None) -> tf.Tensor:
    """Returns all the values in order, followed by zeros up to `length`."""
    padding = [tf.zeros([length - size(tensors)])] if length else []
    return packed.join([*tensors, *padding])


def split(values: tf.Tensor, shapes: Shapes) -> Tensors:
    """Undoes `flatten`, and drops any padding."""
    return packed.split(values, shapes)


def as_matrix(tensor: tf.Tensor, rows: int, columns: int, transposed: bool) -> tf.Tensor:
    """Returns a tensor as rows × columns; if `transposed`, its last axis gives the rows."""
    if transposed:
        return tf.transpose(tf.reshape(tensor, [columns, rows]))
    return tf.reshape(tensor, [rows, columns])
