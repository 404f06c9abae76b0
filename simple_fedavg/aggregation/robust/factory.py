"""The aggregator that decodes every update, mixes them, and gives them to a robust rule."""

import collections
import functools
from typing import Any

import numpy as np

from fed_core import delivery, measurements, seeds, validity
from fed_core.checks import check_range
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg.aggregation.robust import statistics, vectors
from simple_fedavg.aggregation.robust.mixing import Mixing
from simple_fedavg.aggregation.robust.rule import RobustRule, Votes, tolerated

TOLERATED = "attackers_tolerated"  # int32: the measurement of a round's f.


class RobustFactory(validity.ScreeningFactory):
    """An aggregator that combines the updates by a Byzantine-robust rule instead of their mean.

    All valid clients count equally, whatever their weights. The result is zero if none is valid.
    The server holds all of a round's updates at once. In `build_fed_avg`, the rule also combines
    BatchNorm's statistics.

    Args:
        rule: Such as `Median()`; `ROBUST_RULES` lists them all.
        inner: How the updates travel, such as `compression.CompressedMeanFactory(codec)`. By
            default the rule decides; all but `MajorityVote` send them uncompressed.
        tolerance: The share of a round's valid clients that may be attackers, up to 0.5.
        mixing: `NearestNeighbours()` or `Bucketing()`, a step before the rule that helps where
            clients' data differ.
        seed: Fixes the random buckets, and the random signs of a majority vote.
    """

    def __init__(
        self,
        rule: RobustRule,
        inner: tff.aggregators.AggregationFactory | None = None,
        *,
        tolerance: float = 0.2,
        mixing: Mixing | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(rule, RobustRule):
            raise UserError(f"rule must be a RobustRule, such as Median(), not {rule!r}.")
        if not isinstance(mixing, Mixing | None):
            raise UserError(f"mixing is NearestNeighbours(), Bucketing() or None, not {mixing!r}.")
        check_range("tolerance", tolerance, 0, 0.5)
        self.rule, self.inner, self.mixing = rule, inner, mixing or Mixing()
        self._tolerance, self._seed = tolerance, seeds.check(seed)

    @property
    def uses_keys(self) -> bool:
        return self._uplink.uses_keys

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor:
        return self._uplink.can_send(value, norm)

    @functools.cached_property
    def _uplink(self) -> Any:
        if self.inner is not None and not delivery.delivers_each(self.inner):
            raise UserError(f"{type(self.inner).__name__} gives the server no single update.")
        return self.inner or self.rule.uplink(self._seed)

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        uplink = self._uplink.create_delivery(value_type)
        specs = tff.types.type_to_tf_tensor_specs(value_type)

        @tff.tensorflow.computation(value_type, validity.VERDICT_TYPE)
        def as_row(value: Any, verdict: validity.Verdict) -> tuple[tf.Tensor, tf.Tensor]:
            return vectors.join(value), verdict.valid

        @tff.tensorflow.computation
        def no_result() -> Any:
            row = as_row.type_signature.result[0]
            return tf.zeros(row.shape, row.dtype) if self.rule.remembers else ()

        @tff.federated_computation
        def initialize() -> tff.Value:
            return _state(
                tff.federated_value(np.int64(0), tff.SERVER),
                tff.federated_eval(no_result, tff.SERVER),
                uplink.initialize(),
            )

        @tff.tensorflow.computation
        def decide(number: tf.Tensor, previous: Any, table: Any, measured: Any) -> Any:
            rows, valid = table

            def combine(rows: tf.Tensor) -> tf.Tensor:
                votes = Votes.of(rows, self._tolerance, previous=previous, round=number)
                seed = seeds.derive(self._seed, "mixing", number)
                return self.rule.combine(self.mixing.mix(votes, seed))

            result = vectors.over_valid(combine, rows, valid)
            attackers = tolerated(tf.reduce_sum(tf.cast(valid, tf.int32)), self._tolerance)
            measured = collections.OrderedDict(measured, **{TOLERATED: attackers})
            previous = result if self.rule.remembers else ()
            return number + 1, previous, vectors.split(result, specs), measured

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, kept: Any) -> Any:
            got = uplink.next(state.inner, value, verdict, kept)
            table = measurements.collect(tff.federated_map(as_row, (got.value, got.verdict)))
            number, previous, result, measured = tff.federated_map(
                decide, (state.round, state.previous, table, got.measurements)
            )
            state = _state(number, previous, got.state)
            return validity.Aggregated(state, result, got.traffic, measured, got.client_state)

        return validity.Aggregation(
            initialize,
            aggregate,
            client_specs=uplink.client_specs,
            statistics=functools.partial(statistics.combine, self.rule, self._tolerance),
            weighted=False,
        )


def _state(number: tff.Value, previous: tff.Value, inner: tff.Value) -> tff.Value:
    return tff.federated_zip(collections.OrderedDict(round=number, previous=previous, inner=inner))
