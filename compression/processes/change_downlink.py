"""A downlink of the change since the start, or since the copy that a client last received."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from compression.codec import Codec, checked_codec
from compression.codecs.change_coder import ChangeCoder
from compression.processes import round_counter
from compression.processes.downlink import coding, received
from compression.processes.nests import Nest
from compression.vectors import Tensors
from compression.wire import payload as payloads
from fed_core import distribution, measurements, random_ops, seeds, weights
from fed_core.errors import UserError
from fed_core.imports import tf, tff

# The first byte of a message against a last copy. That of a plain payload is its version.
_AGAINST_COPY = 129
_HEADER_BYTES = 5  # That byte, and a float32 factor.
_STALEST = 1.1  # The most error against a copy, over that of a codec which has a tolerance.
_ROUNDING = float(np.finfo(np.float32).eps) ** 2  # The squared relative error of a sum, at most.


@dataclasses.dataclass(frozen=True)
class ChangeDistributor(distribution.SendsChange):
    """The `distributor` of `build_fed_avg` that codes w - w₀, where w₀ is the model's start.

    The server keeps its own weights exact. Clients train from the decoded ones.

    Attributes:
        codec: `ChangeCoder` is made for this; any codec serves.
        last_copy: Whether each client keeps what it last decoded. The server then also codes the
            difference from that copy, and sends it where bytes times squared error are less, or
            where both are exact and it is shorter.
        keep_messages: Whether `messages`, in the round's `distributor` metrics, holds the bytes
            that each client was sent.
        seed: Makes a run repeatable, for a codec that draws.
    """

    codec: Codec
    _: dataclasses.KW_ONLY
    last_copy: bool = False
    keep_messages: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        checked_codec(self.codec)
        seeds.check(self.seed)

    def read(
        self, message: bytes, specs: Sequence[tf.TensorSpec], copy: Tensors | None = None
    ) -> Tensors:
        """Returns the change that a message stands for. `copy` is what the client last read."""
        data = tf.constant(np.frombuffer(message, np.uint8))
        if message[:1] != bytes([_AGAINST_COPY]):
            return self.codec.decode(data, specs)
        if copy is None:
            raise UserError("This message is coded against the client's last copy: give copy.")
        decoded = self.codec.decode(data[_HEADER_BYTES:], specs)
        return _refreshed(list(copy), data[:_HEADER_BYTES], decoded)

    def create(self, change_type: tff.Type) -> distribution.Distribution:
        nest = Nest(change_type)
        encode, decode = coding(self.codec, nest, self.seed)
        describe = tff.tensorflow.computation(self._describe)

        @tff.tensorflow.computation
        def choose(common: tf.Tensor, decoded: Any, exact: Any, copy: Tensors) -> Any:
            return self._choose(nest, common, decoded, exact, copy)

        def send(state: tff.Value, change: tff.Value, copy: tff.Value) -> distribution.Distributed:
            payload = tff.federated_map(encode, (state, change))
            message, result = tff.federated_broadcast(payload), received(decode, payload)
            if self.last_copy:
                # The server knows each client's copy, so its choice is traced beside that copy.
                exact = tff.federated_broadcast(tff.federated_zip((state, change)))
                message, result, copy = tff.federated_map(choose, (message, result, exact, copy))
            sizes, measured = measurements.collect(tff.federated_map(describe, message))
            return distribution.Distributed(
                round_counter.advance(state), result, sizes, measured, copy
            )

        specs = nest.specs if self.last_copy else ()
        return distribution.Distribution(round_counter.initializer(), send, specs)

    def _describe(self, message: tf.Tensor) -> tuple[tf.Tensor, collections.OrderedDict]:
        shown = collections.OrderedDict(against_copy=tf.equal(message[0], _AGAINST_COPY))
        if self.keep_messages:
            characters = tf.constant([bytes([value]) for value in range(256)])
            shown["messages"] = tf.strings.reduce_join(
                tf.gather(characters, tf.cast(message, tf.int32))
            )
        return tf.size(message, tf.int64), shown

    def _choose(
        self, nest: Nest, common: tf.Tensor, decoded: Any, exact: Any, copy: Tensors
    ) -> tuple[tf.Tensor, Any, Tensors]:
        """Returns the better of a client's two messages, its result, and the next copy."""
        number, change, decoded = exact[0], nest.flatten(exact[1]), nest.flatten(decoded)

        def error(result: Tensors) -> tf.Tensor:
            difference = weights.subtract(result, change)
            return _dot(difference, difference)

        def cost(payload: tf.Tensor, result: Tensors) -> tf.Tensor:
            return tf.cast(tf.size(payload), tf.float64) * error(result)

        def better() -> tuple[tf.Tensor, Tensors]:
            codec, missing = self.codec, weights.subtract(change, copy)
            if isinstance(codec, ChangeCoder):
                codec = codec.as_fine_as(common, nest.specs)
            seed = seeds.derive(self.seed, "downlink against a copy", number)
            with random_ops.seeded(seed):
                payload = codec.encode(missing, seed)
            found = self.codec.decode(payload, nest.specs)
            # Shrunk to least error, or a noisy codec would drive the copy away round by round.
            factor = tf.math.divide_no_nan(_dot(missing, found), _dot(found, found))
            header = payloads.join([np.uint8(_AGAINST_COPY), tf.cast(factor, tf.float32)])
            result = _refreshed(copy, header, found)
            wins = tf.size(payload) <= tf.size(common)
            wins &= cost(payload, result) <= cost(common, decoded)
            # An empty message would always win by that product, and the copy would go stale.
            if isinstance(self.codec, ChangeCoder) and self.codec.tolerance:
                wins &= error(result) <= _STALEST * error(decoded)
            message = tf.concat([header, payload], 0)
            # Adding to the copy rounds, so a lossless codec's two messages compare by size alone.
            rounding = _ROUNDING * (_dot(change, change) + _dot(missing, missing))
            are_exact = tf.maximum(error(result), error(decoded)) <= rounding
            wins = tf.where(are_exact, tf.size(message) < tf.size(common), wins)
            return tf.cond(wins, lambda: (message, result), lambda: (common, decoded))

        has_fields = tf.size(common) > payloads.FRAME_BYTES + 1
        message, result = tf.cond(
            has_fields & (_dot(copy, copy) > 0), better, lambda: (common, decoded)
        )
        result = [tf.ensure_shape(t, spec.shape) for t, spec in zip(result, nest.specs)]
        return tf.reshape(message, [-1]), nest.restore(result), result


def _refreshed(copy: Tensors, header: tf.Tensor, decoded: Tensors) -> Tensors:
    factor = tf.bitcast(tf.reshape(header[1:], [4]), tf.float32)
    return weights.add(copy, weights.scale(decoded, factor))


def _dot(left: Tensors, right: Tensors) -> tf.Tensor:
    return tf.add_n([tf.cast(tf.reduce_sum(a * b), tf.float64) for a, b in zip(left, right)])
