"""A cast to a float type."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from compression.codec import Codec, checked_specs, checked_tensors
from compression.vectors import Tensors
from compression.wire import payload as payloads
from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import tf

DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Float(Codec):
    """Rounds to the nearest value of `dtype`. NaN and infinity stay what and where they are.

    A finite value that would become infinite is an error, as is input that would vanish whole.
    """

    dtype: Any
    payload_name = "Float"

    def __post_init__(self) -> None:
        try:
            name = tf.as_dtype(self.dtype).name
        except TypeError:
            name = None
        if name not in DTYPES:
            raise UserError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")
        object.__setattr__(self, "dtype", name)

    @property
    def least_norm(self) -> float:
        return float(ml_dtypes.finfo(tf.as_dtype(self.dtype).as_numpy_dtype).smallest_subnormal) / 2

    def encode(self, tensors: Sequence[Any], seed: Any = None) -> tf.Tensor:
        tensors, specs = checked_tensors(tensors)
        narrow = [tf.cast(t, self.dtype) for t in tensors]
        body = payloads.join([payloads.empty(), *narrow])
        if any(t.dtype != self.dtype for t in tensors):
            norm = weights.norm(tensors)
            body = payloads.require(
                self.holds(tensors, norm) & ~((norm > 0) & (norm <= self.least_norm)),
                f"{self.dtype} cannot hold these values: some overflow, or all vanish. Use a type "
                f"of wider range (bfloat16 has that of float32), or scale them.",
                body,
            )
        return payloads.seal(body, self.signature(), specs)

    def decode(self, payload: tf.Tensor | bytes, specs: Sequence[tf.TensorSpec]) -> Tensors:
        specs = checked_specs(specs)
        reader = payloads.unseal(payload, self.signature(), specs)
        take = lambda shape: reader.take(tf.as_dtype(self.dtype), shape.num_elements())
        return reader.finish([tf.cast(tf.reshape(take(s.shape), s.shape), s.dtype) for s in specs])

    def holds(self, tensors: Tensors, norm: tf.Tensor) -> tf.Tensor:
        def each_value_fits() -> tf.Tensor:
            lost = [tf.math.is_finite(t) & tf.math.is_inf(tf.cast(t, self.dtype)) for t in tensors]
            return ~tf.reduce_any([tf.reduce_any(mask) for mask in lost])

        small = norm <= float(tf.as_dtype(self.dtype).max)
        return tf.cond(small, lambda: tf.constant(True), each_value_fits)
