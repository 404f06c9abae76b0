"""One client's part of a round: a `sequence_reduce` over a pure training step."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fed_core import seeds, validity, weights
from fed_core.imports import tf, tff
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel, Tally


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
    """What a client has after training. If it is not valid, all but the report is zeros."""

    update: Any  # Its first trainable weights minus its last.
    verdict: validity.Verdict
    statistics: Any  # In float64, times the weight.
    tally: Tally
    report: Any  # Its examples, its loss and whether it is valid.


class _Progress(NamedTuple):
    current: ModelWeights
    optimizer: Any
    tally: Tally
    seed: Any
    anchor: Any  # The weights that FedProx pulls towards.
    key: Any  # A checksum of the batches so far, if the aggregator needs one.
    loss_scale: Any


def build_client_update(
    model: PureModel,
    settings: ClientSettings,
    aggregator: validity.ScreeningFactory,
    hparams_type: tff.Type,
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
        key = tf.constant(0, tf.int64) if aggregator.uses_keys else ()
        return _Progress(start, state, model.empty_tally(), seed, anchor, key, model.loss_scale())

    progress_type = begin.type_signature.result

    @tff.tensorflow.computation(progress_type, model.batch_type)
    def step(progress: _Progress, batch: Any) -> _Progress:
        trainable, others = progress.current.trainable, list(progress.current.non_trainable)
        # Draws are keyed by the data, whose bits no rounding can change, and not by the weights.
        checksum = seeds.checksum(progress.tally.examples, batch)
        seed = progress.seed + checksum
        (tally, gradients, statistics), loss_scale = train(
            progress.current, progress.tally, batch, seed, progress.loss_scale
        )
        if settings.proximal_strength:
            pull = weights.subtract(trainable, progress.anchor)
            gradients = weights.add(gradients, weights.scale(pull, settings.proximal_strength))
        if settings.weight_decay:
            gradients = weights.add(gradients, weights.scale(trainable, settings.weight_decay))
        state, trainable = optimizer.next(progress.optimizer, trainable, gradients)
        for index, value in zip(assigned, statistics):
            others[index] = value
        return progress._replace(
            current=ModelWeights(model.constrained(trainable, seed + 1), tuple(others)),
            optimizer=state,
            tally=tally,
            key=progress.key + checksum if aggregator.uses_keys else (),
            loss_scale=loss_scale,
        )

    @tff.tensorflow.computation(model.weights_type, progress_type)
    def finish(start: ModelWeights, end: _Progress) -> ClientOutput:
        update = weights.subtract(start.trainable, end.current.trainable)
        statistics = tuple(tf.cast(end.current.non_trainable[i], tf.float64) for i in assigned)
        examples, norm = end.tally.examples, weights.norm(update)
        if settings.clip_norm is not None:
            factor = settings.clip_norm / tf.maximum(norm, settings.clip_norm)
            update, norm = weights.scale(update, factor), norm * factor
        trained = tf.math.is_finite(end.tally.loss + sum(map(tf.reduce_sum, statistics)))
        weight = tf.where(trained, examples if settings.by_examples else tf.minimum(examples, 1), 0)
        key = end.key if aggregator.uses_keys else tf.constant(0, tf.int64)
        verdict = aggregator.judge(update, weight, key, norm)
        sent = update, weights.scale(statistics, verdict.weight), end.tally
        update, statistics, tally = validity.zero_unless(verdict.valid, sent)
        loss = tf.cast(end.tally.loss / tf.cast(examples, tf.float64), tf.float32)
        return ClientOutput(update, verdict, statistics, tally, (examples, loss, verdict.valid))

    data_type = tff.SequenceType(model.batch_type)

    @tff.federated_computation(model.weights_type, round_type, hparams_type, data_type)
    def client_update(start: Any, round_num: Any, hparams: Any, data: Any) -> Any:
        return finish(start, tff.sequence_reduce(data, begin(start, round_num, hparams), step))

    return client_update, assigned
