"""The plain weighted mean, with its bytes counted."""

from typing import Any

from fed_core import measurements, validity, weights
from fed_core.imports import tf, tff


class MeanFactory(validity.ScreeningFactory):
    """Σ wᵢΔᵢ / Σ wᵢ over the valid clients, or zero without any. A zero update sends only wᵢ."""

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE)
        def send(value: Any, verdict: validity.Verdict) -> Any:
            uploads, weight = verdict.norm > 0, verdict.weight
            payload = tf.cast(uploads, tf.int64) * weights.num_bytes(value)
            weighted = (weights.scale(value, weight), tf.cast(weight, tf.float64))
            return weighted, payload + weights.num_bytes(weight), uploads, verdict.valid

        @tff.federated_computation
        def initialize() -> tff.Value:
            return tff.federated_value((), tff.SERVER)

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            weighted, uplink, uploaded, valid = tff.federated_map(send, (value, verdict))
            divide = tff.tensorflow.computation(weights.mean)
            mean = tff.federated_map(divide, tff.federated_sum(weighted))
            traffic = measurements.traffic(uplink, uploaded, valid)
            return validity.Aggregated(state, mean, traffic, measurements.of_traffic(traffic))

        return validity.Aggregation(initialize, aggregate)
