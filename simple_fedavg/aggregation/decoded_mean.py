"""The weighted mean, for a client rule that learns what the server decoded of its update."""

from fed_core import delivery, validity, weights
from fed_core.imports import tf, tff


def create(uplink: delivery.DeliveringFactory, value_type: tff.Type) -> validity.Aggregation:
    """Returns the mean that `uplink` would give, with each client's value as `decoded`."""
    each = uplink.create_delivery(value_type)

    @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE)
    def weighted(value: weights.Nest, verdict: validity.Verdict) -> tuple[weights.Nest, tf.Tensor]:
        return weights.scale(value, verdict.weight), tf.cast(verdict.weight, tf.float64)

    def aggregate(*arguments: tff.Value) -> validity.Aggregated:
        got = each.next(*arguments)
        sums = tff.federated_sum(tff.federated_map(weighted, (got.value, got.verdict)))
        mean = tff.federated_map(tff.tensorflow.computation(weights.mean), (sums[0], sums[1]))
        return validity.Aggregated(got.state, mean, got.traffic, got.measurements, None, got.value)

    return validity.Aggregation(each.initialize, aggregate)
