"""Builds the TFF process that users call, from the parts of a round."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from fed_core import collector, delivery, validity
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_core.weights import Nest, Weights
from simple_fedavg import combinations
from simple_fedavg.clients.dp_sgd import PrivateTraining
from simple_fedavg.clients.personal import Personal
from simple_fedavg.cohorts import attendance
from simple_fedavg.cohorts.cohort import Cohort
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.rounds import ClientState, Round, State
from simple_fedavg.split_round import SplitRound


class StatefulOutput(NamedTuple):
    """The result of a round whose clients keep a state. `client_states` is in cohort order."""

    state: State
    metrics: collections.OrderedDict
    client_states: Sequence[ClientState]


class CohortProcess(tff.templates.IterativeProcess):
    """What `build_fed_avg` returns: a process that can also run a round on a `Cohort`."""

    _parts: Round
    _methods: combinations.Methods
    _takes_probabilities = False

    @property
    def privacy_unit(self) -> str | None:
        """What the round's noise protects: "client", "example", or None if it adds no noise."""
        if self._parts.aggregation.privacy is not validity.Privacy.NONE:
            return "client"
        return "example" if isinstance(self._parts.training, PrivateTraining) else None

    def next_for(
        self, state: State, cohort: Cohort, *client_states: Sequence[ClientState]
    ) -> tff.learning.templates.LearningProcessOutput | StatefulOutput:
        """Runs a round as `next` does, with the cohort's probabilities, absences and attackers."""
        cohort = Cohort.of(cohort)
        if (cohort.attackers is None) == bool(self._parts.forging):
            raise UserError(
                "An attack and its attackers go together: give build_fed_avg an attack, and pass "
                "each cohort through Attackers.mark."
            )
        if cohort.is_plain:
            return self.next(state, list(cohort.values()), *client_states)
        if cohort.probabilities is not None and not self._takes_probabilities:
            self.check_probabilities()
        data, drawn = attendance.arguments(cohort)
        output = self._next_attended(state, data, *client_states, drawn)
        if not client_states:
            return output
        clients = zip(drawn, client_states[0], output.client_states)
        return output._replace(client_states=[old if d.absent else new for d, old, new in clients])

    def weights_for(self, state: State, stepped: Weights) -> ModelWeights:
        """Returns the model's weights, given values of the tensors that the server optimizes.

        That optimizer sees no local layers, and in a subspace only the coordinates.
        """
        shared, whole = self._parts.personal.shared, state.global_model_weights
        trainable = self._parts.coordinates.from_stepped(tuple(stepped), state.client_work)
        own = shared.of(whole)._replace(trainable=tuple(map(np.asarray, trainable)))
        return shared.joined(own, shared.local(whole))

    def check_probabilities(self) -> None:
        """Raises if this process cannot weight clients by a cohort's probabilities."""
        combinations.check(dataclasses.replace(self._methods, has_probabilities=True), self._parts)
        self._takes_probabilities = True

    def replayed_block(self, state: State) -> int:
        """Returns the block that the server's replay takes updates to be of; 0 with no replay."""
        optimizer = self._parts.server_optimizer
        is_replay = getattr(optimizer, "num_blocks", 0)
        return int(optimizer.get_hparams(state.finalizer)["block"]) if is_replay else 0

    @functools.cached_property
    def split_round(self) -> SplitRound:
        """The round as two computations, for a `Buffer`. It is traced on first use."""
        combinations.check(dataclasses.replace(self._methods, has_buffer=True), self._parts)
        with collector.paused():
            uplink = cast(delivery.DeliveringFactory, self._methods.aggregator)
            return SplitRound(self._parts, uplink, self.state_type)

    @functools.cached_property
    def _next_attended(self) -> tff.Computation:
        """The round that also takes each client's `Attendance`. It is traced on first use."""
        with collector.paused():
            return _trace(self._parts, self.state_type, attended=True)


class StatelessProcess(CohortProcess, tff.learning.templates.LearningProcess):
    """A `LearningProcess`, whose clients keep nothing between rounds."""


