"""The mean with client-level differential privacy: (Σ clip(Δᵢ) + N(0, z²C²I)) / m.

McMahan et al., Learning Differentially Private Recurrent Language Models, 2018, with equal weights
and the fixed denominator. The server is trusted: it clips each update after decoding it, since a
codec can raise a norm.
"""

import collections
from typing import Any

import tensorflow_privacy

from fed_core import delivery, random_ops, seeds, validity, weights
from fed_core.checks import check_positive
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.aggregation.mean import MeanFactory


class PrivateMeanFactory(validity.ScreeningFactory):
    """Clips the updates, sums them and adds Gaussian noise, with TensorFlow Privacy's mechanism.

    All valid clients have equal weight, and an invalid one counts as absent. A round with no client
    still gets its noise. The noise is never seeded, so a run does not repeat exactly.

    Args:
        clip_norm: C, the largest L2 norm that one client adds to the sum.
        noise_multiplier: z. The noise in the sum has the standard deviation z·C.
        expected_clients: m, the expected cohort size. The actual size is private, so it is not
            used.
        inner: How the updates travel, such as `compression.CompressedMeanFactory(codec)`. By
            default they are not compressed.
    """

    def __init__(
        self,
        clip_norm: float,
        noise_multiplier: float,
        expected_clients: float,
        inner: tff.aggregators.AggregationFactory | None = None,
    ) -> None:
        self._clip_norm = check_positive("clip_norm", clip_norm)
        multiplier = check_positive("noise_multiplier", noise_multiplier, or_zero=True)
        self._query = tensorflow_privacy.GaussianSumQuery(clip_norm, multiplier * clip_norm)
        self._expected_clients = check_positive("expected_clients", expected_clients)
        self.inner: Any = inner or MeanFactory()

    @property
    def uses_keys(self) -> bool:
        return self.inner.uses_keys

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor:
        return self.inner.can_send(value, norm)

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        if not delivery.delivers_each(self.inner):
            raise UserError(f"{type(self.inner).__name__} gives the server no single update.")
        uplink = self.inner.create_delivery(value_type)

        @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE)
        def clip(value: Any, verdict: validity.Verdict) -> Any:
            return clipped(value, verdict.norm, self._clip_norm)

        @tff.tensorflow.computation(value_type)
        def noisy_mean(total: Any) -> Any:
            with random_ops.seeded(seeds.secret()):
                total, *_ = self._query.get_noised_result(total, self._query.initial_global_state())
            return weights.scale(total, 1 / self._expected_clients)

        @tff.tensorflow.computation
        def marked(measured: Any) -> collections.OrderedDict:
            """Adds the measurement that identifies a private aggregator, even in a wrapper."""
            return collections.OrderedDict(measured, dp_query_metrics=())

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, kept: Any) -> Any:
            got = uplink.next(state, value, verdict, kept)
            total = tff.federated_sum(tff.federated_map(clip, (got.value, got.verdict)))
            mean = tff.federated_map(noisy_mean, total)
            measured = tff.federated_map(marked, got.measurements)
            return validity.Aggregated(got.state, mean, got.traffic, measured, got.client_state)

        return validity.Aggregation(
            uplink.initialize, aggregate, validity.Privacy.CLIENT, uplink.client_specs
        )


def clipped(value: Any, norm: tf.Tensor, clip_norm: float) -> Any:
    """Returns `value`, whose L2 norm is `norm`, scaled down to at most `clip_norm`."""
    return weights.scale(value, clip_norm / tf.maximum(norm, clip_norm))
