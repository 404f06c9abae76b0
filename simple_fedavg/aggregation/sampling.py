"""Aggregators under which every client trains, and about m of them upload.

Client i flips its own coin and, with probability pᵢ, sends Δᵢ/pᵢ. The mean divides by every
client's weight, selected or not, which makes it unbiased.
"""

import collections
from typing import Any, TypeAlias

import numpy as np

from fed_core import measurements, seeds, validity, weights
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.aggregation import probabilities, tff_adapter
from simple_fedavg.aggregation.mean import MeanOfFewFactory

_Factory: TypeAlias = tff.aggregators.WeightedAggregationFactory
_VOID_PRIVACY = (
    "Differential privacy inside a sampler is void: the norms reach the server without noise, and "
    "clipping undoes the 1/p that keeps the mean unbiased. Use one or the other."
)


class _SamplingFactory(validity.ScreeningFactory):
    _STREAM: str  # Keys the coins.

    def __init__(self, rule: probabilities.Rule, inner: _Factory | None, seed: int | None) -> None:
        if isinstance(inner, tff.aggregators.DifferentiallyPrivateFactory):
            raise UserError(_VOID_PRIVACY)
        if inner is not None and not isinstance(inner, tff.aggregators.WeightedAggregationFactory):
            raise UserError(
                f"inner must be a weighted aggregation factory, such as "
                f"compression.CompressedMeanFactory(codec), not a {type(inner).__name__}. "
                f"If it adds noise for privacy: {_VOID_PRIVACY}"
            )
        self._rule, self._seed = rule, seeds.check(seed)
        self.inner = tff_adapter.screening(inner or MeanOfFewFactory())

    @property
    def uses_keys(self) -> bool:
        return self._seed is not None or self.inner.uses_keys

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor:
        return self.inner.can_send(value, norm)

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        inner = self.inner.create_screened(value_type)
        if inner.privacy is not validity.Privacy.NONE:
            raise UserError(_VOID_PRIVACY)

        @tff.tensorflow.computation(validity.VERDICT_TYPE)
        def weighted_norm(verdict: validity.Verdict) -> tf.Tensor:
            norm = verdict.norm * tf.cast(verdict.weight, tf.float64)
            return tf.cast(tf.minimum(norm, tf.float32.max), tf.float32)

        @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE, np.float32, np.int64)
        def flip(value: Any, verdict: validity.Verdict, p: tf.Tensor, round_num: tf.Tensor) -> Any:
            seed = seeds.derive(self._seed, self._STREAM, round_num, verdict.key)
            coin = tf.random.stateless_uniform([], seed, dtype=tf.float64, alg="philox")
            selected = coin < tf.cast(p, tf.float64)
            # Where the server remembers those who do not upload, nobody has to stand in for them.
            divisor = p if inner.difference is None else tf.constant(1.0)
            send, skip = (
                lambda: weights.scale(value, 1 / divisor),
                lambda: weights.zeros_like(value),
            )
            value = tf.cond(selected, send, skip)
            # Dividing by p can take a value past what the inner aggregator can send.
            norm = tf.where(selected, verdict.norm / tf.cast(divisor, tf.float64), 0)
            verdict = self.inner.judge(value, verdict.weight, verdict.key, norm)
            return validity.zero_unless(verdict.valid, value), verdict, (p, selected)

        @tff.federated_computation
        def initialize() -> tff.Value:
            round_num = tff.federated_value(np.int64(0), tff.SERVER)
            state = collections.OrderedDict(round=round_num, inner=inner.initialize())
            return tff.federated_zip(state)

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, kept: Any) -> Any:
            p, sent = self._rule(verdict.weight, tff.federated_map(weighted_norm, verdict))
            round_num = tff.federated_broadcast(state.round)
            value, verdict, draw = tff.federated_map(flip, (value, verdict, p, round_num))
            output = inner.next(state.inner, value, verdict, kept)
            received = output.state, output.traffic, output.measurements
            state, traffic, measured = tff.federated_map(
                tff.tensorflow.computation(_conclude),
                (state.round, received, measurements.collect(draw), sent),
            )
            return output._replace(state=state, traffic=traffic, measurements=measured)

        return inner._replace(initialize=initialize, next=aggregate)


def _conclude(round_num: tf.Tensor, inner: Any, draws: Any, sent: Any) -> Any:
    """Returns the next state, the traffic with the sampler's own bytes, and the measurements."""
    (inner_state, traffic, inner_measured), (p, selected), (up, down) = inner, draws, sent
    traffic = traffic.with_defaults(uploads=tf.reduce_sum(tf.cast(selected, tf.int32)))
    traffic = traffic._replace(probability=p)
    if traffic.counts_bytes:
        downlink = traffic.downlink + down * tf.size(p, tf.int64)
        traffic = traffic._replace(uplink=traffic.uplink + up, downlink=downlink)
    else:
        inner_measured = {"inner": inner_measured}
    measured = collections.OrderedDict(inner_measured, **traffic.to_measurements())
    return collections.OrderedDict(round=round_num + 1, inner=inner_state), traffic, measured


class ImportanceSamplingFactory(_SamplingFactory):
    """Selects each client with a probability that follows its weight times its update's norm.

    Args:
        expected_clients: m, how many clients upload on average.
        inner: Averages what is sent; the plain mean by default. Clip outside the sampler, not here.
        max_iterations: How often the probabilities may be rescaled towards the optimum.
        seed: With one, clients that have the same input flip the same coin.
    """

    _STREAM = "importance_sampling"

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

    _STREAM = "uniform_sampling"

    def __init__(
        self, expected_clients: float, inner: _Factory | None = None, *, seed: int | None = None
    ) -> None:
        super().__init__(probabilities.uniform_rule(expected_clients), inner, seed)
