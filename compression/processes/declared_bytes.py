"""Counts the bytes of an aggregator that is not ours, from what its author declares."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fed_core import measurements, weights
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf, tff


def declare_bytes(
    factory: tff.aggregators.AggregationFactory,
    *,
    uplink: int = 0,
    downlink: int = 0,
    update: Callable[[Any], Any] | None = None,
) -> tff.aggregators.AggregationFactory:
    """Returns a factory with the same results, whose measurements count its bytes.

    If `factory` holds one of our aggregators, as TFF's clipping around a codec does, the updates
    cost what that one counts. Otherwise a client sends its weight, if the factory takes weights,
    and its update unless that is all zeros. The factory's own measurements go under `inner`.

    Args:
        factory: Any `tff.aggregators` factory.
        uplink: The further bytes that each client sends in a round.
        downlink: The further bytes that each client receives.
        update: Gives the bytes of one client's update, in TensorFlow ops; by default, its size.
    """
    declared = check_whole("uplink", uplink, 0), check_whole("downlink", downlink, 0), update
    if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        return _Weighted(factory, *declared)
    if isinstance(factory, tff.aggregators.UnweightedAggregationFactory):
        return _Unweighted(factory, *declared)
    raise UserError(f"declare_bytes takes a tff.aggregators factory, not {factory!r}.")


class _Declared:
    def __init__(self, factory: Any, uplink: int, downlink: int, update: Callable | None) -> None:
        self._factory, self._uplink, self._downlink = factory, uplink, downlink
        self._update = update

    def _counted(self, value_type: tff.Type, *weight_type: tff.Type) -> Any:
        inner = self._factory.create(value_type, *weight_type)

        @tff.tensorflow.computation(weights.with_containers(value_type), weight_type)
        def own_count(value: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
            uploads = weights.norm(value) > 0
            size = tf.cast((self._update or weights.num_bytes)(value), tf.int64)
            return tf.cast(uploads, tf.int64) * size + weights.num_bytes(weight), uploads

        @tff.federated_computation(inner.next.type_signature.parameter)
        def aggregate(arguments: tff.Value) -> Any:
            state, value, *weight = arguments
            output = inner.next(state, value, *weight)
            zipped = tff.federated_zip(weight) if weight else tff.federated_value((), tff.CLIENTS)
            counts = measurements.collect(tff.federated_map(own_count, (value, zipped)))
            measure = tff.tensorflow.computation(self._measurements)
            measured = tff.federated_map(measure, (output.measurements, counts))
            return tff.templates.MeasuredProcessOutput(output.state, output.result, measured)

        return tff.templates.AggregationProcess(inner.initialize, aggregate)

    def _measurements(self, inner: Any, own_counts: Any) -> collections.OrderedDict:
        sent, uploaded = own_counts
        own = {
            measurements.CLIENT_UPLINK_BYTES: sent,
            measurements.DOWNLINK_BYTES: tf.constant(0, tf.int64),
            measurements.CLIENTS_UPLOADED: tf.reduce_sum(tf.cast(uploaded, tf.int32)),
        }
        layers = list(_counting_layers(inner))
        if len(layers) + bool(self._update) > 1:
            raise UserError(
                "declare_bytes has more than one count of the updates' bytes. Give it one "
                "aggregator that counts them, or `update` and none that does."
            )
        measured = collections.OrderedDict(layers[0] if layers else own, inner=inner)
        measured[measurements.CLIENT_UPLINK_BYTES] += self._uplink
        measured[measurements.DOWNLINK_BYTES] += tf.size(sent, tf.int64) * self._downlink
        each = measured[measurements.CLIENT_UPLINK_BYTES]
        measured[measurements.UPLINK_BYTES] = tf.reduce_sum(each)
        return measured


class _Weighted(_Declared, tff.aggregators.WeightedAggregationFactory):
    def create(self, value_type: tff.Type, weight_type: tff.Type) -> Any:
        return self._counted(value_type, weight_type)


class _Unweighted(_Declared, tff.aggregators.UnweightedAggregationFactory):
    def create(self, value_type: tff.Type) -> Any:
        return self._counted(value_type)


def _counting_layers(measured: Any) -> Iterator[Mapping[str, Any]]:
    """Yields the outermost parts of nested measurements that count bytes."""
    if isinstance(measured, Mapping) and measurements.CLIENT_UPLINK_BYTES in measured:
        yield measured
    elif isinstance(measured, Mapping | tuple | list):
        for part in measured.values() if isinstance(measured, Mapping) else measured:
            yield from _counting_layers(part)
