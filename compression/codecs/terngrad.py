"""TernGrad: Wen et al. 2017, "Ternary Gradients to Reduce Communication", arXiv 1705.07878."""

import dataclasses
import math

from compression.codec import Codec
from compression.transforms import draws, grid
from compression.vectors import Shapes, Tensors
from compression.wire.payload import Reader
from fed_core import weights
from fed_core.checks import check_range
from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class TernGrad(Codec):
    """Clips each tensor to ±clip·σ, then rounds stochastically to 0 or ± its largest magnitude.

    σ is the root mean square, not the deviation about the mean, which would erase a constant.

    Attributes:
        clip: None turns clipping, and with it the bias, off.
        entropy_coding: Codes the symbols losslessly instead of packing them.
    """

    clip: float | None = 2.5
    entropy_coding: bool = False
    payload_name = "TernGrad"

    def __post_init__(self) -> None:
        if self.clip is not None:
            check_range("clip", self.clip, 1, 1e6)

    @property
    def unbiased(self) -> bool:
        return self.clip is None

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        highs = [self._largest(t) for t in tensors]
        lows, key = [-high for high in highs], draws.key_of(seed)
        return [
            tf.stack(highs),
            *grid.write(tensors, lows, highs, 3, key, coded=self.entropy_coding),
        ]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        highs = tf.unstack(reader.take(tf.float32, len(shapes)))
        lows = [-high for high in highs]
        return grid.read(reader, shapes, lows, highs, 3, coded=self.entropy_coding)

    def _largest(self, tensor: tf.Tensor) -> tf.Tensor:
        largest = tf.maximum(tf.reduce_max(tensor), -tf.reduce_min(tensor))
        if self.clip is None:
            return largest
        sigma = weights.norm(tensor) / math.sqrt(tensor.shape.num_elements())
        return tf.minimum(largest, tf.cast(self.clip * sigma, tf.float32))
