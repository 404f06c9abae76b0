"""The interface of a codec, and what every codec gets from it: a frame and a safe range."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from compression.vectors import Shapes, Tensors
from compression.wire import payload as payloads
from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import tf

MAX_COORDINATES = 2**28  # Positions and lengths are int32.
MIN_BITS = 0.01  # The lowest budget per coordinate; side information would eat a lower one.
# A payload may exceed its budget by 64 bytes. This much is left of them after the frame, the range,
# a key and the padding of fields to whole bytes.
SPARE_BITS = 8 * (64 - payloads.FRAME_BYTES - 1 - 4 - 4)
_ZERO, _NOT_FINITE = -128, 127  # Values of the range byte after which no fields follow.


class Codec:
    """Turns a list of float tensors into one `uint8` vector and back, eagerly or in a graph.

    A subclass defines `write` and `read`, and is best a frozen dataclass, whose settings then go
    into the payload's signature. Input with NaN or infinity decodes to NaN throughout.

    The signature names the codec by its class's own `payload_name`, so that renaming the class
    changes no payload. A class that sets none goes by its name.
    """

    @property
    def unbiased(self) -> bool:
        """Whether the mean of decode(encode(x)) over seeds is x. `check_codec` tests the claim."""
        return False

    @property
    def scale_free(self) -> bool:
        """Whether very large or small input may be scaled by a power of two on its way."""
        return True

    @property
    def needs_matrices(self) -> bool:
        """Whether it relies on each layer's matrix, so that a subspace's vectors are refused."""
        return False

    @property
    def payload_version(self) -> int:
        """The layout that `write` uses. `read` takes each up to it, as `reader.version` says."""
        return 1

    @property
    def least_norm(self) -> float:
        """The norm up to which an update is zero at this codec's precision."""
        return 0.0

    def holds(self, tensors: Tensors, norm: tf.Tensor) -> tf.Tensor:
        """Returns whether finite tensors of this norm are small enough to be coded."""
        return tf.constant(True)

    def write(self, tensors: Tensors, seed: tf.Tensor) -> Tensors:
        """Returns the fields to send, of any numeric dtypes.

        `tensors` are float32 and finite, none is empty, and not all are zero. If the codec is
        scale-free, their norm is between 2⁻²⁴ and 2²⁴, so squares neither vanish nor overflow.
        """
        raise NotImplementedError(f"{type(self).__name__} must define write and read.")

    def read(self, reader: payloads.Reader, shapes: Shapes) -> Tensors:
        """Takes the fields back and returns a float32 tensor for each shape, flat or shaped."""
        raise NotImplementedError(f"{type(self).__name__} must define write and read.")

    @tf.autograph.experimental.do_not_convert  # Codecs are written for plain tracing.
    def encode(self, tensors: Sequence[Any], seed: Any) -> tf.Tensor:
        """Returns the payload of a list of tensors. `seed` is an `int64[2]`."""
        tensors, specs = checked_tensors(tensors)
        seed = tf.cast(tf.convert_to_tensor(seed, dtype_hint=tf.int64), tf.int64)
        if seed.shape != [2]:
            raise UserError(f"seed must be two integers, such as [0, 1], not shape {seed.shape}.")
        filled = [t for t in tensors if t.shape.num_elements()]
        exponent = self._range(weights.norm(filled))
        marker = [tf.cast(exponent, tf.int8)]

        def coded() -> tf.Tensor:
            scaled = [tf.cast(t, tf.float32) for t in _shifted(filled, -exponent, filled)]
            return payloads.join(marker + self.write(scaled, seed))

        bare = lambda: payloads.join(marker)
        body = tf.cond(_has_fields(exponent), coded, bare) if filled else bare()
        return payloads.seal(body, self.signature(), specs, self.payload_version)

    @tf.autograph.experimental.do_not_convert
    def decode(self, payload: tf.Tensor | bytes, specs: Sequence[tf.TensorSpec]) -> Tensors:
        """Returns the tensors that a payload stands for, given their `tf.TensorSpec`s."""
        specs = checked_specs(specs)
        reader = payloads.unseal(payload, self.signature(), specs, self.payload_version)
        exponent = tf.cast(reader.take(tf.int8), tf.int32)
        filled = [spec for spec in specs if spec.shape.num_elements()]

        def coded() -> Tensors:
            flat = reader.finish(self.read(reader, [spec.shape for spec in filled]))
            pairs = zip(_shifted(flat, exponent, filled), filled, strict=True)
            return [tf.reshape(_narrowed(t, spec.dtype), spec.shape) for t, spec in pairs]

        def bare() -> Tensors:
            value = tf.where(tf.equal(exponent, _ZERO), 0.0, math.nan)
            return [tf.fill(spec.shape, tf.cast(value, spec.dtype)) for spec in filled]

        found = iter(tf.cond(_has_fields(exponent), coded, bare) if filled else [])
        return [
            next(found) if s.shape.num_elements() else tf.zeros(s.shape, s.dtype) for s in specs
        ]

    def signature(self) -> str:
        """Returns the codec's name with the settings that are not defaults; payloads hash it."""
        if dataclasses.is_dataclass(self):
            fields = dataclasses.fields(self)
            values = ((field, getattr(self, field.name)) for field in fields)
            given = {field.name: value for field, value in values if value != field.default}
        else:
            given = {k: v for k, v in vars(self).items() if isinstance(v, numbers.Real | str)}
        name = vars(type(self)).get("payload_name", type(self).__name__)
        return f"{name}({', '.join(f'{k}={_setting_text(v)}' for k, v in given.items())})"

    def _range(self, norm: tf.Tensor) -> tf.Tensor:
        """Returns e such that the input is coded in units of 256ᵉ, or one of the two markers."""
        exponent = tf.round(tf.math.log(norm) / math.log(256))
        exponent = tf.where((tf.abs(exponent) > 2) & self.scale_free, exponent, 0)
        exponent = tf.where(tf.math.is_finite(norm), exponent, _NOT_FINITE)
        return tf.cast(
            tf.where(tf.equal(norm, 0), tf.constant(_ZERO, tf.float64), exponent), tf.int32
        )


