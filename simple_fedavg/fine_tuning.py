"""Fine-tuning: each client trains the model that it was given a little more, and keeps it."""

from collections.abc import Callable, Iterable, Iterator

from fed_core import optimizers, seeds
from fed_core.checks import check_positive
from fed_core.imports import keras, tf, tff
from fed_core.weights import Nest
from simple_fedavg.argument_types import Batches, Loss
from simple_fedavg.clients import personal
from simple_fedavg.clients.local_training import Instructions
from simple_fedavg.clients.own_training import OwnTraining
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel


def build_fine_tuning(
    model_fn: Callable[[], keras.Model],
    loss: Loss,
    input_spec: Nest,
    *,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    weight_decay: float = 0.0,
    seed: int | None = None,
) -> Callable[[Iterable[ModelWeights], Iterable[Batches]], Iterator[ModelWeights]]:
    """Returns a fine-tuning function: (each client's weights, its data) -> its new weights.

    The arguments are those of `build_fed_avg`. A client takes a step on each of its batches, and
    sends nothing. One that is empty, or whose training is not finite, keeps the weights given.
    Clients train a group at a time, as the result is read.
    """
    optimizer = optimizers.or_sgd("client_optimizer", client_optimizer, 0.01)
    weight_decay = check_positive("weight_decay", weight_decay, or_zero=True)
    model = PureModel(model_fn, loss, input_spec, None, seeds.check(seed))
    training = OwnTraining(model, optimizer, 0.0, weight_decay, seed)

    @tff.tensorflow.computation
    def instruct() -> Instructions:
        return Instructions(tf.constant(-1, tf.int64), training.first_hparams(), ())

    @tff.tensorflow.computation(model.weights_type)
    def as_own(start: ModelWeights) -> personal.Own:
        return personal.Own(start, tf.constant(1))

    @tff.federated_computation(
        tff.FederatedType(model.weights_type, tff.CLIENTS),
        tff.FederatedType(tff.SequenceType(model.batch_type), tff.CLIENTS),
    )
    def tune_group(start: tff.Value, client_data: tff.Value) -> tff.Value:
        instructions = tff.federated_broadcast(tff.federated_eval(instruct, tff.SERVER))
        return training.run(start, instructions, tff.federated_map(as_own, start), client_data)

    def tune(
        models: Iterable[ModelWeights], client_data: Iterable[Batches]
    ) -> Iterator[ModelWeights]:
        for group in personal.in_groups(model, models, client_data):
            yield from (own.weights for own in tune_group(*group))

    return tune