class StatefulProcess(CohortProcess):
    """A learning process whose clients keep a state between rounds, which a `Trainer` stores.

    `next(state, client_data, client_states)` returns a `StatefulOutput`. `get_model_weights`,
    `set_model_weights`, `get_hparams` and `set_hparams` are those of a `LearningProcess`.

    Attributes:
        personal: The part that makes a client's own model from its state.
    """

    def __init__(
        self,
        initialize_fn: tff.Computation,
        next_fn: tff.Computation,
        client_specs: ClientState,
        personal: Personal,
        *,
        get_model_weights: tff.Computation,
        set_model_weights: tff.Computation,
        get_hparams_fn: tff.Computation,
        set_hparams_fn: tff.Computation,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        self._client_specs, self.personal = client_specs, personal
        self.get_model_weights, self.set_model_weights = get_model_weights, set_model_weights
        self.get_hparams, self.set_hparams = get_hparams_fn, set_hparams_fn

    def initial_client_state(self) -> ClientState:
        """Returns the state of a client that has not yet taken part."""
        return tf.nest.map_structure(
            lambda spec: np.zeros(spec.shape, spec.dtype.as_numpy_dtype), self._client_specs
        )

    def rounds_done(self, state: State) -> int:
        """Returns the number of rounds that this server state has been trained for."""
        return int(state.client_work["round"])


def build(parts: Round, methods: combinations.Methods) -> StatelessProcess | StatefulProcess:
    """Returns the process whose `next` is one round. It is stateful only if some part is."""
    initialize = tff.federated_computation(parts.initialize)
    state_type, client_specs = initialize.type_signature.result, parts.client_specs
    accessors = _accessors(parts, state_type.member)
    next_round = _trace(parts, state_type, attended=False)
    process = (
        StatefulProcess(initialize, next_round, client_specs, parts.personal, **accessors)
        if tf.nest.flatten(client_specs)
        else StatelessProcess(initialize, next_round, **accessors)
    )
    process._parts, process._methods = parts, methods
    return process


def _trace(parts: Round, state_type: tff.Type, *, attended: bool) -> tff.Computation:
    """Returns a round of (state, client_data), then any client_states, then any attendance."""
    types = parts.argument_types(state_type)
    stateful = "client_states" in types
    if attended:
        types["drawn"] = attendance.TYPE

    @tff.federated_computation(types)
    def next_round(given: tff.Value) -> tff.Value:
        kept, drawn = parts.given_states(given), given.drawn if attended else None
        state, metrics, kept = parts.next(given.state, given.client_data, kept, drawn)
        if not stateful:
            return tff.learning.templates.LearningProcessOutput(state, metrics)
        return StatefulOutput(state, metrics, tff.federated_zip(kept))

    return next_round


def _accessors(parts: Round, state_type: tff.Type) -> dict[str, tff.Computation]:
    """Returns the computations that read and write a state, named as `LearningProcess` has them."""
    optimizer = parts.server_optimizer

    @tff.tensorflow.computation(state_type)
    def get_hparams(state: State) -> collections.OrderedDict:
        return collections.OrderedDict(
            client_work=state.client_work["hparams"],
            finalizer=optimizer.get_hparams(state.finalizer),
        )

    @tff.tensorflow.computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: State, hparams: Nest) -> State:
        return state._replace(
            client_work=collections.OrderedDict(state.client_work, hparams=hparams["client_work"]),
            finalizer=optimizer.set_hparams(state.finalizer, hparams["finalizer"]),
        )

    @tff.tensorflow.computation(state_type)
    def get_model_weights(state: State) -> ModelWeights:
        return state.global_model_weights

    @tff.tensorflow.computation(state_type, parts.model.weights_type)
    def set_model_weights(state: State, model_weights: ModelWeights) -> State:
        trainable = parts.personal.shared.of(model_weights).trainable
        work = parts.coordinates.with_weights(trainable, state.client_work)
        return state._replace(global_model_weights=model_weights, client_work=work)

    return {
        "get_model_weights": get_model_weights,
        "set_model_weights": set_model_weights,
        "get_hparams_fn": get_hparams,
        "set_hparams_fn": set_hparams,
    }
