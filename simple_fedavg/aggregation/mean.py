"""The plain weighted mean, with its bytes counted."""

from typing import Any

import numpy as np

from fed_core import delivery, measurements, validity, weights
from fed_core.imports import tf, tff
from fed_core.sparse_sum import sparse_sum


class MeanFactory(delivery.DeliveringFactory):
    """The default aggregator: the weighted mean Σ wᵢΔᵢ / Σ wᵢ over the valid clients.

    The result is zero if no client is valid. It counts the uplink's bytes: each client sends its
    weight wᵢ, and its update Δᵢ unless that is all zeros.
    """

    @property
    def delivers_each(self) -> bool:
        return type(self) is MeanFactory

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE)
        def describe(value: Any, verdict: validity.Verdict) -> Any:
            return tf.cast(verdict.weight, tf.float64), *_counts(value, verdict)

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            weight, *counts = tff.federated_map(describe, (value, verdict))
            sums = self._weighted_sum(value_type, value, verdict), tff.federated_sum(weight)
            divide = tff.tensorflow.computation(weights.mean)
            mean = tff.federated_map(divide, sums)
            traffic = measurements.traffic(*counts)
            return validity.Aggregated(state, mean, traffic, measurements.of_traffic(traffic))

        return validity.Aggregation(tff.federated_computation(_no_state), aggregate)

    def create_delivery(self, value_type: tff.Type) -> delivery.Delivery:
        count = tff.tensorflow.computation(_counts, value_type, validity.VERDICT_TYPE)

        def deliver(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            counts = tff.federated_map(count, (value, verdict))
            measured = measurements.of_traffic(traffic := measurements.traffic(*counts))
            own = None, value, counts[0]
            return delivery.Delivered(state, value, verdict, traffic, measured, *own)

        return delivery.Delivery(tff.federated_computation(_no_state), deliver)

    def _weighted_sum(self, value_type: tff.Type, value: tff.Value, verdict: tff.Value) -> Any:
        scale = tff.tensorflow.computation(weights.scale, value_type, np.float32)
        return tff.federated_sum(tff.federated_map(scale, (value, verdict.weight)))


class MeanOfFewFactory(MeanFactory):
    """The same mean, computed faster where most updates are zero, as they are in a sampler."""

    def _weighted_sum(self, value_type: tff.Type, value: tff.Value, verdict: tff.Value) -> Any:
        return sparse_sum(
            tff.federated_zip((value, verdict.weight, verdict.norm)),
            tff.types.type_to_tf_tensor_specs(weights.with_containers(value_type)),
            is_sent=lambda message: message[2] > 0,
            term=lambda message: weights.scale(message[0], message[1]),
        )


def _no_state() -> tff.Value:
    return tff.federated_value((), tff.SERVER)


def _counts(value: Any, verdict: validity.Verdict) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the bytes that a client sends, whether it uploads, and whether it is valid."""
    uploads = verdict.norm > 0
    payload = tf.cast(uploads, tf.int64) * weights.num_bytes(value)
    return payload + weights.num_bytes(verdict.weight), uploads, verdict.valid
