"""Scaled sign: x becomes sign(x)·‖x‖₁/d. It is biased, and usually run with error feedback."""

import dataclasses

from compression import vectors
from compression.codec import Codec
from compression.vectors import Shapes, Tensors
from compression.wire import packing
from compression.wire.payload import Reader
from fed_core.imports import tf


@dataclasses.dataclass(frozen=True)
class ScaledSign(Codec):
    """Sends each tensor's signs and its mean magnitude. Zero counts as positive."""

    payload_name = "ScaledSign"

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        scales = tf.stack([tf.reduce_mean(tf.abs(t)) for t in tensors])
        return [scales, packing.pack(vectors.flatten(tensors) >= 0, 2)]

    def read(self, reader: Reader, shapes: Shapes) -> Tensors:
        scales = tf.unstack(reader.take(tf.float32, len(shapes)))
        signs = 2 * packing.unpack(reader, vectors.size(shapes), 2) - 1
        return [scale * part for scale, part in zip(scales, vectors.split(signs, shapes))]
