"""A convolution's two gradients in fewer multiplications, as batched matrix products.

Lavin and Gray, Fast Algorithms for Convolutional Neural Networks, 2016. Along each axis, a tile of
m outputs is y = Aᵀ[(G·w) ⊙ (B·x)], which takes m + r - 1 products for a window of r, not m·r. Both
gradients need A·dy, and TensorFlow computes it once.

The convolution itself stays direct: here an output that should be 0 would be rounding noise, and a
ReLU would let its gradient through.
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
_MOST_WORK = 0.7  # As a share of the direct method's, whose kernels are more efficient.


class _Axis(NamedTuple):
    """The transforms of a whole axis. Their rows are its tiles' points, tile by tile."""

    inputs: np.ndarray  # B
    outputs: np.ndarray  # A
    window: np.ndarray  # G, which all tiles share.

    @property
    def tiles(self) -> int:
        return len(self.inputs) // len(self.window)


def _axis(length: int, window: int, is_padded: bool) -> _Axis:
    """Returns Toom and Cook's transforms: polynomials are evaluated at points and at infinity."""
    outputs, before = (length, (window - 1) // 2) if is_padded else (length - window + 1, 0)
    sizes = range(2, len(_POINTS) + 3 - window)
    size = min(sizes, key=lambda size: math.ceil(outputs / size) * (size + window - 1))
    tiles, points = math.ceil(outputs / size), size + window - 1
    evaluate = lambda terms: np.vstack(
        [np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]]
    )
    inputs = np.zeros([tiles, points, tiles * size + window - 1])
    for tile in range(tiles):
        inputs[tile, :, tile * size :][:, :points] = np.linalg.inv(evaluate(points)).T
    return _Axis(
        inputs.reshape(tiles * points, -1)[:, before : before + length],
        np.kron(np.eye(tiles), evaluate(size))[:, :outputs],
        evaluate(window),
    )


def gradient(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Operation | None:
    """Emits a convolution's gradient, if that takes much less work in this way."""
    of_images = node.op == "Conv2DBackpropInput"
    if not (of_images or node.op == "Conv2DBackpropFilter") or node.dtypes != (tf.float32,):
        return None
    if {*node.attrs["strides"].list.i, *node.attrs["dilations"].list.i} != {1}:
        return None
    images, kernel, slopes = inputs  # Of the one whose gradient it is, only the shape is given.
    sizes = kernel.shape if of_images else tf.TensorShape(tf.get_static_value(kernel))
    if not (kernels.is_usual(node) and sizes.is_fully_defined()):
        return None
    *window, channels, filters = sizes
    is_padded = node.attrs["padding"].s == b"SAME"
    lengths = slopes.shape.with_rank(4)[1:3]
    if not all(length and length <= _LARGEST_IMAGE for length in lengths):
        return None
    if not all(1 < r <= _LARGEST_WINDOW for r in window):
        return None
    if images.shape != [4] if of_images else images.shape.with_rank(4)[3] != channels:
        return None  # It may have groups.
    rows, columns = (
        _axis(length + (0 if is_padded else r - 1), r, is_padded)
        for length, r in zip(lengths, window)
    )
    direct = 2 * math.prod(lengths) * math.prod(sizes)
    if (
        _work(rows, columns, channels, filters, slopes.shape[0] or _USUAL_BATCH)
        >= _MOST_WORK * direct
    ):
        return None
    slopes.set_shape([None, None, None, filters])
    slopes = _to_points(slopes, rows.outputs, columns.outputs, rows, columns)
    if of_images:
        return tf.reshape(_of_images(kernel, slopes, rows, columns), images).op
    return _of_kernel(images, slopes, rows, columns).op


def _work(rows: _Axis, columns: _Axis, channels: int, filters: int, batch: int) -> float:
    """Counts the multiplications that both gradients take for one image."""
    transform = lambda first, second: first.size * second.shape[1] + len(first) * second.size
    return (
        2 * len(rows.inputs) * len(columns.inputs) * channels * filters
        + 2 * channels * transform(rows.inputs, columns.inputs)
        + filters * transform(rows.outputs, columns.outputs)
        + 2 * channels * filters * rows.window.size * columns.window.size / batch
    )


def _times(matrix: np.ndarray, stack: tf.Tensor) -> tf.Tensor:
    return kernels.batched_product(tf.constant(matrix[np.newaxis], tf.float32), stack)


def _to_points(
    images: tf.Tensor, down: np.ndarray, across: np.ndarray, rows: _Axis, columns: _Axis
) -> tf.Tensor:
    """Transforms images to [row tile, row point, column point, column tile · image, channel]."""
    channels = images.shape[3]
    values = _times(down, tf.reshape(tf.transpose(images, [1, 2, 0, 3]), [1, down.shape[1], -1]))
    values = _times(
        _by_point(across, columns), tf.reshape(values, [len(down), across.shape[1], -1])
    )
    return tf.reshape(values, [rows.tiles, len(rows.window), len(columns.window), -1, channels])


def _by_point(transform: np.ndarray, axis: _Axis) -> np.ndarray:
    """Orders a transform's rows point by point."""
    return (
        transform.reshape(axis.tiles, len(axis.window), -1).swapaxes(0, 1).reshape(transform.shape)
    )


def _of_images(kernel: tf.Tensor, slopes: tf.Tensor, rows: _Axis, columns: _Axis) -> tf.Tensor:
    height, width, channels, filters = kernel.shape
    kernel = tf.reshape(kernel, [1, height * width, -1])
    kernel = _times(np.kron(rows.window, columns.window), kernel)
    kernel = tf.reshape(kernel, [1, len(rows.window), len(columns.window), channels, filters])
    values = kernels.batched_product(slopes, kernel, transpose_right=True)
    down, across = rows.inputs.T, _by_point(columns.inputs, columns).T
    values = _times(across, tf.reshape(values, [down.shape[1], across.shape[1], -1]))
    values = _times(down, tf.reshape(values, [1, down.shape[1], -1]))
    return tf.transpose(tf.reshape(values, [len(down), len(across), -1, channels]), [2, 0, 1, 3])


def _of_kernel(images: tf.Tensor, slopes: tf.Tensor, rows: _Axis, columns: _Axis) -> tf.Tensor:
    values = _to_points(images, rows.inputs, columns.inputs, rows, columns)
    values = kernels.batched_product(values, slopes, transpose_left=True)
    back = np.kron(rows.window, columns.window).T
    values = _times(back, tf.reshape(tf.reduce_sum(values, 0), [1, back.shape[1], -1]))
    window = rows.window.shape[1], columns.window.shape[1]
    return tf.reshape(values, [*window, images.shape[3], slopes.shape[-1]])
