"""DRIVE: Vargaftik et al. 2021, "One-bit Distributed Mean Estimation", arXiv 2105.08339."""

import dataclasses

from compression import vectors
from compression.codec import Codec
from compression.transforms import draws
from compression.transforms.rotation import Blocks
from compression.vectors import Shapes, Tensors
from compression.wire import packing
from compression.wire.payload import Reader
from fed_core.imports import tf

_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class Drive(Codec):
    """Rotates to y, and sends its signs and the scale ‖y‖₂²/‖y‖₁. The error is π/2 - 1.

    The paper rotates the whole vector; here each block of about 1,024 values has its own scale.
    """

    unbiased = True
    payload_name = "Drive"

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, blocks = draws.key_of(seed), Blocks.covering(vectors.size(tensors), _BLOCK)
        scales, positive = blocks.rotate(vectors.flatten(tensors, blocks.size), key, quantize)
        return [key, scales, packing.pack(positive, 2)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, blocks = reader.take(tf.int32), Blocks.covering(vectors.size(shapes), _BLOCK)
        scales = reader.take(tf.float32, blocks.count)
        positive = tf.reshape(packing.unpack(reader, blocks.size, 2, tf.uint8), [blocks.count, -1])
        return vectors.split(blocks.restore((scales, positive), key, _dequantize), shapes)


def quantize(y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row's scale, and which values count as positive; zero does."""
    squares = tf.square(tf.math.reduce_euclidean_norm(y, 1))
    return tf.math.divide_no_nan(squares, tf.reduce_sum(tf.abs(y), 1)), y >= 0


def _dequantize(fields: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
    scales, positive = fields
    return (tf.cast(positive, tf.float32) - 0.5) * (2 * scales[:, tf.newaxis])
