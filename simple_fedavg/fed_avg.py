"""Federated averaging as one federated computation.

McMahan et al., Communication-Efficient Learning of Deep Networks from Decentralized Data, 2017.
"""

import collections
from collections.abc import Callable
from typing import Any, TypeAlias

from fed_core import collector, measurements, optimizers, seeds, validity, weights
from fed_core.checks import check_positive
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from simple_fedavg import round_metrics
from simple_fedavg.aggregation import tff_adapter
from simple_fedavg.aggregation.mean import MeanFactory
from simple_fedavg.clients.local_training import ClientSettings, build_client_update
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel
from simple_fedavg.server_update import server_update

Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
State: TypeAlias = tff.learning.templates.LearningAlgorithmState
_WEIGHTINGS = {"examples": True, "num_examples": True, "uniform": False}


@collector.paused()
def build_fed_avg(
    model_fn: Callable[[], tf.keras.Model],
    loss: Any,
    input_spec: Any,
    *,
    client_optimizer: Optimizer | None = None,
    server_optimizer: Optimizer | None = None,
    aggregator: tff.aggregators.AggregationFactory | None = None,
    distributor: Callable[[tff.Type], tff.learning.templates.DistributionProcess] | None = None,
    metrics_fn: Callable[[], Any] | None = None,
    client_weighting: tff.learning.ClientWeighting | str = "examples",
    proximal_strength: float = 0.0,
    weight_decay: float = 0.0,
    clip_norm: float | None = None,
    seed: int | None = None,
) -> tff.learning.templates.LearningProcess:
    """Returns FedAvg on any Keras model. docs/python.md lists the metrics of a round.

    Args:
        model_fn: Returns the model. It is called once, and its weights are the start.
        loss: Anything that `compile` takes as its loss, or None for what it was given.
        input_spec: The `(features, labels)` specs of one batch.
        client_optimizer: A TFF optimizer, started afresh each round; SGD at 0.01 by default.
        server_optimizer: A TFF optimizer, given the mean update; SGD at 1.0 by default.
        aggregator: Averages the updates of the trainable weights; the plain mean by default.
        distributor: From the trainable weights' type to the process that sends them out.
        metrics_fn: Returns Keras metrics: a list for the first output, or a dict of lists by name.
        client_weighting: "examples" or "uniform", or a `tff.learning.ClientWeighting`.
        proximal_strength: FedProx's μ: adds μ(w - w₀) to each gradient.
        weight_decay: Adds this times w to each gradient.
        clip_norm: Scales a client's update down to this L2 norm, before any sampling.
        seed: Fixes the starting weights and the dropout masks.
    """
    weighting = str(getattr(client_weighting, "name", client_weighting)).lower()
    if weighting not in _WEIGHTINGS:
        raise UserError(f"client_weighting is 'examples' or 'uniform', not {client_weighting!r}.")
    settings = ClientSettings(
        optimizers.or_sgd("client_optimizer", client_optimizer, 0.01),
        _WEIGHTINGS[weighting],
        check_positive("proximal_strength", proximal_strength, or_zero=True),
        check_positive("weight_decay", weight_decay, or_zero=True),
        None if clip_norm is None else check_positive("clip_norm", clip_norm),
        seeds.check(seed),
    )
    server_optimizer = optimizers.or_sgd("server_optimizer", server_optimizer, 1.0)
    aggregator = tff_adapter.screening(aggregator or MeanFactory())
    model = PureModel(model_fn, loss, input_spec, metrics_fn, seed)
    if not model.weight_specs.trainable:
        raise UserError("The model has nothing to train. Set trainable=True on at least one layer.")
    if any(spec.dtype.size < 4 for spec in model.weight_specs.trainable):
        raise UserError(
            "16-bit weights would overflow in the mean. Use the policy 'mixed_float16' or "
            "'mixed_bfloat16', which computes in 16 bits and keeps float32 weights."
        )
    trainable_type = model.weights_type.trainable
    distribution = distributor(trainable_type) if distributor else None
    return _compose(model, settings, server_optimizer, distribution, aggregator)


