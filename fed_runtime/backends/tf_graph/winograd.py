"""A convolution and its gradients in fewer multiplications, as batched matrix products.

Lavin and Gray, Fast Algorithms for Convolutional Neural Networks, 2016. Along each axis, a tile of
m outputs is y = Aᵀ[(G·w) ⊙ (B·x)], which takes m + r - 1 products for a window of r, not m·r. The
three ops have G·w, B·x and A·dy in common, and TensorFlow computes each of those once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import kernels
from fed_runtime.ir.nodes import Node

_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)  # With more, float32 loses too many digits.
_LARGEST_WINDOW, _LARGEST_IMAGE = 7, 256
_USUAL_BATCH = 8  # Stands for a batch size that is not known while tracing.
_MOST_WORK = 2 / 3  # The direct kernels do more multiplications in the same time.
_KERNEL_COST = 4  # A kernel's transform waits for memory, so its multiplications count for more.


class _Axis(NamedTuple):
    """The transforms along a whole axis of an image.

    Attributes:
        inputs: B, with a row for each point of each tile.
        outputs: A, likewise.
        window: G, which all tiles share.
        reach: 1 where an output depends on an input, and else 0.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    window: np.ndarray
    reach: np.ndarray


def _axis(outputs: int, window: int, is_padded: bool, by_point: bool) -> _Axis:
    """Returns Toom and Cook's transforms, with their rows in the order of points or of tiles."""
    sizes = range(2, len(_POINTS) + 3 - window)
    size = min(sizes, key=lambda size: math.ceil(outputs / size) * (size + window - 1))
    tiles, points = math.ceil(outputs / size), size + window - 1

    def evaluate(terms: int) -> np.ndarray:
        """Takes a polynomial to its values at the points, of which the last is infinity."""
        finite = np.vander(_POINTS[: points - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    def for_each_tile(transform: np.ndarray, length: int, before: int) -> np.ndarray:
        shifts = [np.eye(transform.shape[1], length, tile * size - before) for tile in range(tiles)]
        return np.stack([transform @ shift for shift in shifts], int(by_point)).reshape(-1, length)

    length, before = (outputs, (window - 1) // 2) if is_padded else (outputs + window - 1, 0)
    return _Axis(
        for_each_tile(np.linalg.inv(evaluate(points)).T, length, before),
        for_each_tile(evaluate(size), outputs, 0),
        evaluate(window),
        sum(np.eye(outputs, length, offset - before) for offset in range(window)),
    )


class _Convolution(NamedTuple):
    """Its points are laid out as [row tile, row point, column point, column tile · image, ·]."""

    rows: _Axis
    columns: _Axis
    channels: int
    filters: int

    def work(self, batch: int) -> float:
        """Returns the multiplications of all three ops, as a share of the direct method's."""
        rows, columns, channels, filters = self
        transform = lambda down, across: down.size * across.shape[1] + len(down) * across.size
        products = len(rows.inputs) * len(columns.inputs) * channels * filters
        transforms = (
            channels * transform(rows.inputs, columns.inputs)
            + filters * transform(rows.outputs, columns.outputs)
            + _KERNEL_COST * channels * filters * self._window.size / batch
        )
        direct = len(rows.reach) * len(columns.reach) * channels * filters * self._window.shape[1]
        return (3 * products + 2 * transforms) / (3 * direct)

    def outputs(self, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Returns the convolution."""
        rows, columns = self.rows, self.columns
        points = kernels.batched_product(self._images(images), self._kernel(kernel))
        values = _along_both(rows.outputs.T, columns.outputs.T, points)
        # A window of zeros must give 0. Rounding noise would let a gradient through a ReLU.
        sizes = tf.reduce_sum(tf.abs(_by_place(images)), 3)
        is_reached = tf.sign(tf.reshape(_along_both(rows.reach, columns.reach, sizes), [-1, 1]))
        values = tf.reshape(values, [-1, self.filters]) * is_reached
        return _by_image(values, len(rows.reach), len(columns.reach), self.filters)

    def gradient_of_images(self, kernel: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
        """Returns the gradient of the images, from that of the outputs."""
        down, across = self.rows.inputs.T, self.columns.inputs.T
        points = kernels.batched_product(self._slopes(slopes), self._kernel(kernel), False, True)
        return _by_image(_along_both(down, across, points), len(down), len(across), self.channels)

    def gradient_of_kernel(self, images: tf.Tensor, slopes: tf.Tensor) -> tf.Tensor:
        """Returns the gradient of the kernel, from that of the outputs."""
        points = kernels.batched_product(self._images(images), self._slopes(slopes), True)
        values = _times(self._window.T, tf.reduce_sum(points, 0), 1)
        window = self.rows.window.shape[1], self.columns.window.shape[1]
        return tf.reshape(values, [*window, self.channels, self.filters])

    @property
    def _window(self) -> np.ndarray:
        return np.kron(self.rows.window, self.columns.window)

    def _kernel(self, kernel: tf.Tensor) -> tf.Tensor:
        points = len(self.rows.window), len(self.columns.window)
        return tf.reshape(_times(self._window, kernel, 1), [1, *points, *kernel.shape[2:]])

    def _images(self, images: tf.Tensor) -> tf.Tensor:
        return self._points(self.rows.inputs, self.columns.inputs, images, self.channels)

    def _slopes(self, slopes: tf.Tensor) -> tf.Tensor:
        return self._points(self.rows.outputs, self.columns.outputs, slopes, self.filters)

    def _points(self, down: np.ndarray, across: np.ndarray, x: tf.Tensor, depth: int) -> tf.Tensor:
        points = len(self.rows.window), len(self.columns.window)
        shape = [len(down) // points[0], *points, -1, depth]
        return tf.reshape(_along_both(down, across, _by_place(x)), shape)


def emit(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Operation | None:
    """Emits a convolution or one of its gradients, if that takes much less work in this way.

    A convolution gains only beside its kernel's gradient, so the caller asks for no other.
    """
    if (convolution := _recognized(node, inputs)) is None:
        return None
    batch = inputs[0 if node.op == "Conv2D" else 2].shape.with_rank(4)[0]
    if convolution.work(batch or _USUAL_BATCH) > _MOST_WORK:
        return None
    if node.op == "Conv2D":
        return convolution.outputs(*inputs).op
    if node.op == "Conv2DBackpropFilter":
        return convolution.gradient_of_kernel(inputs[0], inputs[2]).op
    return tf.reshape(convolution.gradient_of_images(*inputs[1:]), inputs[0]).op


def _recognized(node: Node, inputs: Sequence[tf.Tensor]) -> _Convolution | None:
    """Returns a convolution of known sizes that has no strides, dilation or groups."""
    if node.op not in kernels.CONVOLUTIONS or node.dtypes != (tf.float32,):
        return None
    if {*node.attrs["strides"].list.i, *node.attrs["dilations"].list.i} != {1}:
        return None
    # A gradient is given only the shape of what it is the gradient of.
    images, kernel = inputs[:2]
    sizes = tf.TensorShape(tf.get_static_value(kernel)) if kernel.dtype.is_integer else kernel.shape
    if not (kernels.is_usual(node) and sizes.is_fully_defined()):
        return None
    *window, channels, filters = sizes
    if images.shape != [4] if images.dtype.is_integer else images.shape.with_rank(4)[3] != channels:
        return None
    is_padded, is_forward = node.attrs["padding"].s == b"SAME", node.op == "Conv2D"
    lengths = list(inputs[0 if is_forward else 2].shape.with_rank(4)[1:3])
    if is_forward and not is_padded:
        lengths = [length and length - r + 1 for length, r in zip(lengths, window)]
    if not all(0 < (length or 0) <= _LARGEST_IMAGE for length in lengths):
        return None
    if not all(1 < r <= _LARGEST_WINDOW for r in window):
        return None
    rows = _axis(lengths[0], window[0], is_padded, by_point=False)
    columns = _axis(lengths[1], window[1], is_padded, by_point=True)
    return _Convolution(rows, columns, channels, filters)


def _times(matrix: np.ndarray, values: tf.Tensor, count: int) -> tf.Tensor:
    """Takes `values` for so many matrices, and multiplies each from the left."""
    stack = tf.reshape(values, [count, matrix.shape[1], -1])
    return kernels.batched_product(tf.constant(matrix[np.newaxis], tf.float32), stack)


def _along_both(down: np.ndarray, across: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """Transforms the first two axes. The first axis is done where there are fewer values."""
    if len(down) > down.shape[1]:
        return _times(across, _times(down, values, 1), len(down))
    return _times(down, _times(across, values, down.shape[1]), 1)


def _by_place(images: tf.Tensor) -> tf.Tensor:
    return tf.transpose(images, [1, 2, 0, 3])


def _by_image(values: tf.Tensor, height: int, width: int, depth: int) -> tf.Tensor:
    return tf.transpose(tf.reshape(values, [height, width, -1, depth]), [2, 0, 1, 3])
