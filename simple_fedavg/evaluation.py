"""Federated evaluation: scores pooled by example, and for each client."""

import collections
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from fed_core import collector, measurements
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from fed_core.weights import Nest
from simple_fedavg.argument_types import Batches, Loss, MetricsFn
from simple_fedavg.clients import personal
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel


@collector.paused()
def build_fed_eval(
    model_fn: Callable[[], keras.Model],
    loss: Loss,
    input_spec: Nest,
    *,
    metrics_fn: MetricsFn | None = None,
) -> tff.Computation:
    """Returns a federated evaluation: the computation (model weights, clients' data) -> scores.

    The arguments are those of `build_fed_avg`. The scores are a dict with two entries. `pooled` has
    `loss`, `num_examples` and each metric by its name, over all examples. `clients` has a vector
    for each of those, in the order of the clients. An empty client's loss is NaN.
    """
    model = PureModel(model_fn, loss, input_spec, metrics_fn, seed=0)
    evaluate_group, score = _of_group(model, tff.SERVER)

    @tff.federated_computation(*evaluate_group.type_signature.parameter)
    def evaluate(model_weights: tff.Value, client_data: tff.Value) -> tff.Value:
        total, clients = evaluate_group(model_weights, client_data)
        pooled = tff.federated_map(score, total)
        return tff.federated_zip(collections.OrderedDict(pooled=pooled, clients=clients))

    return evaluate


@collector.paused()
def build_personal_eval(
    model_fn: Callable[[], keras.Model],
    loss: Loss,
    input_spec: Nest,
    *,
    metrics_fn: MetricsFn | None = None,
) -> Callable[[Iterable[ModelWeights], Iterable[Batches]], Mapping[str, Nest]]:
    """Returns an evaluation of personal models: (each client's weights, its data) -> scores.

    The arguments and the scores are those of `build_fed_eval`; `pooled` is over the predictions of
    all the models together. Clients are taken a group at a time, so their models need not all fit
    in memory.
    """
    model = PureModel(model_fn, loss, input_spec, metrics_fn, seed=0)
    evaluate_group, score = _of_group(model, tff.CLIENTS)

    def evaluate(
        models: Iterable[ModelWeights], client_data: Iterable[Batches]
    ) -> Mapping[str, Nest]:
        groups = personal.in_groups(model, models, client_data)
        return _joined((evaluate_group(*group) for group in groups), score)

    return evaluate


@collector.paused()
def build_streamed_eval(
    model_fn: Callable[[], keras.Model],
    loss: Loss,
    input_spec: Nest,
    *,
    metrics_fn: MetricsFn | None = None,
) -> Callable[[ModelWeights, Iterable[Batches]], Mapping[str, Nest]]:
    """Returns an evaluation like `build_fed_eval`'s that takes an iterator of clients' data.

    Clients are taken a group at a time, so their data need not all fit in memory.
    """
    model = PureModel(model_fn, loss, input_spec, metrics_fn, seed=0)
    evaluate_group, score = _of_group(model, tff.SERVER)

    def evaluate(weights: ModelWeights, client_data: Iterable[Batches]) -> Mapping[str, Nest]:
        groups = personal.data_groups(client_data)
        return _joined((evaluate_group(weights, group) for group in groups), score)

    return evaluate


def _of_group(model: PureModel, placement: Nest) -> tuple[tff.Computation, tff.Computation]:
    """Returns (weights, clients' data) -> (their summed tally, their scores), and tally -> scores.

    The weights are one model's at `tff.SERVER`, or each client's own at `tff.CLIENTS`.
    """
    client_tally, score = _trace(model)

    @tff.federated_computation(
        tff.FederatedType(model.weights_type, placement),
        tff.FederatedType(tff.SequenceType(model.batch_type), tff.CLIENTS),
    )
    def evaluate_group(weights: tff.Value, client_data: tff.Value) -> Nest:
        own = tff.federated_broadcast(weights) if placement is tff.SERVER else weights
        tallies = tff.federated_map(client_tally, (own, client_data))
        return tff.federated_sum(tallies), _by_client(score, tallies)

    return evaluate_group, score


def _joined(groups: Iterable[Batches], score: tff.Computation) -> Mapping[str, Nest]:
    """Returns the scores of all the clients, from each group's tally and its clients' scores."""
    total, scores = None, []
    for tally, own in groups:
        total = tally if total is None else tf.nest.map_structure(np.add, total, tally)
        scores.append(own)
    if total is None:
        raise UserError("There is no client to score: give at least one model and its data.")
    clients = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *scores)
    return collections.OrderedDict(pooled=score(total), clients=clients)


def _by_client(score: tff.Computation, tallies: tff.Value) -> tff.Value:
    """Collects each client's scores, except the confusion matrix, which may be large."""
    scores = tff.federated_map(score, tallies)
    if "confusion" in (names := tff.structure.name_list(score.type_signature.result)):
        kept = ((name, scores[name]) for name in names if name != "confusion")
        scores = tff.federated_zip(collections.OrderedDict(kept))
    return measurements.collect(scores)


def _trace(model: PureModel) -> tuple[tff.Computation, tff.Computation]:
    """Returns the computations (weights, one client's data) -> tally, and tally -> scores."""
    test, _ = model.trace(training=False)
    scores = model.trace_scores()
    begin = tff.tensorflow.computation(lambda w: (w, model.empty_tally()), model.weights_type)

    @tff.tensorflow.computation(begin.type_signature.result, model.batch_type)
    def step(progress: Nest, batch: Nest) -> Nest:
        current, tally = progress
        seed = tf.stack([tally.examples, 0])  # For models that draw even in evaluation.
        return current, test(current, tally, batch, seed, ())[0].tally

    @tff.federated_computation(model.weights_type, tff.SequenceType(model.batch_type))
    def client_tally(current: tff.Value, data: tff.Value) -> tff.Value:
        return tff.sequence_reduce(data, begin(current), step)[1]

    score = tff.tensorflow.computation(lambda t: scores(t), begin.type_signature.result[1])
    return client_tally, score
