"""A round as a composition of parts: downlink, local training, aggregation and server step."""

import collections
import dataclasses
import functools
from typing import NamedTuple, TypeAlias

from fed_core import measurements, validity, weights
from fed_core.imports import tf, tff
from fed_core.weights import Nest, Weights
from simple_fedavg import round_metrics
from simple_fedavg.attacks.forging import Forging
from simple_fedavg.block_statistics import Statistics
from simple_fedavg.clients.local_training import (
    ClientSummary,
    ClientSums,
    Instructions,
    LocalTraining,
)
from simple_fedavg.clients.personal import Personal
from simple_fedavg.cohorts import attendance
from simple_fedavg.coordinates import Coordinates
from simple_fedavg.downlink import Broadcast, Sent
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel
from simple_fedavg.server_update import server_update

State: TypeAlias = tff.learning.templates.LearningAlgorithmState


class ClientState(NamedTuple):
    """What one client keeps between rounds, for each part. It is `()` for a part with none."""

    algorithm: Nest
    aggregator: Nest
    personal: Nest
    downlink: Nest


class Work(NamedTuple):
    """The values once the clients have trained. The first two are at the server."""

    sent: Sent
    instructions: tff.Value
    trained: tff.Value  # Each client's `ClientOutput`.
    personal: tff.Value
    copy: tff.Value


