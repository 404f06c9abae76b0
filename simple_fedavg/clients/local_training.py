"""One client's local training: a `tff.sequence_reduce` over a step that has no variables."""

import dataclasses
from typing import Any, NamedTuple

from fed_core import optimizers, seeds, validity, weights
from fed_core.imports import tf, tff
from simple_fedavg.clients.rule import ClientRule, LocalResult, report_bytes
from simple_fedavg.coordinates import Coordinates
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel, Tally
from simple_fedavg.keras_model.shared_weights import SharedWeights


@dataclasses.dataclass(frozen=True)
class ClientSettings:
    """How a client trains; `build_fed_avg` describes the fields."""

    optimizer: tff.learning.optimizers.Optimizer
    rule: ClientRule
    by_examples: bool
    proximal_strength: float
    weight_decay: float
    clip_norm: float | None
    seed: int | None


class Instructions(NamedTuple):
    """What every client receives beside the model."""

    round: Any
    hparams: Any
    message: Any  # From `ClientRule.message`.
    block_share: Any = ()  # The active block's share of the rows, if BatchNorm pools the blocks.


class ClientSummary(NamedTuple):
    """What the round's metrics show of a client, valid or not."""

    examples: Any
    loss: Any
    valid: Any


class ClientSums(NamedTuple):
    """What is added up over the clients beside their updates."""

    weight: Any
    statistics: Any  # In float64, times the weight.
    tally: Tally
    report: Any  # From `ClientRule.receive`.


class ClientOutput(NamedTuple):
    """What a client has after training. If it is not valid, its update and sums are zeros."""

    update: Any  # Its shared trainable weights before training minus after, as the rule sends it.
    verdict: validity.Verdict
    sums: ClientSums
    summary: ClientSummary
    state: Any  # What the `ClientRule` keeps for the client.
    local: Any  # Its trained weights of the layers that are not shared.


class _Probe(NamedTuple):
    """A scalar that the optimizer trains on a constant gradient, to measure `step_sum`."""

    optimizer: Any
    position: Any


class _Progress(NamedTuple):
    current: ModelWeights
    optimizer: Any
    tally: Tally
    seed: Any
    anchor: Any  # The weights that FedProx pulls towards.
    key: Any  # A checksum of the batches so far, if the aggregator needs one.
    loss_scale: Any
    correction: Any  # What the rule adds to each gradient.
    shift: Any  # Under plain SGD, that correction as an addition to the weights instead.
    probe: Any  # A `_Probe`, if the rule needs one.


