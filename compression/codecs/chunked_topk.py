"""The codec of SparseLoCo: Sarfi et al., Communication Efficient LLM Pre-training, 2025."""

import dataclasses
import math

import numpy as np

from compression import vectors
from compression.codec import Codec
from compression.vectors import Shapes, Tensors
from compression.wire import indexing, masks, packing
from compression.wire.payload import Reader
from fed_core.checks import check_range, check_whole
from fed_core.imports import tf

_SIDE = 64  # A chunk is a square of a matrix, or as many values of a vector.


@dataclasses.dataclass(frozen=True)
class ChunkedTopK(Codec):
    """Sends the largest values of each chunk of 4,096, quantized. It needs error feedback.

    A value is a sign and a level of magnitude. Each tensor has its own levels: the means of its
    magnitudes in even bins, which lie around their mean. Positions are entropy-coded. A chunk at a
    tensor's edge keeps the same share of its fewer values, and at least one.

    Attributes:
        density: The share of each chunk that is sent.
        bits: Those of a value, with its sign.
    """

    density: float = 1 / 64
    bits: int = 2

    payload_name = "ChunkedTopK"

    def __post_init__(self) -> None:
        check_range("density", self.density, 1e-6, 1)
        bits = int(self.bits) if self.bits in range(9) else self.bits  # A flag gives 2.0.
        object.__setattr__(self, "bits", check_whole("bits", bits, 1, 8))

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        values, levels = vectors.flatten(tensors), 2 ** (self.bits - 1)
        starts = np.cumsum([0, *(tensor.shape.num_elements() for tensor in tensors)])
        chosen = [self._largest(tensor) + start for tensor, start in zip(tensors, starts.tolist())]
        positions = indexing.find(indexing.place(True, tf.concat(chosen, 0), starts[-1]))
        values, owners = indexing.take(values, positions), self._owners([t.shape for t in tensors])
        sizes = tf.abs(values)
        least, mean = (f(sizes, owners) for f in (tf.math.segment_min, tf.math.segment_mean))
        above = sizes - tf.gather(least, owners)
        bins = tf.math.divide_no_nan(above * (levels / 2), tf.gather(mean - least, owners))
        bins = tf.cast(tf.clip_by_value(bins, 0, levels - 1), tf.int32)
        means = tf.math.unsorted_segment_mean(sizes, owners * levels + bins, len(tensors) * levels)
        symbols = 2 * bins + tf.cast(values < 0, tf.int32)
        return [
            *masks.write(positions, int(starts[-1])),
            means,
            packing.pack_bits(symbols, self.bits),
        ]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        size, owners, levels = vectors.size(shapes), self._owners(shapes), 2 ** (self.bits - 1)
        positions = masks.read(reader, size)
        positions = reader.expect(tf.equal(tf.size(positions), len(owners)), positions)
        means = reader.take(tf.float32, len(shapes) * levels)
        symbols = packing.unpack_bits(reader, len(owners), self.bits)
        signs = tf.cast(1 - symbols % 2 * 2, tf.float32)
        values = indexing.take(means, owners * levels + symbols // 2) * signs
        return vectors.split(indexing.place(values, positions, size), shapes)

    def _largest(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the positions in the flattened tensor of each chunk's largest magnitudes."""
        (rows, columns), (height, width) = _layout(tensor.shape)
        down, across = math.ceil(rows / height), math.ceil(columns / width)
        margins = [[0, down * height - rows], [0, across * width - columns]]
        padded = tf.pad(tf.reshape(tf.abs(tensor), [rows, columns]), margins, constant_values=-1)
        chunks = tf.transpose(tf.reshape(padded, [down, height, across, width]), [0, 2, 1, 3])
        counts = self._counts(tensor.shape)
        _, best = tf.math.top_k(tf.reshape(chunks, [down, across, -1]), int(counts.max()))
        row = best // width + np.arange(down, dtype=np.int32)[:, None, None] * height
        column = best % width + np.arange(across, dtype=np.int32)[:, None] * width
        kept = np.flatnonzero(np.arange(counts.max()) < counts[..., None]).astype(np.int32)
        return indexing.take(tf.reshape(row * columns + column, [-1]), kept)

    def _counts(self, shape: tf.TensorShape) -> np.ndarray:
        """Returns how many values each chunk keeps, by the chunk's row and column."""
        sides = [np.diff([*range(0, whole, side), whole]) for whole, side in zip(*_layout(shape))]
        return np.maximum(np.rint(self.density * np.outer(*sides)), 1).astype(np.int32)

    def _owners(self, shapes: Shapes) -> np.ndarray:
        """Returns the index of the tensor of each value that is sent."""
        counts = [self._counts(shape).sum() for shape in shapes]
        return np.repeat(np.arange(len(shapes), dtype=np.int32), counts)


def _layout(shape: tf.TensorShape) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns a tensor's sides as a matrix, and those of its chunks."""
    size = shape.num_elements()
    if shape.rank < 2:
        return (1, size), (1, min(size, _SIDE**2))
    rows, columns = size // shape[-1], shape[-1]
    return (rows, columns), (min(rows, _SIDE), min(columns, _SIDE))