@dataclasses.dataclass(frozen=True)
class Round:
    """The parts of a round, in the order in which they act. Each has a field of the `State`.

    A round is `dispatch`, the uplink, and `apply`, which `next` does at once. Those take and give
    TFF values, and are traced inside a federated computation.
    The state holds the whole model, of which the other parts see `personal.shared` alone,
    in the terms of `coordinates`.
    """

    model: PureModel
    statistics: Statistics
    personal: Personal
    coordinates: Coordinates
    downlink: Broadcast
    training: LocalTraining
    forging: Forging | None
    aggregation: validity.Aggregation
    server_optimizer: tff.learning.optimizers.Optimizer

    @property
    def client_specs(self) -> ClientState:
        """The `tf.TensorSpec`s of a client's state."""
        parts = self.training, self.aggregation, self.personal, self.downlink
        return ClientState(*(part.client_specs for part in parts))

    def argument_types(self, state_type: tff.Type) -> collections.OrderedDict:
        """Returns the types of `state`, `client_data` and, if clients keep any, `client_states`."""
        data_type = tff.FederatedType(tff.SequenceType(self.model.batch_type), tff.CLIENTS)
        types = collections.OrderedDict(state=state_type, client_data=data_type)
        if tf.nest.flatten(self.client_specs):
            member = tff.types.tensorflow_to_type(self.client_specs)
            types["client_states"] = tff.FederatedType(member, tff.CLIENTS)
        return types

    def given_states(self, arguments: tff.Value) -> tff.Value:
        """Returns the clients' states among arguments of those types."""
        if tf.nest.flatten(self.client_specs):
            return arguments.client_states
        return tff.federated_value(self.client_specs, tff.CLIENTS)

    def initialize(self) -> tff.Value:
        """Returns the server's state before the first round."""
        start, work, optimizer = tff.federated_eval(
            tff.tensorflow.computation(self._first_tensors), tff.SERVER
        )
        return tff.federated_zip(
            State(start, self.downlink.initialize(), work, self.aggregation.initialize(), optimizer)
        )

    def next(
        self,
        state: tff.Value,
        client_data: tff.Value,
        kept: tff.Value,
        drawn: tff.Value | None = None,
    ) -> tuple[tff.Value, tff.Value, ClientState]:
        """Returns the server's next state, the round's metrics and the clients' next states.

        `kept` has the clients' states. `drawn` has their `Attendance`; None for a plain cohort.
        """
        state = self.statistics.before(state)
        work = self.dispatch(state, client_data, kept, drawn)
        trained = work.trained
        upload, sums = (trained.update, trained.verdict), trained.sums
        if self.aggregation.difference is not None:
            # The server remembers every client's last value, so no weighting by 1/q is needed.
            upload = tff.federated_map(self.aggregation.difference, (*upload, kept.aggregator))
        elif drawn is not None:
            upload = trained.update, attendance.weighted_verdicts(trained.verdict, drawn)
        if drawn is not None:
            sums = attendance.weighted_sums(sums, drawn, self.training.rule)
        got = self.aggregation.next(state.aggregator, *upload, kept.aggregator)
        kept = self.client_states(work, kept, got.client_state, got.decoded, got.sent_bytes)
        rows = measurements.collect(trained.summary)
        attended = None if drawn is None else measurements.collect(drawn)
        sent = self.with_sizes(work, rows)
        return *self.apply(state, sent, got, trained, sums, rows, attended), kept

    def dispatch(
        self,
        state: tff.Value,
        client_data: tff.Value,
        kept: tff.Value,
        drawn: tff.Value | None = None,
    ) -> Work:
        """Sends the model down, and trains it at each client."""
        outgoing = self.personal.outgoing(state.global_model_weights)
        outgoing = self.coordinates.outgoing(outgoing, state.client_work)
        uploads = state.client_work["totals"][measurements.UPLINK_BYTES]
        arrived, sent, copy = self.downlink.send(
            state.distributor, outgoing, kept.downlink, uploads
        )
        arrived = self.coordinates.arrived(arrived, state.client_work)
        start = self.personal.start(arrived, state.global_model_weights, kept.personal)
        common = tff.federated_map(tff.tensorflow.computation(self._instruct), state.client_work)
        instructions = tff.federated_broadcast(common)
        trained = self.training.run(start, instructions, kept.algorithm, client_data)
        personal = self.personal.next(start, instructions, kept.personal, client_data, trained)
        if self.forging and drawn is not None:
            others = arrived.non_trainable
            trained = self.forging.apply(trained, others, instructions.round, drawn.attacker)
        return Work(sent, common, trained, personal, copy)

    def client_states(
        self,
        work: Work,
        before: tff.Value,
        of_uplink: tff.Value | None,
        decoded: tff.Value | None,
        sent_bytes: tff.Value | None,
    ) -> ClientState:
        """Returns what the clients keep, given what the uplink says of their uploads."""
        return ClientState(
            self.training.after_upload(work.trained, decoded),
            before.aggregator if of_uplink is None else of_uplink,
            work.personal,
            self.downlink.after_upload(work.copy, sent_bytes),
        )

    def with_sizes(self, work: Work, summaries: tff.Value) -> Sent:
        """Returns the downlink's side with all the bytes of each download, or `()` if unknown."""

        @tff.tensorflow.computation
        def count(sent: Sent, instructions: Instructions, valid: tf.Tensor) -> Nest:
            of_model = self.downlink.count_bytes(sent, tf.size(valid, tf.int64))
            others = tf.nest.flatten((instructions.message, instructions.block_share))
            more = sum(tf.size(each, tf.int64) * each.dtype.size for each in others)
            return () if of_model is None else of_model + more + self.coordinates.seed_bytes

        given = work.sent, work.instructions, summaries.valid
        return work.sent._replace(sizes=tff.federated_map(count, given))

    def apply(
        self,
        state: tff.Value,
        sent: Sent,
        received: validity.Aggregated,
        trained: tff.Value,
        sums: tff.Value,
        summaries: tff.Value,
        attended: tff.Value | None = None,
    ) -> tff.Value:
        """Returns the state after the server's step by the aggregate, and the round's metrics.

        `trained`, with each one's `verdict` and own `sums`, and `sums` are at the clients.
        """
        nothing, sums = tff.federated_value((), tff.SERVER), tff.federated_sum(sums)
        received = received._replace(client_state=nothing, decoded=nothing, sent_bytes=nothing)
        statistics = self._combine_statistics(trained, sums)
        # A TFF computation cannot trace the metrics' variables, so this is traced before it.
        scores = self.model.trace_scores()

        @tff.tensorflow.computation
        def conclude(
            state: State,
            sent: Sent,
            received: validity.Aggregated,
            sums: ClientSums,
            rows: Nest,
            statistics: Weights,
        ) -> tuple[State, collections.OrderedDict]:
            summaries, drawn = rows[0], rows[1] or None
            stepped, updated = self._step(state, sent, received, sums, statistics)
            state = self.statistics.after(state, stepped, updated)
            counts, totals = self.count(state, sent, received.traffic, summaries, drawn)
            counts.update(distributor=sent.measurements, aggregator=received.measurements)
            state = state._replace(
                client_work=collections.OrderedDict(state.client_work, totals=totals)
            )
            train = scores(attendance.cohort_tally(sums.tally, summaries, drawn))
            return state, collections.OrderedDict(train=train, model_updated=updated, **counts)

        rows = summaries, nothing if attended is None else attended
        return tff.federated_map(conclude, (state, sent, received, sums, rows, statistics))

    def count(
        self,
        state: State,
        sent: Sent,
        traffic: measurements.Traffic,
        summaries: ClientSummary,
        attended: attendance.Attendance | None,
    ) -> tuple[collections.OrderedDict, collections.OrderedDict]:
        """Returns the metrics of clients and traffic, and the new byte totals, in a graph."""
        other = round_metrics.OtherBytes(
            down=sent.sizes if tf.is_tensor(sent.sizes) else None,
            up=self.training.uplink_bytes,
            setup=self.downlink.setup_bytes
            + self.personal.setup_bytes(self.training.assigned)
            + self.coordinates.setup_bytes(state.client_work),
        )
        totals = state.client_work["totals"]
        return round_metrics.report(totals, summaries, traffic, other, attended)

    def _combine_statistics(self, trained: tff.Value, sums: tff.Value) -> tff.Value:
        """Returns the weighted mean of the clients' statistics, or a robust aggregator's choice."""
        if not self.training.statistics:
            return sums.statistics
        mean = tff.tensorflow.computation(weights.mean)
        if self.aggregation.statistics is None:
            return tff.federated_map(mean, (sums.statistics, sums.weight))
        own = tff.federated_map(mean, (trained.sums.statistics, trained.sums.weight))
        return self.aggregation.statistics(own, trained.verdict)

    def _first_tensors(self) -> tuple[ModelWeights, collections.OrderedDict, Nest]:
        trainable = self.personal.shared.weight_specs.trainable
        work = collections.OrderedDict(
            round=tf.constant(0, tf.int64),
            hparams=self.training.first_hparams(),
            totals=round_metrics.no_totals(),
            algorithm=weights.zeros_like(self.training.rule.server_specs(trainable)),
            **self.statistics.initialize(),
            **self.coordinates.initialize(),
        )
        start = tf.nest.map_structure(tf.constant, self.model.initial_weights)
        return start, work, self.server_optimizer.initialize(self.coordinates.specs)

    def _instruct(self, work: collections.OrderedDict) -> Instructions:
        message = self.training.rule.message(work["algorithm"])
        return Instructions(
            work["round"], work["hparams"], message, self.statistics.block_share(work)
        )

    def _step(
        self,
        state: State,
        sent: Sent,
        received: validity.Aggregated,
        sums: ClientSums,
        statistics: Weights,
    ) -> tuple[State, tf.Tensor]:
        """Returns the state after the server's step, and whether the model changed."""
        work = collections.OrderedDict(state.client_work, round=state.client_work["round"] + 1)
        update, work["algorithm"] = self.training.rule.combine(
            work["algorithm"], received.result, sums.report, sums.weight
        )
        shared, whole = self.personal.shared, state.global_model_weights
        new_weights, optimizer_state, updated = server_update(
            functools.partial(self.coordinates.step, self.server_optimizer, work),
            state.finalizer,
            shared.of(whole),
            update,
            dict(zip(self.training.statistics, statistics)),
            # Under privacy an empty round must not be revealed, so it takes its noisy step too.
            any_valid=(sums.weight > 0) | (self.aggregation.privacy is not validity.Privacy.NONE),
        )
        new_weights = shared.joined(new_weights, shared.local(whole))
        return State(new_weights, sent.state, work, received.state, optimizer_state), updated
