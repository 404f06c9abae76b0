"""Federated evaluation: scores pooled by example, and for each client."""

import collections
from collections.abc import Callable
from typing import Any

from fed_core import measurements
from fed_core.imports import tf, tff
from simple_fedavg.keras_model.pure_model import PureModel


def build_fed_eval(
    model_fn: Callable[[], tf.keras.Model],
    loss: Any,
    input_spec: Any,
    *,
    metrics_fn: Callable[[], Any] | None = None,
) -> tff.Computation:
    """Returns the computation (model weights, clients' data) -> scores, which holds one batch.

    The arguments are those of `build_fed_avg`. The scores are `pooled`, with `loss`,
    `num_examples` and each metric by its name, and `clients`, with a vector for each of those in
    the order given. An empty client's loss is NaN.
    """
    model = PureModel(model_fn, loss, input_spec, metrics_fn, seed=0)
    test, _ = model.trace(training=False)
    scores = model.trace_scores()
    begin = tff.tensorflow.computation(lambda w: (w, model.empty_tally()), model.weights_type)

    @tff.tensorflow.computation(begin.type_signature.result, model.batch_type)
    def step(progress: Any, batch: Any) -> Any:
        current, tally = progress
        seed = tf.stack([tally.examples, 0])  # For models that draw even in evaluation.
        return current, test(current, tally, batch, seed, ())[0].tally

    score = tff.tensorflow.computation(lambda t: scores(t), begin.type_signature.result[1])
    data_type = tff.SequenceType(model.batch_type)

    @tff.federated_computation(model.weights_type, data_type)
    def client_tally(current: tff.Value, data: tff.Value) -> tff.Value:
        return tff.sequence_reduce(data, begin(current), step)[1]

    @tff.federated_computation(
        tff.FederatedType(model.weights_type, tff.SERVER), tff.FederatedType(data_type, tff.CLIENTS)
    )
    def evaluate(model_weights: tff.Value, client_data: tff.Value) -> tff.Value:
        sent = tff.federated_broadcast(model_weights)
        tallies = tff.federated_map(client_tally, (sent, client_data))
        pooled = tff.federated_map(score, tff.federated_sum(tallies))
        clients = measurements.collect(tff.federated_map(score, tallies))
        return tff.federated_zip(collections.OrderedDict(pooled=pooled, clients=clients))

    return evaluate
