"""Aggregators under which every client trains, and about m of them upload.

Client i flips its own coin and, with probability pᵢ, sends Δᵢ/pᵢ. The mean divides by every
client's weight, selected or not, which makes it unbiased.
"""

import collections
from typing import Any, TypeAlias

import numpy as np

from fed_core import measurements as names
from fed_core import seeds, weights
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg import privacy, probabilities
from simple_fedavg.mean import MeanFactory

_Factory: TypeAlias = tff.aggregators.WeightedAggregationFactory
_VOID_PRIVACY = (
    "Differential privacy inside a sampler is void: the norms reach the server without noise, and "
    "clipping undoes the 1/p that keeps the mean unbiased. Use one or the other."
)


class _SamplingFactory(_Factory):
    def __init__(self, rule: probabilities.Rule, inner: _Factory | None, seed: int | None) -> None:
        if isinstance(inner, tff.aggregators.DifferentiallyPrivateFactory):
            raise UserError(_VOID_PRIVACY)
        if inner is not None and not isinstance(inner, tff.aggregators.WeightedAggregationFactory):
            raise UserError(
                f"inner must be a weighted aggregation factory, such as "
                f"compression.CompressedMeanFactory(codec), not a {type(inner).__name__}. "
                f"If it adds noise for privacy: {_VOID_PRIVACY}"
            )
        self._rule, self._inner, self._seed = rule, inner or MeanFactory(), seeds.check(seed)

    def create(
        self, value_type: tff.Type, weight_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        """Returns the process for these types."""
        inner = self._inner.create(value_type, weight_type)
        if privacy.is_private(inner):
            raise UserError(_VOID_PRIVACY)

        @tff.tensorflow.computation(value_type, weight_type)
        def measure(value: Any, weight: tf.Tensor) -> Any:
            norm = weights.norm(value) * tf.cast(weight, tf.float64)
            valid = tf.math.is_finite(norm) & (weight > 0)
            norm = tf.cast(tf.where(valid, tf.minimum(norm, tf.float32.max), 0), tf.float32)
            return tf.where(valid, weight, tf.zeros_like(weight)), norm

        @tff.tensorflow.computation(value_type, np.float32, np.int64)
        def flip(value: Any, p: tf.Tensor, round_num: tf.Tensor) -> Any:
            seed = seeds.derive(self._seed, type(self).__name__, round_num, value)
            coin = tf.random.stateless_uniform([], seed, dtype=tf.float64, alg="philox")
            selected = coin < tf.cast(p, tf.float64)
            send, skip = lambda: weights.scale(value, 1 / p), lambda: weights.zeros_like(value)
            return tf.cond(selected, send, skip), (p, selected)

        @tff.federated_computation
        def initialize() -> tff.Value:
            round_num = tff.federated_value(np.int64(0), tff.SERVER)
            state = collections.OrderedDict(round=round_num, inner=inner.initialize())
            return tff.federated_zip(state)

        @tff.federated_computation(
            initialize.type_signature.result,
            tff.FederatedType(value_type, tff.CLIENTS),
            tff.FederatedType(weight_type, tff.CLIENTS),
        )
        def aggregate(state: tff.Value, value: tff.Value, weight: tff.Value) -> Any:
            weight, norm = tff.federated_map(measure, (value, weight))
            p, sent = self._rule(weight, norm)
            round_num = tff.federated_broadcast(state.round)
            value, draw = tff.federated_map(flip, (value, p, round_num))
            output = inner.next(state.inner, value, weight)
            state, measured = tff.federated_map(
                tff.tensorflow.computation(_conclude),
                (state.round, output.state, output.measurements, names.collect(draw), sent),
            )
            return tff.templates.MeasuredProcessOutput(state, output.result, measured)

        return tff.templates.AggregationProcess(initialize, aggregate)


def _conclude(round_num: tf.Tensor, inner_state: Any, inner: Any, draws: Any, sent: Any) -> Any:
    """Returns the next state, and the inner measurements with the sampler's own bytes added."""
    (p, selected), (up, down) = draws, sent
    measured = collections.OrderedDict(inner if names.counts_bytes(inner) else {"inner": inner})
    measured.setdefault(names.CLIENTS_UPLOADED, tf.reduce_sum(tf.cast(selected, tf.int32)))
    measured[names.CLIENT_PROBABILITY] = p
    if names.counts_bytes(inner):
        measured[names.CLIENT_UPLINK_BYTES] += up
        measured[names.UPLINK_BYTES] += up * tf.size(p, tf.int64)
        measured[names.DOWNLINK_BYTES] += down * tf.size(p, tf.int64)
    return collections.OrderedDict(round=round_num + 1, inner=inner_state), measured


class ImportanceSamplingFactory(_SamplingFactory):
    """Selects each client with a probability that follows its weight times its update's norm.

    Args:
        expected_clients: m, how many clients upload on average.
        inner: Averages what is sent; the plain mean by default. Clip outside the sampler, not here.
        max_iterations: How often the probabilities may be rescaled towards the optimum.
        seed: With one, clients that have the same update flip the same coin.
    """

    def __init__(
        self,
        expected_clients: float,
        inner: _Factory | None = None,
        *,
        max_iterations: int = 4,
        seed: int | None = None,
    ) -> None:
        rule = probabilities.importance_rule(expected_clients, max_iterations)
        super().__init__(rule, inner, seed)


class UniformSamplingFactory(_SamplingFactory):
    """The baseline: selects each of the n valid clients with probability min(1, m/n)."""

    def __init__(
        self, expected_clients: float, inner: _Factory | None = None, *, seed: int | None = None
    ) -> None:
        super().__init__(probabilities.uniform_rule(expected_clients), inner, seed)
