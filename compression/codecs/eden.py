"""EDEN: Vargaftik et al. 2022, "Communication-Efficient and Robust Distributed Mean Estimation"."""

import dataclasses
import math

from compression import vectors
from compression.codec import MIN_BITS, SPARE_BITS, Codec
from compression.transforms import draws, lloyd_max
from compression.transforms.rotation import Blocks
from compression.vectors import Shapes, Tensors
from compression.wire import packing
from compression.wire.payload import Reader
from fed_core.checks import check_range
from fed_core.imports import tf

_BLOCK = 4096
_FINE_BITS = 5  # Beyond it, bfloat16 scales and a little padding would show in the error.


@dataclasses.dataclass(frozen=True)
class Eden(Codec):
    """Rotates to y, sends its Lloyd-Max levels q, and the scale ‖y‖²/⟨y, q⟩ of each block.

    Between whole numbers of bits, a block's first values get one bit more than the rest. Below 1
    the rest are dropped, and the rotation makes those kept a random share.

    Attributes:
        bits: The budget per coordinate, from 0.01 to 8. Scales are paid out of it.
    """

    bits: float
    unbiased = True
    payload_name = "Eden"

    def __post_init__(self) -> None:
        check_range("bits", self.bits, MIN_BITS, lloyd_max.MAX_WIDTH)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, (blocks, columns) = draws.key_of(seed), self._plan(vectors.size(tensors))
        kept = sum(columns.values())

        def quantize(y: tf.Tensor) -> tuple[tf.Tensor, Tensors]:
            z, rms = lloyd_max.standardize(y[:, :kept])
            parts = tf.split(z, list(columns.values()), 1)
            symbols, levels = zip(*map(lloyd_max.quantize, parts, columns))
            scales = rms * lloyd_max.scale(z, tf.concat(levels, 1)) * (blocks.width / kept)
            return scales, [tf.cast(part, tf.uint8) for part in symbols]

        scales, symbols = blocks.rotate(vectors.flatten(tensors, blocks.size), key, quantize)
        if self._scale_type == tf.bfloat16:
            scales = lloyd_max.to_bfloat16(scales, key)
        return [key, scales, *(packing.pack(part, 2**w) for part, w in zip(symbols, columns))]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, (blocks, columns) = reader.take(tf.int32), self._plan(vectors.size(shapes))
        scales = tf.cast(reader.take(self._scale_type, blocks.count), tf.float32)
        symbols = [
            tf.reshape(packing.unpack(reader, blocks.count * n, 2**w, tf.uint8), [blocks.count, n])
            for w, n in columns.items()
        ]

        def dequantize(fields: tuple[tf.Tensor, Tensors]) -> tf.Tensor:
            scales, symbols = fields
            dropped = tf.zeros([scales.shape[0], blocks.width - sum(columns.values())])
            levels = tf.concat([*map(lloyd_max.levels, symbols, columns), dropped], 1)
            return levels * scales[:, tf.newaxis]

        scales = tf.reshape(scales, [blocks.count])
        return vectors.split(blocks.restore((scales, symbols), key, dequantize), shapes)

    @property
    def _scale_type(self) -> tf.DType:
        return tf.bfloat16 if self.bits <= _FINE_BITS else tf.float32

    def _plan(self, size: int) -> tuple[Blocks, dict[int, int]]:
        """Returns the blocks, and how many values of each get each width."""
        blocks = Blocks.covering(size, _BLOCK, tight=self.bits > _FINE_BITS)
        affordable = (self.bits * size + SPARE_BITS) / blocks.count - 8 * self._scale_type.size
        width, wider = divmod(
            min(math.ceil(self.bits * blocks.width), int(affordable)), blocks.width
        )
        columns = {width + 1: wider, width: blocks.width - wider}
        return blocks, {width: count for width, count in columns.items() if width and count}
