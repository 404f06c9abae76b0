"""From a round's parts to the TFF process that users call."""

import collections
from typing import Any

from fed_core.imports import tff
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.rounds import Round, State


def build(parts: Round) -> tff.learning.templates.LearningProcess:
    """Returns the process whose `next` is one round."""
    initialize = tff.federated_computation(parts.initialize)
    state_type = initialize.type_signature.result
    data_type = tff.FederatedType(tff.SequenceType(parts.model.batch_type), tff.CLIENTS)
    accessors = _accessors(parts, state_type.member)

    @tff.federated_computation(state_type, data_type)
    def next_round(state: tff.Value, client_data: tff.Value) -> Any:
        return tff.learning.templates.LearningProcessOutput(*parts.next(state, client_data))

    return tff.learning.templates.LearningProcess(initialize, next_round, **accessors)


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
    def set_hparams(state: State, hparams: Any) -> State:
        return state._replace(
            client_work=collections.OrderedDict(state.client_work, hparams=hparams["client_work"]),
            finalizer=optimizer.set_hparams(state.finalizer, hparams["finalizer"]),
        )

    @tff.tensorflow.computation(state_type)
    def get_model_weights(state: State) -> ModelWeights:
        return state.global_model_weights

    @tff.tensorflow.computation(state_type, parts.model.weights_type)
    def set_model_weights(state: State, model_weights: ModelWeights) -> State:
        return state._replace(global_model_weights=model_weights)

    return {
        "get_model_weights": get_model_weights,
        "set_model_weights": set_model_weights,
        "get_hparams_fn": get_hparams,
        "set_hparams_fn": set_hparams,
    }
