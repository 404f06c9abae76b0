"""A round as two computations, so that uploads can wait between them: `dispatch` and `apply`."""

import collections
import functools
from typing import NamedTuple

import numpy as np

from fed_core import delivery, measurements, validity, weights
from fed_core.imports import tf, tff
from fed_core.weights import Nest
from simple_fedavg.clients.local_training import ClientSummary, ClientSums
from simple_fedavg.downlink import Sent
from simple_fedavg.rounds import Round, State


class _Upload(NamedTuple):
    """All that the server needs of one visit. It has the codec's payload, and no model."""

    message: Nest
    sent_bytes: tf.Tensor
    verdict: validity.Verdict
    sums: ClientSums
    summary: ClientSummary


class Dispatched(NamedTuple):
    """The result of `dispatch`. The last two have an entry for each client.

    Attributes:
        next_parts: The next states of the downlink and the uplink, which `apply` does not advance.
        metrics: Those of a round's metrics that count the clients' examples and bytes.
        uploads: Flat tuples of arrays, for `apply`.
        client_states: What each client keeps if its upload arrives.
    """

    next_parts: Nest
    metrics: collections.OrderedDict
    uploads: Nest
    client_states: Nest


class SplitRound:
    """The parts of a `Round`, with the weighted mean of `uplink` taken over any uploads.

    Attributes:
        dispatch: (state, client_data, any client_states) -> `Dispatched`. The clients download,
            train and code their updates.
        apply: (state, uploads, factors, the bytes that each downloaded) -> the state and the
            metrics. The server steps by Σ factor·w·Δ / Σ w.
    """

    def __init__(
        self, parts: Round, uplink: delivery.DeliveringFactory, state_type: tff.Type
    ) -> None:
        self._parts = parts
        self._uplink = uplink.create_delivery(tff.types.tensorflow_to_type(parts.coordinates.specs))
        at_clients = functools.partial(tff.FederatedType, placement=tff.CLIENTS)
        self.dispatch = tff.federated_computation(self._dispatch, parts.argument_types(state_type))
        uploads = self.dispatch.type_signature.result.uploads
        types = state_type, uploads, at_clients(np.float32), at_clients(np.int64)
        self.apply = tff.federated_computation(self._apply, *types)

    def _dispatch(self, given: tff.Value) -> Dispatched:
        parts, kept = self._parts, self._parts.given_states(given)
        state = parts.statistics.before(given.state)
        work = parts.dispatch(state, given.client_data, kept)
        trained = work.trained
        got = self._uplink.next(state.aggregator, trained.update, trained.verdict, kept.aggregator)
        upload = _Upload(
            got.message, got.sent_bytes, trained.verdict, trained.sums, trained.summary
        )
        upload = tff.federated_zip(upload)
        self._specs = tff.types.type_to_tf_tensor_specs(upload.type_signature.member)
        states = parts.client_states(work, kept, got.client_state, got.value, got.sent_bytes)

        @tff.tensorflow.computation
        def count(state: State, sent: Sent, traffic: Nest, summaries: ClientSummary) -> Nest:
            return parts.count(state, sent, traffic, summaries, None)[0]

        summaries = measurements.collect(trained.summary)
        sent = parts.with_sizes(work, summaries)
        flatten = tff.tensorflow.computation(lambda nest: tuple(tf.nest.flatten(nest)))
        return Dispatched(
            collections.OrderedDict(distributor=sent.state, aggregator=got.state),
            tff.federated_map(count, (state, sent, _traffic(upload), summaries)),
            tff.federated_map(flatten, upload),
            tff.federated_zip(states) if tf.nest.flatten(parts.client_specs) else (),
        )

    def _apply(
        self, state: tff.Value, flat: tff.Value, factors: tff.Value, downloads: tff.Value
    ) -> tff.learning.templates.LearningProcessOutput:
        @tff.tensorflow.computation
        def unflatten(leaves: Nest) -> _Upload:
            return tf.nest.pack_sequence_as(self._specs, tf.nest.flatten(leaves))

        @tff.tensorflow.computation
        def weighted(upload: _Upload, factor: tf.Tensor) -> Nest:
            value, weight = self._uplink.read(upload.message), upload.verdict.weight
            return weights.scale(value, factor * weight), tf.cast(weight, tf.float64)

        uploads, nothing = tff.federated_map(unflatten, flat), tff.federated_value((), tff.SERVER)
        total, weight = tff.federated_sum(tff.federated_map(weighted, (uploads, factors)))
        mean = tff.federated_map(tff.tensorflow.computation(weights.mean), (total, weight))
        received = validity.Aggregated(state.aggregator, mean, _traffic(uploads), nothing)
        sent = Sent(state.distributor, nothing, measurements.collect(downloads))
        rows = measurements.collect(uploads.summary)
        state = self._parts.statistics.before(state)
        return tff.learning.templates.LearningProcessOutput(
            *self._parts.apply(state, sent, received, uploads, uploads.sums, rows)
        )


def _traffic(uploads: tff.Value) -> tff.Value:
    @tff.tensorflow.computation
    def describe(verdict: validity.Verdict) -> tuple[tf.Tensor, tf.Tensor]:
        return verdict.norm > 0, verdict.valid

    return measurements.traffic(uploads.sent_bytes, *tff.federated_map(describe, uploads.verdict))
