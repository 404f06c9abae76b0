"""One client's part of a round: a `sequence_reduce` over a pure training step."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fed_core import seeds, weights
from fed_core.imports import tf, tff
from simple_fedavg.pure_model import ModelWeights, PureModel, Tally


@dataclasses.dataclass(frozen=True)
class ClientSettings:
    """How a client trains; `build_fed_avg` describes the fields."""

    optimizer: tff.learning.optimizers.Optimizer
    by_examples: bool
    proximal_strength: float
    weight_decay: float
    clip_norm: float | None
    seed: int | None


class ClientOutput(NamedTuple):
    """What a client has after training. If it is not valid, the first four are zeros."""

    update: Any  # Its first trainable weights minus its last.
    weight: Any
    statistics: Any  # In float64, times the weight.
    tally: Tally
    report: Any  # Its examples, its loss and whether it is valid.


class _Progress(NamedTuple):
    current: ModelWeights
    optimizer: Any
    tally: Tally
    seed: Any
    anchor: Any  # The weights that FedProx pulls towards.


def build_client_update(
    model: PureModel, settings: ClientSettings, hparams_type: tff.Type
) -> tuple[tff.Computation, list[int]]:
    """Returns (weights, round, hparams, data) -> ClientOutput, and the statistics' indices."""
    train, assigned = model.trace(training=True)
    optimizer = settings.optimizer
    round_type = tff.TensorType(np.int64)

    @tff.tensorflow.computation(model.weights_type, round_type, hparams_type)
    def begin(start: ModelWeights, round_num: tf.Tensor, hparams: Any) -> _Progress:
        state = optimizer.set_hparams(optimizer.initialize(model.weight_specs.trainable), hparams)
        seed = seeds.derive(settings.seed, "client_update", round_num)
        anchor = start.trainable if settings.proximal_strength else ()
        return _Progress(start, state, model.empty_tally(), seed, anchor)

    progress_type = begin.type_signature.result

    @tff.tensorflow.computation(progress_type, model.batch_type)
    def step(progress: _Progress, batch: Any) -> _Progress:
        trainable, others = progress.current.trainable, list(progress.current.non_trainable)
        seed = seeds.fold_in(progress.seed, progress.tally.examples, batch)
        tally, gradients, statistics = train(progress.current, progress.tally, batch, seed)
        if settings.proximal_strength:
            pull = weights.subtract(trainable, progress.anchor)
            gradients = weights.add(gradients, weights.scale(pull, settings.proximal_strength))
        if settings.weight_decay:
            gradients = weights.add(gradients, weights.scale(trainable, settings.weight_decay))
        state, trainable = optimizer.next(progress.optimizer, trainable, gradients)
        for index, value in zip(assigned, statistics):
            others[index] = value
        current = ModelWeights(model.constrained(trainable), tuple(others))
        return progress._replace(current=current, optimizer=state, tally=tally)

    @tff.tensorflow.computation(model.weights_type, progress_type)
    def finish(start: ModelWeights, end: _Progress) -> ClientOutput:
        update = weights.subtract(start.trainable, end.current.trainable)
        statistics = tuple(tf.cast(end.current.non_trainable[i], tf.float64) for i in assigned)
        examples, norm = end.tally.examples, weights.norm(update)
        everything = norm + end.tally.loss + sum(map(tf.reduce_sum, statistics))
        valid = (examples > 0) & tf.math.is_finite(everything)
        if settings.clip_norm is not None:
            update = weights.scale(
                update, settings.clip_norm / tf.maximum(norm, settings.clip_norm)
            )
        weight = tf.cast(examples if settings.by_examples else 1, tf.float32)
        sent = (update, weight, weights.scale(statistics, weight), end.tally)
        sent = tf.cond(valid, lambda: sent, lambda: weights.zeros_like(sent))
        loss = tf.cast(end.tally.loss / tf.cast(examples, tf.float64), tf.float32)
        return ClientOutput(*sent, report=(examples, loss, valid))

    data_type = tff.SequenceType(model.batch_type)

    @tff.federated_computation(model.weights_type, round_type, hparams_type, data_type)
    def client_update(start: Any, round_num: Any, hparams: Any, data: Any) -> Any:
        return finish(start, tff.sequence_reduce(data, begin(start, round_num, hparams), step))

    return client_update, assigned
