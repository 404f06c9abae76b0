"""What the two kinds of error feedback share: a client that knows what the server received.

Feedback converges only if the error is smaller than the input, and an unbiased codec's is often
larger. So a client decodes its own payload of x to y, and also sends α = ⟨x, y⟩/‖y‖². The server
takes αy, the multiple of y nearest to x, and ‖x - αy‖ ≤ ‖x‖ holds for every codec. For an unbiased
one with relative error ω, α is near the usual 1/(1 + ω); for top-k it is 1.
"""

from typing import Any, NamedTuple

from compression.processes.nests import Nest
from compression.processes.uplink import SCALAR_BYTES, CompressedMeanFactory
from compression.vectors import Tensors
from fed_core import measurements, validity, weights
from fed_core.imports import tf, tff


class Exchange(NamedTuple):
    """The result of one upload by every client."""

    delivered: tff.Value  # αy at each client; zeros if it sent no payload.
    total: tff.Value  # Σ weight·αy, at the server.
    traffic: tff.Value
    measurements: tff.Value
    message: tff.Value  # The payload and α, at each client.
    sent_bytes: tff.Value


class _Upload(NamedTuple):
    tensors: Any
    weight: Any


class FeedbackFactory(CompressedMeanFactory):
    """The base of the aggregators whose clients remember what their payloads left out."""

    def _exchange(
        self, nest: Nest, round_number: tff.Value, offers: tff.Value, fixed_bytes: int
    ) -> Exchange:
        """Uploads each client's tensors, given with their verdict, and `fixed_bytes` beside."""
        tensors, verdict = offers

        @tff.tensorflow.computation(validity.VERDICT_TYPE)
        def has_payload(verdict: validity.Verdict) -> tf.Tensor:
            return verdict.norm > self.codec.least_norm

        sends = tff.federated_map(has_payload, verdict)
        number = tff.federated_broadcast(round_number)
        payload = self._encode(nest, number, verdict.key, tensors, sends)

        @tff.tensorflow.computation(
            payload.type_signature.member, nest.flat_type, validity.VERDICT_TYPE
        )
        def deliver(payload: tf.Tensor, tensors: Tensors, verdict: validity.Verdict) -> Any:
            size = tf.size(payload, tf.int64)
            decoded = self._decoded(nest, payload)
            delivered = weights.scale(decoded, factor := _nearest_multiple(decoded, tensors))
            uplink = fixed_bytes + tf.where(size > 0, size + SCALAR_BYTES, 0)
            weighted = weights.scale(delivered, verdict.weight)
            return delivered, weighted, (uplink, size > 0, verdict.valid), (payload, factor)

        # Decoding depends on the payload alone, so one decoding serves the client and the server.
        delivered, weighted, counts, message = tff.federated_map(
            deliver, (payload, tensors, verdict)
        )
        total, traffic = tff.federated_sum(weighted), measurements.traffic(*counts)
        uploads = tff.federated_zip(_Upload(tensors, verdict.weight))
        measured = self._measurements(nest, total, uploads, traffic)
        return Exchange(delivered, total, traffic, measured, message, counts[0])


def _nearest_multiple(decoded: Tensors, exact: Tensors) -> tf.Tensor:
    """Returns α, by way of a unit vector so that no product overflows."""
    unit = weights.scale(decoded, inverse := 1 / tf.maximum(weights.norm(decoded), 1e-37))
    length = tf.add_n([tf.cast(tf.reduce_sum(u * x), tf.float64) for u, x in zip(unit, exact)])
    return tf.cast(length * inverse, tf.float32)
