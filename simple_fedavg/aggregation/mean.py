"""The plain weighted mean, with its bytes counted."""

from typing import Any

from fed_core import delivery, measurements, validity, weights
from fed_core.imports import tf, tff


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
        def send(value: Any, verdict: validity.Verdict) -> Any:
            weighted = weights.scale(value, verdict.weight), tf.cast(verdict.weight, tf.float64)
            return weighted, *_counts(value, verdict)

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            weighted, *counts = tff.federated_map(send, (value, verdict))
            divide = tff.tensorflow.computation(weights.mean)
            mean = tff.federated_map(divide, tff.federated_sum(weighted))
            traffic = measurements.traffic(*counts)
            return validity.Aggregated(state, mean, traffic, measurements.of_traffic(traffic))

        return validity.Aggregation(tff.federated_computation(_no_state), aggregate)

    def create_delivery(self, value_type: tff.Type) -> delivery.Delivery:
        count = tff.tensorflow.computation(_counts, value_type, validity.VERDICT_TYPE)

        def deliver(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            traffic = measurements.traffic(*tff.federated_map(count, (value, verdict)))
            measured = measurements.of_traffic(traffic)
            return delivery.Delivered(state, value, verdict, traffic, measured)

        return delivery.Delivery(tff.federated_computation(_no_state), deliver)


def _no_state() -> tff.Value:
    return tff.federated_value((), tff.SERVER)


def _counts(value: Any, verdict: validity.Verdict) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the bytes that a client sends, whether it uploads, and whether it is valid."""
    uploads = verdict.norm > 0
    payload = tf.cast(uploads, tf.int64) * weights.num_bytes(value)
    return payload + weights.num_bytes(verdict.weight), uploads, verdict.valid