def checked_codec(codec: Any) -> Codec:
    """Returns a user's codec, which must be an instance of `Codec`."""
    if not isinstance(codec, Codec):
        raise UserError(f"codec must be a compression.Codec, such as Drive(), not {codec!r}.")
    return codec


def checked_specs(specs: Sequence[Any]) -> list[tf.TensorSpec]:
    """Returns the specs of a list of specs or tensors, which must be floats of known shape."""
    if not isinstance(specs, Sequence) or not all(hasattr(s, "dtype") for s in specs):
        raise UserError("A codec takes a flat list of tensors or specs: use tf.nest.flatten.")
    specs = [tf.TensorSpec(s.shape, s.dtype) for s in specs]
    for spec in specs:
        if not (spec.dtype.is_floating and spec.shape.is_fully_defined()):
            raise UserError(
                f"Only float tensors of known shape can be coded, not {spec.dtype.name} of shape "
                f"{spec.shape}. Cast it, or send it apart."
            )
    size = sum(spec.shape.num_elements() for spec in specs)
    if size > MAX_COORDINATES:
        raise UserError(f"A payload holds at most {MAX_COORDINATES:,} values, not {size:,}.")
    return specs


def checked_tensors(values: Sequence[Any]) -> tuple[Tensors, list[tf.TensorSpec]]:
    """Returns a list of arrays, variables or tensors as tensors, and their specs."""
    if not isinstance(values, Sequence):
        raise UserError(f"A codec takes a list of tensors, not one {type(values).__name__}.")
    tensors = [tf.convert_to_tensor(value) for value in values]
    return tensors, checked_specs(tensors)


def _setting_text(value: Any) -> str:
    return f"{float(value):.12g}" if isinstance(value, numbers.Real) else str(value)


def _narrowed(values: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Casts decoded values. Their error can take them past float16's range."""
    if dtype == tf.float16:
        message = "The decoded values overflow float16: code the tensors as float32."
        values = payloads.require(tf.reduce_max(tf.abs(values)) <= dtype.max, message, values)
    return tf.cast(values, dtype)


def _has_fields(exponent: tf.Tensor) -> tf.Tensor:
    return (exponent > _ZERO) & (exponent < _NOT_FINITE)


def _factor(exponent: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns 256^exponent, as float64 for that `dtype`, and else as near as float32 can hold."""
    if dtype == tf.float64:
        return tf.constant(256, dtype) ** tf.cast(exponent, dtype)
    return tf.gather(
        np.float32(256.0 ** np.arange(-15, 16)), tf.clip_by_value(exponent + 15, 0, 30)
    )


def _shifted(tensors: Tensors, exponent: tf.Tensor, specs: Sequence[Any]) -> Tensors:
    """Returns tensors·256^exponent, in float64 for a spec of that type and else in float32."""
    factors = {dtype: _factor(exponent, dtype) for dtype in dict.fromkeys(s.dtype for s in specs)}
    pairs = [(tf.cast(t, factors[s.dtype].dtype), factors[s.dtype]) for t, s in zip(tensors, specs)]
    scaled = lambda: [tensor * factor for tensor, factor in pairs]
    return tf.cond(tf.equal(exponent, 0), lambda: [tensor for tensor, _ in pairs], scaled)
