"""Payloads on their way up: their weighted mean, or each one decoded for another rule."""

import collections
from typing import Any

import numpy as np

from compression.codec import Codec, checked_codec
from compression.processes import round_counter
from compression.processes.nests import Nest
from compression.vectors import Tensors
from compression.wire import payload as payloads
from fed_core import delivery, measurements, random_ops, seeds, validity, weights
from fed_core.imports import tf, tff
from fed_core.sparse_sum import sparse_sum

SCALAR_BYTES = 4


class CompressedMeanFactory(delivery.DeliveringFactory):
    """Each client sends `codec`'s payload and its weight; the server decodes and averages.

    An all-zero update sends its weight alone. A client with NaN or infinity, with values that the
    codec cannot hold, or with no positive weight, is left out and counted under `clients_dropped`;
    if all are, the mean is zero.

    Args:
        codec: Any `Codec`.
        seed: Makes a run repeatable. With None, even identical updates draw independently.
        measure_error: Also reports `aggregate_error`, against the exact mean.
    """

    def __init__(self, codec: Codec, *, seed: int | None = None, measure_error: bool = False):
        self.codec = checked_codec(codec)
        self._seed = seeds.check(seed)
        self._measure_error = measure_error

    @property
    def uses_keys(self) -> bool:
        return self._seed is not None

    @property
    def needs_matrices(self) -> bool:
        """Whether its codec is of no use on weights that have lost their shapes."""
        return self.codec.needs_matrices

    def can_send(self, value: Any, norm: tf.Tensor) -> tf.Tensor:
        return self.codec.holds(tf.nest.flatten(value), norm)

    @property
    def delivers_each(self) -> bool:
        return type(self) is CompressedMeanFactory

    def distortion(self) -> delivery.Distortion:
        sent = np.random.default_rng(0).standard_normal((64, 64), np.float32)
        with random_ops.seeded(seed := tf.zeros(2, tf.int64)):
            payload = self.codec.encode([sent], seed)
        found = self.codec.decode(payload, [tf.TensorSpec(sent.shape)])[0].numpy()
        error = np.sum((found - sent) ** 2) / np.sum(sent**2)
        return delivery.Distortion(float(error), float(np.mean(found == 0)))

    def create_screened(self, value_type: tff.Type) -> validity.Aggregation:
        nest, initialize = Nest(value_type), round_counter.initializer()

        @tff.tensorflow.computation(nest.flat_type, np.float32)
        def divide(total: Tensors, weight: tf.Tensor) -> Any:
            return nest.restore(weights.mean(total, weight))

        def aggregate(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            clients = self._prepare(nest, value, verdict)
            total, traffic = self._weighted_sum(nest, tff.federated_broadcast(state), clients)
            return validity.Aggregated(
                state=round_counter.advance(state),
                result=tff.federated_map(divide, (total, tff.federated_sum(clients.weight))),
                traffic=traffic,
                measurements=self._measurements(nest, total, clients, traffic),
            )

        return validity.Aggregation(initialize, aggregate)

    def create_delivery(self, value_type: tff.Type) -> delivery.Delivery:
        nest = Nest(value_type)

        def decode(payload: tf.Tensor, verdict: validity.Verdict) -> Any:
            tensors = self._decoded(nest, payload)
            verdict = self.judge(tensors, verdict.weight, verdict.key)
            tensors = validity.zero_unless(verdict.valid, tensors)
            return nest.restore(tensors), verdict, verdict.valid, tensors

        def deliver(state: tff.Value, value: tff.Value, verdict: tff.Value, _: Any) -> Any:
            clients, number = self._prepare(nest, value, verdict), tff.federated_broadcast(state)
            payload = self._encode(nest, number, clients.key, clients.tensors, clients.sends)
            types = payload.type_signature.member, validity.VERDICT_TYPE
            value, verdict, valid, tensors = tff.federated_map(
                tff.tensorflow.computation(decode, *types), (payload, verdict)
            )
            traffic, sent_bytes = payload_traffic(payload, valid), _count(payload, 1)[0]
            total = _sum_weighted(nest, tensors, verdict.weight) if self._measure_error else None
            measured = self._measurements(nest, total, clients, traffic)
            state = round_counter.advance(state)
            own = None, payload, sent_bytes
            return delivery.Delivered(state, value, verdict, traffic, measured, *own)

        def read(payload: tf.Tensor) -> Any:
            return nest.restore(self._decoded(nest, payload))

        return delivery.Delivery(round_counter.initializer(), deliver, read=read)

    def _prepare(self, nest: Nest, value: tff.Value, verdict: tff.Value) -> tff.Value:
        @tff.tensorflow.computation(nest.type, validity.VERDICT_TYPE)
        def prepare(value: Any, verdict: validity.Verdict) -> collections.OrderedDict:
            return collections.OrderedDict(
                tensors=nest.flatten(value),
                weight=verdict.weight,
                key=verdict.key,
                valid=verdict.valid,
                sends=verdict.norm > self.codec.least_norm,
            )

        return tff.federated_map(prepare, (value, verdict))

    def _measurements(
        self, nest: Nest, total: tff.Value, clients: tff.Value, traffic: tff.Value
    ) -> tff.Value:
        return measure(nest, total, clients, traffic, self._measure_error)

    def _weighted_sum(
        self, nest: Nest, round_number: tff.Value, clients: tff.Value
    ) -> tuple[tff.Value, tff.Value]:
        """Returns the estimate of Σ weight·update and the traffic, both at the server."""
        payload = self._encode(nest, round_number, clients.key, clients.tensors, clients.sends)
        total = sparse_sum(
            tff.federated_zip((payload, clients.weight)),
            nest.specs,
            is_sent=lambda sent: tf.size(sent[0]) > 0,
            term=lambda sent: weights.scale(self.codec.decode(sent[0], nest.specs), sent[1]),
        )
        return total, payload_traffic(payload, clients.valid)

    def _encode(
        self,
        nest: Nest,
        round_number: tff.Value,
        key: tff.Value,
        tensors: tff.Value,
        sends: tff.Value,
    ) -> tff.Value:
        @tff.tensorflow.computation(np.int64, np.int64, nest.flat_type, np.bool_)
        def encode(
            number: tf.Tensor, key: tf.Tensor, update: Tensors, sends: tf.Tensor
        ) -> tf.Tensor:
            def coded() -> tf.Tensor:
                seed = seeds.derive(self._seed, "compression", number, key)
                with random_ops.seeded(seed):
                    return self.codec.encode(update, seed)

            return tf.cond(sends, coded, payloads.empty)

        return tff.federated_map(encode, (round_number, key, tensors, sends))

    def _decoded(self, nest: Nest, payload: tf.Tensor) -> Tensors:
        """Returns what a client's payload stands for, or zeros if it sent none."""
        tensors = tf.cond(
            tf.size(payload) > 0,
            lambda: self.codec.decode(payload, nest.specs),
            lambda: weights.zeros_like(nest.specs),
        )
        return [tf.ensure_shape(t, spec.shape) for t, spec in zip(tensors, nest.specs)]


def payload_traffic(
    payload: tff.Value, valid: tff.Value, scalars_up: int = 1, scalars_down: int = 0
) -> tff.Value:
    """Returns the `Traffic` of a round in which each client also trades some scalars."""
    sent_bytes, has_payload = _count(payload, scalars_up)
    return measurements.traffic(sent_bytes, has_payload, valid, SCALAR_BYTES * scalars_down)


def _count(payload: tff.Value, scalars_up: int) -> tff.Value:
    """Returns the bytes that each client sends, and whether they include a payload."""

    @tff.tensorflow.computation
    def count(data: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.size(data, tf.int64) + SCALAR_BYTES * scalars_up, tf.size(data) > 0

    return tff.federated_map(count, payload)


def _sum_weighted(nest: Nest, tensors: tff.Value, weight: tff.Value) -> tff.Value:
    weighted = tff.tensorflow.computation(weights.scale, nest.flat_type, np.float32)
    return tff.federated_sum(tff.federated_map(weighted, (tensors, weight)))


def measure(
    nest: Nest, total: tff.Value, clients: tff.Value, traffic: tff.Value, with_error: bool
) -> tff.Value:
    """Returns the measurements of `total`, an estimate of the clients' Σ `weight`·`tensors`."""
    measured = measurements.of_traffic(traffic)
    if not with_error:
        return measured
    add_error = tff.tensorflow.computation(_with_error)
    return tff.federated_map(add_error, (measured, _error(nest, total, clients)))


def _with_error(measured: Any, error: tf.Tensor) -> collections.OrderedDict:
    return collections.OrderedDict(measured, **{measurements.AGGREGATE_ERROR: error})


def _error(nest: Nest, estimate: tff.Value, clients: tff.Value) -> tff.Value:
    """Returns ‖estimate - exact‖²/‖exact‖², a diagnostic whose traffic is not counted."""

    @tff.tensorflow.computation(nest.flat_type, nest.flat_type)
    def compare(found: Tensors, exact: Tensors) -> tf.Tensor:
        miss = weights.norm(weights.subtract(found, exact))
        return tf.cast(tf.math.xdivy(miss, weights.norm(exact)) ** 2, tf.float32)

    exact = _sum_weighted(nest, clients.tensors, clients.weight)
    return tff.federated_map(compare, (estimate, exact))
