"""The plain weighted mean, with its bytes counted."""

from typing import Any

from fed_core import measurements, weights
from fed_core.imports import tf, tff


class MeanFactory(tff.aggregators.WeightedAggregationFactory):
    """Σ wᵢΔᵢ / Σ wᵢ, or zero without any weight. A client with a zero update sends only wᵢ."""

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        """Returns the process for these types."""

        @tff.tensorflow.computation(value_type, weight_type)
        def send(value: Any, weight: tf.Tensor) -> Any:
            uploads = tf.not_equal(weights.norm(value), 0)
            payload = tf.cast(uploads, tf.int64) * weights.num_bytes(value)
            weighted = (weights.scale(value, weight), tf.cast(weight, tf.float64))
            return weighted, payload + weights.num_bytes(weight), uploads

        @tff.federated_computation
        def initialize() -> tff.Value:
            return tff.federated_value((), tff.SERVER)

        @tff.federated_computation(
            initialize.type_signature.result,
            tff.FederatedType(value_type, tff.CLIENTS),
            tff.FederatedType(weight_type, tff.CLIENTS),
        )
        def aggregate(state: tff.Value, value: tff.Value, weight: tff.Value) -> Any:
            weighted, uplink, uploaded = tff.federated_map(send, (value, weight))
            divide = tff.tensorflow.computation(weights.mean)
            mean = tff.federated_map(divide, tff.federated_sum(weighted))
            return tff.templates.MeasuredProcessOutput(
                state, mean, measurements.traffic(uplink, uploaded)
            )

        return tff.templates.AggregationProcess(initialize, aggregate)
