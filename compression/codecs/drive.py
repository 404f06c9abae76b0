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
        scales, positive = quantize(blocks.rotate(vectors.flatten(tensors, blocks.size), key))
        return [key, scales, packing.pack(positive, 2)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, blocks = reader.take(tf.int32), Blocks.covering(vectors.size(shapes), _BLOCK)
        scales = reader.take(tf.float32, blocks.count)
        signs = 2 * tf.reshape(packing.unpack(reader, blocks.size, 2), [blocks.count, -1]) - 1
        return vectors.split(blocks.restore(scales[:, tf.newaxis] * signs, key), shapes)


def quantize(y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each row's scale, and which values count as positive; zero does."""
    return tf.math.divide_no_nan(tf.reduce_sum(y * y, 1), tf.reduce_sum(tf.abs(y), 1)), y >= 0