class LocalTraining:
    """Trains each client on its own batches, from the weights that it received.

    Attributes:
        rule: The algorithm's `ClientRule`.
        assigned: The indices of the non-trainable weights that training changes, such as
            BatchNorm's statistics.
        statistics: The shared ones of those, by their index among the shared non-trainable weights.
        client_specs: The specs of what each client keeps between rounds.
        report_bytes: The size of the rule's report.
        uplink_bytes: What a valid client sends beside its update.
    """

    def __init__(
        self,
        model: PureModel,
        settings: ClientSettings,
        aggregator: validity.ScreeningFactory,
        shared: SharedWeights,
        coordinates: Coordinates | None = None,
    ) -> None:
        self._model, self._settings, self._aggregator = model, settings, aggregator
        self._shared, self._coordinates = shared, coordinates or Coordinates(shared)
        self._train, self.assigned = model.trace(training=True)
        indices = ModelWeights((), range(len(model.weight_specs.non_trainable)))
        travelling = enumerate(shared.of(indices).non_trainable)
        self.statistics = [place for place, index in travelling if index in self.assigned]
        others = shared.weight_specs.non_trainable
        self.rule = settings.rule
        self.client_specs = self.rule.client_specs(shared.weight_specs.trainable)
        statistics_bytes = weights.num_bytes([others[i] for i in self.statistics])
        self.report_bytes = report_bytes(self.rule, shared.weight_specs.trainable)
        self.uplink_bytes = statistics_bytes + self.report_bytes

    def first_hparams(self) -> Any:
        """Returns the hyperparameters that the client optimizer was built with."""
        optimizer = self._settings.optimizer
        return optimizer.get_hparams(optimizer.initialize(self._model.weight_specs.trainable))

    def run(self, start: Any, instructions: tff.Value, kept: tff.Value, data: tff.Value) -> Any:
        """Returns each client's `ClientOutput`. All the arguments are at the clients."""
        model = self._model
        given = model.weights_type, instructions.type_signature.member, kept.type_signature.member
        begin = tff.tensorflow.computation(self._begin, *given)
        progress = begin.type_signature.result
        step = tff.tensorflow.computation(self._step, progress, model.batch_type)
        finish = tff.tensorflow.computation(self._finish, *given, progress)

        @tff.federated_computation(*given, tff.SequenceType(model.batch_type))
        def client_update(start: Any, instructions: Any, kept: Any, data: Any) -> Any:
            end = tff.sequence_reduce(data, begin(start, instructions, kept), step)
            return finish(start, instructions, kept, end)

        return tff.federated_map(client_update, (start, instructions, kept, data))

    def _begin(self, start: ModelWeights, instructions: Instructions, kept: Any) -> _Progress:
        model, settings = self._model, self._settings

        def first_state(specs: Any) -> Any:
            optimizer = settings.optimizer
            return optimizer.set_hparams(optimizer.initialize(specs), instructions.hparams)

        probe: Any = ()
        if self.rule.uses_step_sum:
            probe = _Probe(first_state(tf.TensorSpec([])), tf.zeros([]))
        correction, shift = self.rule.correction(instructions.message, kept), ()
        if correction and optimizers.is_plain_sgd(settings.optimizer):
            # It moves the weights alike in every step, which saves a pass over each gradient.
            rate = instructions.hparams["learning_rate"]
            correction, shift = (), weights.scale(correction, -rate)
        return _Progress(
            current=start,
            optimizer=first_state(model.weight_specs.trainable),
            tally=model.first_tally(start, instructions.block_share),
            seed=seeds.derive(settings.seed, "client_update", instructions.round),
            anchor=self._shared.trainable(start.trainable) if settings.proximal_strength else (),
            key=tf.constant(0, tf.int64) if self._aggregator.uses_keys else (),
            loss_scale=model.loss_scale(),
            correction=correction,
            shift=shift,
            probe=probe,
        )

    def _step(self, progress: _Progress, batch: Any) -> _Progress:
        settings, shared = self._settings, self._shared
        trainable, others = progress.current.trainable, list(progress.current.non_trainable)
        # The seed depends on the data and not on the weights, whose rounding differs by back end.
        checksum = seeds.checksum(progress.tally.examples, batch)
        seed = progress.seed + checksum
        (tally, gradients, statistics), loss_scale = self._train(
            progress.current, progress.tally, batch, seed, progress.loss_scale
        )
        if settings.proximal_strength:
            pull = weights.subtract(shared.trainable(trainable), progress.anchor)
            gradients = shared.added(gradients, weights.scale(pull, settings.proximal_strength))
        if settings.weight_decay:
            gradients = weights.add(gradients, weights.scale(trainable, settings.weight_decay))
        if progress.correction:
            gradients = shared.added(gradients, progress.correction)
        state, trainable = settings.optimizer.next(progress.optimizer, trainable, gradients)
        if progress.shift:
            trainable = shared.added(trainable, progress.shift)
        for index, value in zip(self.assigned, statistics):
            others[index] = value
        return progress._replace(
            current=ModelWeights(self._model.constrained(trainable, seed + 1), tuple(others)),
            optimizer=state,
            tally=tally,
            key=progress.key + checksum if self._aggregator.uses_keys else (),
            loss_scale=loss_scale,
            probe=progress.probe and self._step_probe(progress.probe),
        )

    def _step_probe(self, probe: _Probe) -> _Probe:
        gradient = self._settings.proximal_strength * probe.position - 1
        return _Probe(*self._settings.optimizer.next(probe.optimizer, probe.position, gradient))

    def _clipped(self, update: Any, norm: tf.Tensor) -> tuple[Any, tf.Tensor]:
        if (most := self._settings.clip_norm) is None:
            return update, norm
        factor = most / tf.maximum(norm, most)
        return weights.scale(update, factor), norm * factor

    def _finish(
        self, start: ModelWeights, instructions: Instructions, kept: Any, end: _Progress
    ) -> ClientOutput:
        settings, (last, others) = self._settings, self._shared.of(end.current)
        update = weights.subtract(self._shared.trainable(start.trainable), last)
        statistics = tuple(tf.cast(others[i], tf.float64) for i in self.statistics)
        examples, (update, norm) = end.tally.examples, self._clipped(update, weights.norm(update))
        weight = tf.cast(examples if settings.by_examples else tf.minimum(examples, 1), tf.float32)
        result = LocalResult(update, weight, end.probe and end.probe.position)
        outcome = self.rule.finish(result, instructions.message, kept)
        upload = self._coordinates.upload(outcome.update)
        if upload is not update:
            norm = weights.norm(upload)
        if upload is not outcome.update:  # A projection keeps the norm only on average.
            upload, norm = self._clipped(upload, norm)
        trained = tf.math.is_finite(end.tally.loss + sum(map(tf.reduce_sum, statistics)))
        # The server could compute this from the upload, which is all that it is given.
        received = self.rule.receive(outcome.update, outcome.report, weight)
        if tf.nest.flatten(received):
            trained &= validity.summable(received)
        key = end.key if self._aggregator.uses_keys else tf.constant(0, tf.int64)
        verdict = self._aggregator.judge(upload, tf.where(trained, weight, 0), key, norm)
        statistics = weights.scale(statistics, verdict.weight)
        sums = ClientSums(verdict.weight, statistics, end.tally, received)
        sent = upload, sums
        (update, sums), state = tf.cond(
            verdict.valid, lambda: (sent, outcome.state), lambda: (weights.zeros_like(sent), kept)
        )
        loss = tf.cast(end.tally.loss / tf.cast(examples, tf.float64), tf.float32)
        summary = ClientSummary(examples, loss, verdict.valid)
        return ClientOutput(update, verdict, sums, summary, state, self._shared.local(end.current))
