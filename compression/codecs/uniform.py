"""Stochastic rounding to even levels, plain and after a rotation.

Suresh et al. 2017, "Distributed Mean Estimation with Limited Communication", arXiv 1611.00429.
"""

import dataclasses

from compression import vectors
from compression.codec import Codec
from compression.transforms import draws, grid
from compression.transforms.rotation import Blocks
from compression.vectors import Shapes, Tensors
from compression.wire import packing
from compression.wire.payload import Reader
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf

_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class Uniform(Codec):
    """Rounds each tensor stochastically to even levels from its minimum to its maximum.

    Attributes:
        num_levels: From 2 to 65,536.
        bounds: `(low, high)` for all tensors instead. Values beyond are clipped, which is a bias.
        entropy_coding: Codes the symbols losslessly instead of packing them.
    """

    num_levels: int
    bounds: tuple[float, float] | None = None
    entropy_coding: bool = False
    payload_name = "Uniform"

    def __post_init__(self) -> None:
        _check_levels(self)
        if self.bounds is not None:
            try:
                low, high = map(float, self.bounds)
            except (TypeError, ValueError):
                low = high = 0.0
            if not -1e38 <= low < high <= 1e38:
                raise UserError(f"bounds must be finite (low, high), low < high: {self.bounds!r}.")
            object.__setattr__(self, "bounds", (low, high))

    @property
    def unbiased(self) -> bool:
        return self.bounds is None

    @property
    def scale_free(self) -> bool:
        return self.bounds is None

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        if self.bounds:
            lows, highs = self._fixed(len(tensors))
        else:
            lows, highs = [tf.reduce_min(t) for t in tensors], [tf.reduce_max(t) for t in tensors]
        key, coded = draws.key_of(seed), self.entropy_coding
        symbols = grid.write(tensors, lows, highs, self.num_levels, key, coded=coded)
        return symbols if self.bounds else [tf.stack(lows + highs), *symbols]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        if self.bounds:
            lows, highs = self._fixed(len(shapes))
        else:
            lows, highs = (tf.unstack(reader.take(tf.float32, len(shapes))) for _ in range(2))
        return grid.read(reader, shapes, lows, highs, self.num_levels, coded=self.entropy_coding)

    def _fixed(self, count: int) -> list[Tensors]:
        return [[tf.constant(bound)] * count for bound in self.bounds or ()]


@dataclasses.dataclass(frozen=True)
class Binary(Uniform):
    """`Uniform` with two levels."""

    num_levels: int = dataclasses.field(default=2, init=False, repr=False)
    payload_name = "Binary"


@dataclasses.dataclass(frozen=True)
class RotatedUniform(Codec):
    """Rotates, which evens out the values, then rounds as `Uniform` does.

    The paper has one range for the vector; here each block of about 1,024 values has its own.
    """

    num_levels: int
    unbiased = True
    payload_name = "RotatedUniform"

    def __post_init__(self) -> None:
        _check_levels(self)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        key, blocks = draws.key_of(seed), Blocks.covering(vectors.size(tensors), _BLOCK)
        y = blocks.rotate(vectors.flatten(tensors, blocks.size), key)
        low, high = tf.reduce_min(y, 1, keepdims=True), tf.reduce_max(y, 1, keepdims=True)
        # Widened by more than bfloat16's rounding error, so that nothing is clipped.
        bounds = tf.cast([low - tf.abs(low) / 128, high + tf.abs(high) / 128], tf.bfloat16)
        low, high = tf.unstack(tf.cast(bounds, tf.float32))
        return [key, bounds, *grid.write([y], [low], [high], self.num_levels, key, coded=False)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        key, blocks = reader.take(tf.int32), Blocks.covering(vectors.size(shapes), _BLOCK)
        bounds = tf.cast(reader.take(tf.bfloat16, 2 * blocks.count), tf.float32)
        low, high = tf.unstack(tf.reshape(bounds, [2, -1, 1]))
        shape = tf.TensorShape([blocks.count, blocks.width])
        [y] = grid.read(reader, [shape], [low], [high], self.num_levels, coded=False)
        return vectors.split(blocks.restore(y, key), shapes)


def _check_levels(codec: Uniform | RotatedUniform) -> None:
    levels = check_whole("num_levels", codec.num_levels, 2, packing.MAX_LEVELS)
    object.__setattr__(codec, "num_levels", levels)
