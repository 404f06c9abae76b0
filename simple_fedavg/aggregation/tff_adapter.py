"""Adapts any `tff.aggregators` factory so that it leaves invalid clients out, or refuses it.

TFF cannot remove a client from a cohort, so an invalid one stays with a value and a weight of zero.
For a weighted aggregator or a sum, that equals its absence. So it does for a private mean, whose
count of valid clients must stay hidden. An unweighted mean is rescaled afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fed_core import validity, weights
from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_core.measurements import Traffic
from simple_fedavg.aggregation import foreign_quantiles
from simple_fedavg.aggregation.robust import statistics
from simple_fedavg.aggregation.robust.factory import TOLERATED
from simple_fedavg.aggregation.robust.median import Median

_SUMS = (
    tff.aggregators.EncodedSumFactory,
    tff.aggregators.SecureSumFactory,
    tff.aggregators.SumFactory,
)
# Measurements that reveal TFF's zeroing or clipping, or a `RobustFactory` inside a TFF wrapper.
_ROBUST = ("zeroing_norm", "clipping_norm", TOLERATED)
_IGNORES_WEIGHTS = type(tff.aggregators.as_weighted_aggregator(tff.aggregators.SumFactory()))


def screening(factory: Any) -> validity.ScreeningFactory:
    """Wraps a `tff.aggregators` factory as a `ScreeningFactory`, unless it is one already."""
    kinds = tff.aggregators.WeightedAggregationFactory, tff.aggregators.UnweightedAggregationFactory
    if not isinstance(factory, kinds):
        raise UserError(
            f"aggregator must be a tff.aggregators factory, not a {type(factory).__name__}. "
            f"A codec goes inside compression.CompressedMeanFactory(codec)."
        )
    # A user's subclass of one of ours may have a `create` of its own, which must then be called.
    ours = type(factory).create is validity.ScreeningFactory.create
    return factory if ours else _Adapter(factory)


def is_foreign(factory: tff.aggregators.AggregationFactory) -> bool:
    """Tells whether this is TFF's or a user's aggregator, of which only `create` is known."""
    return isinstance(screening(factory), _Adapter)


def _has_measurement(process: tff.templates.AggregationProcess, name: str) -> bool:
    """Tells whether the process reports a measurement of this name, at any depth."""

    def has_name(type_: tff.Type) -> bool:
        return isinstance(type_, tff.StructType) and name in dir(type_)

    return tff.types.contains(process.next.type_signature.result.measurements, has_name)


class _Adapter(validity.ScreeningFactory):
    def __init__(self, factory: Any) -> None:
        wrapped = isinstance(factory, _IGNORES_WEIGHTS)
        self._factory = private.unweighted_factory(factory) if wrapped else factory

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        weighted = isinstance(self._factory, tff.aggregators.WeightedAggregationFactory)
        inner = self._factory.create(value_type, *[tff.TensorType(np.float32)] * weighted)
        # TFF's private aggregator and its unweighted mean are recognized by their measurements.
        private = _has_measurement(inner, "dp_query_metrics")
        counts_clients = _has_measurement(inner, "mean_count") and not private
        inner_next = _flattened(inner.next)
        adapts = foreign_quantiles.has_estimator(inner.state_type)
        if not (weighted or counts_clients or private or isinstance(self._factory, _SUMS)):
            raise UserError(
                f"{type(self._factory).__name__} takes no weights, so an empty or diverged client "
                f"would vote zero in it. Give a WeightedAggregationFactory that leaves out weight "
                f"0, or, for a sum, tff.aggregators.UnweightedMeanFactory(value_sum_factory=it)."
            )

        @tff.tensorflow.computation(inner.next.type_signature.result.measurements.member)
        def read_traffic(measured: Any) -> Traffic:
            return Traffic.from_measurements(measured)

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            counts = _counts(verdict) if counts_clients or adapts else None
            start = _map(foreign_quantiles.for_valid_clients, state, counts) if adapts else state
            output = inner_next(start, value, *[verdict.weight] * weighted)
            end = _map(foreign_quantiles.restored, output.state, state) if adapts else output.state
            result = _map(_over_valid, output.result, counts) if counts_clients else output.result
            traffic = tff.federated_map(read_traffic, output.measurements)
            return validity.Aggregated(end, result, traffic, output.measurements)

        privacy = validity.Privacy.CLIENT if private else validity.Privacy.NONE
        robust = any(_has_measurement(inner, name) for name in _ROBUST)
        median = functools.partial(statistics.combine, Median(), 0.5) if robust else None
        return validity.Aggregation(
            inner.initialize, aggregate, privacy, statistics=median, weighted=weighted
        )


def _flattened(computation: tff.Computation) -> tff.Computation:
    """Returns an equal computation in which the nested federated ones are inlined.

    Protobuf parses 100 levels of nesting. TFF's `ddp_secure_aggregator` uses nearly all of them, so
    it could not be called from inside a round as it is.
    """
    flat = private.to_call_dominant(computation.to_building_block())
    return tff.framework.ConcreteComputation(
        computation_proto=flat.proto,
        context_stack=tff.framework.get_context_stack(),
        annotated_type=computation.type_signature,
    )


def _map(function: Callable[..., Any], *values: Any) -> tff.Value:
    return tff.federated_map(tff.tensorflow.computation(function), values)


def _counts(verdict: tff.Value) -> tff.Value:
    """Returns the number of all clients, and of the valid ones."""

    @tff.tensorflow.computation(validity.VERDICT_TYPE)
    def count(verdict: validity.Verdict) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.constant(1), tf.cast(verdict.valid, tf.int32)

    return tff.federated_sum(tff.federated_map(count, verdict))


def _over_valid(mean: Any, counts: Any) -> Any:
    """Turns a mean over all clients into the mean over the valid ones."""
    return weights.scale(mean, counts[0] / tf.maximum(counts[1], 1))