def _compose(
    model: PureModel,
    settings: ClientSettings,
    server_optimizer: Optimizer,
    distribution: tff.learning.templates.DistributionProcess | None,
    aggregator: validity.ScreeningFactory,
) -> tff.learning.templates.LearningProcess:
    specs = model.weight_specs
    aggregation = aggregator.create_screened(model.weights_type.trainable)

    @tff.tensorflow.computation
    def first_state() -> State:
        zero = tf.constant(0, tf.int64)
        client_work = collections.OrderedDict(
            round=zero,
            hparams=settings.optimizer.get_hparams(settings.optimizer.initialize(specs.trainable)),
            totals=collections.OrderedDict(uplink_bytes=zero, downlink_bytes=zero),
        )
        start = tf.nest.map_structure(tf.constant, model.initial_weights)
        return State(start, (), client_work, (), server_optimizer.initialize(specs.trainable))

    hparams_type = first_state.type_signature.result.client_work.hparams
    client_update, assigned = build_client_update(model, settings, aggregator, hparams_type)
    if assigned and aggregation.private:
        raise UserError(
            "The model keeps statistics of its data, as BatchNormalization does, and they would "
            "reach the server past the differentially private aggregator. Use LayerNormalization "
            "or GroupNormalization instead."
        )
    plain = round_metrics.PlainBytes(
        down=weights.num_bytes(specs.non_trainable if distribution else specs),
        up=weights.num_bytes([specs.non_trainable[i] for i in assigned]),
    )
    scores = model.trace_scores()

    @tff.federated_computation
    def initialize() -> tff.Value:
        first = tff.federated_eval(first_state, tff.SERVER)
        sender = distribution.initialize() if distribution else first.distributor
        parts = first.global_model_weights, sender, first.client_work, aggregation.initialize()
        return tff.federated_zip(State(*parts, first.finalizer))

    @tff.tensorflow.computation
    def conclude(state: State, sent: Any, received: Any, sums: Any, clients: Any) -> Any:
        (sender_state, sender_measured), (weight, statistics, tally) = sent, sums
        new_weights, optimizer_state, updated = server_update(
            server_optimizer,
            state.finalizer,
            state.global_model_weights,
            received.result,
            dict(zip(assigned, weights.mean(statistics, weight))),
            any_valid=weight > 0,
        )
        work = collections.OrderedDict(state.client_work, round=state.client_work["round"] + 1)
        sender_measured = sender_measured if distribution else None
        traffic, work["totals"] = round_metrics.report(
            work["totals"], clients, plain, sender_measured, received.measurements
        )
        metrics = collections.OrderedDict(train=scores(tally), model_updated=updated, **traffic)
        return State(new_weights, sender_state, work, received.state, optimizer_state), metrics

    data_type = tff.FederatedType(tff.SequenceType(model.batch_type), tff.CLIENTS)

    @tff.federated_computation(initialize.type_signature.result, data_type)
    def next_round(state: tff.Value, client_data: tff.Value) -> Any:
        start, work = state.global_model_weights, state.client_work
        if distribution:
            sent = distribution.next(state.distributor, start.trainable)
            start = ModelWeights(sent.result, tff.federated_broadcast(start.non_trainable))
            sent = (sent.state, sent.measurements)
        else:
            start, sent = tff.federated_broadcast(start), (state.distributor, state.distributor)
        round_num, hparams = map(tff.federated_broadcast, (work.round, work.hparams))
        out = tff.federated_map(client_update, (start, round_num, hparams, client_data))
        received = aggregation.next(state.aggregator, out.update, out.verdict)
        sums = tff.federated_sum(tff.federated_zip((out.verdict.weight, out.statistics, out.tally)))
        state, metrics = tff.federated_map(
            conclude, (state, sent, received, sums, measurements.collect(out.report))
        )
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    state_type = initialize.type_signature.result.member

    @tff.tensorflow.computation(state_type)
    def get_hparams(state: State) -> collections.OrderedDict:
        finalizer = server_optimizer.get_hparams(state.finalizer)
        return collections.OrderedDict(
            client_work=state.client_work["hparams"], finalizer=finalizer
        )

    @tff.tensorflow.computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: State, hparams: Any) -> State:
        return state._replace(
            client_work=collections.OrderedDict(state.client_work, hparams=hparams["client_work"]),
            finalizer=server_optimizer.set_hparams(state.finalizer, hparams["finalizer"]),
        )

    @tff.tensorflow.computation(state_type)
    def get_model_weights(state: State) -> ModelWeights:
        return state.global_model_weights

    @tff.tensorflow.computation(state_type, model.weights_type)
    def set_model_weights(state: State, model_weights: ModelWeights) -> State:
        return state._replace(global_model_weights=model_weights)

    return tff.learning.templates.LearningProcess(
        initialize,
        next_round,
        get_model_weights,
        set_model_weights,
        get_hparams_fn=get_hparams,
        set_hparams_fn=set_hparams,
    )
