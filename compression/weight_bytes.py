"""Whole sets of weights as `bytes`, and a running weighted sum of such payloads."""

import math
from typing import Any

from compression.codec import Codec, checked_codec, checked_specs, checked_tensors
from compression.codecs.floats import DTYPES, Float
from compression.wire import payload as payloads
from fed_core import weights as arithmetic
from fed_core.errors import UserError
from fed_core.imports import tf


def to_bytes(weights: Any, dtype: Any = None) -> bytes:
    """Returns a nest of float weights as a payload in `dtype`; by default, with nothing lost."""
    tensors, _ = checked_tensors(tf.nest.flatten(weights))
    if dtype is None:
        found = {t.dtype.name for t in tensors}
        dtype = found.pop() if len(found) == 1 else max(found | {"float32"}, key=_size)
    return Float(dtype).encode(tensors).numpy().tobytes()


def from_bytes(data: bytes, like: Any) -> Any:
    """Returns what `to_bytes` was given, at any precision; `like` has its tensors or specs."""
    specs = checked_specs(tf.nest.flatten(like))
    codecs = [Float(dtype) for dtype in DTYPES]
    signed = (c for c in codecs if payloads.is_signed(data, c.signature(), specs))
    # If none signed it, decoding with any says what is wrong.
    return tf.nest.pack_sequence_as(like, next(signed, Float("float32")).decode(data, specs))


class RunningSum:
    """Adds weighted payloads one at a time, in float64, without keeping them.

    Args:
        like: Weights or specs with the payloads' structure, shapes and dtypes.
        codec: The codec that made the payloads, unless `to_bytes` did.

    Attributes:
        weight: The sum of the weights so far.
    """

    def __init__(self, like: Any, codec: Codec | None = None):
        self._specs = checked_specs(tf.nest.flatten(like))
        self._structure = tf.nest.pack_sequence_as(like, self._specs)
        self._decode = from_bytes if codec is None else checked_codec(codec).decode
        self._total = [tf.zeros(spec.shape, tf.float64) for spec in self._specs]
        self.weight = 0.0

    def add(self, payload: bytes, weight: float = 1.0) -> None:
        """Adds weight·payload. A bad payload or weight is an error that changes nothing."""
        tensors = [tf.cast(t, tf.float64) for t in self._decode(payload, self._specs)]
        if not (math.isfinite(weight) and math.isfinite(arithmetic.norm(tensors))):
            raise UserError("The payload or its weight holds NaN or infinity: leave it out.")
        self._total = arithmetic.add(self._total, arithmetic.scale(tensors, weight))
        self.weight += float(weight)

    def total(self) -> Any:
        """Returns Σ weight·payload."""
        return self._restore(self._total)

    def mean(self) -> Any:
        """Returns the weighted mean, which is zero while the weight is."""
        return self._restore(arithmetic.mean(self._total, tf.constant(self.weight, tf.float64)))

    def _restore(self, tensors: list[tf.Tensor]) -> Any:
        leaves = [tf.cast(t, spec.dtype) for t, spec in zip(tensors, self._specs)]
        return tf.nest.pack_sequence_as(self._structure, leaves)


def _size(dtype: str) -> int:
    return tf.as_dtype(dtype).size
