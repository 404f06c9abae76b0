"""One client's local training: a `tff.sequence_reduce` over a step that has no variables."""

import dataclasses
from typing import NamedTuple

from fed_core import optimizers, seeds, validity, weights
from fed_core.imports import tf, tff
from fed_core.weights import Nest, Weights
from simple_fedavg.clients.rule import Chain, LocalResult, Step, overrides, report_bytes
from simple_fedavg.coordinates import Coordinates
from simple_fedavg.keras_model.pure_model import ModelWeights, PureModel, Tally
from simple_fedavg.keras_model.shared_weights import SharedWeights


@dataclasses.dataclass(frozen=True)
class ClientSettings:
    """How a client trains; `build_fed_avg` describes the fields."""

    optimizer: tff.learning.optimizers.Optimizer
    rules: Chain
    by_examples: bool
    weight_decay: float
    clip_norm: float | None
    seed: int | None


class Instructions(NamedTuple):
    """What every client receives beside the model."""

    round: tf.Tensor
    hparams: Nest
    message: Nest  # From `ClientRule.message`.
    block_share: Nest = ()  # The active block's share of the rows, if BatchNorm pools the blocks.


class ClientSummary(NamedTuple):
    """What the round's metrics show of a client, valid or not."""

    examples: tf.Tensor
    loss: tf.Tensor
    valid: tf.Tensor


class ClientSums(NamedTuple):
    """What is added up over the clients beside their updates."""

    weight: tf.Tensor
    statistics: Weights  # In float64, times the weight.
    tally: Tally
    report: Nest  # From `ClientRule.receive`.


class ClientOutput(NamedTuple):
    """What a client has after training. If it is not valid, its update and sums are zeros."""

    update: Weights  # Its shared trainable weights before training minus after, as they are sent.
    verdict: validity.Verdict
    sums: ClientSums
    summary: ClientSummary
    state: Nest  # What it keeps for the `ClientRule`.
    local: ModelWeights  # Its trained weights of the layers that are not shared.


class _WithOptimizer(NamedTuple):
    """A client's state under a rule that `keeps_optimizer`."""

    rule: Nest
    optimizer: Nest
    has_trained: tf.Tensor


class _Probe(NamedTuple):
    """A scalar that the optimizer trains on a constant gradient, to measure `step_sum`."""

    optimizer: Nest
    position: tf.Tensor


class Progress(NamedTuple):
    """What one local step passes to the next. A part that this round does not need is `()`."""

    current: ModelWeights
    optimizer: Nest
    tally: Tally
    seed: tf.Tensor
    start: Weights  # The shared trainable weights as they were received, for a rule's `direction`.
    memory: Nest  # The message and the client's state, likewise.
    key: tf.Tensor  # A checksum of the batches so far, for the aggregator's draws.
    loss_scale: Nest
    correction: Weights  # What the rule adds to each gradient.
    shift: Weights  # Under plain SGD, that correction as an addition to the weights instead.
    probe: Nest  # A `_Probe`.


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
        self.rule, self._steering = settings.rules
        self.client_specs = self.rule.client_specs(shared.weight_specs.trainable)
        if self.rule.keeps_optimizer:
            state = settings.optimizer.initialize(model.weight_specs.trainable)
            specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, weights.copy(state))
            self.client_specs = _WithOptimizer(self.client_specs, specs, tf.TensorSpec([], tf.bool))
        statistics_bytes = weights.num_bytes([others[i] for i in self.statistics])
        self.report_bytes = report_bytes(self.rule, shared.weight_specs.trainable)
        self.uplink_bytes = statistics_bytes + self.report_bytes

    def first_hparams(self) -> Nest:
        """Returns the hyperparameters that the client optimizer was built with."""
        optimizer = self._settings.optimizer
        return optimizer.get_hparams(optimizer.initialize(self._model.weight_specs.trainable))

    def run(
        self, start: tff.Value, instructions: tff.Value, kept: tff.Value, data: tff.Value
    ) -> tff.Value:
        """Returns each client's `ClientOutput`. All the arguments are at the clients."""
        model = self._model
        given = model.weights_type, instructions.type_signature.member, kept.type_signature.member
        begin = tff.tensorflow.computation(self._begin, *given)
        progress = begin.type_signature.result
        step = tff.tensorflow.computation(self._step, progress, model.batch_type)
        finish = tff.tensorflow.computation(self._finish, *given, progress)

        @tff.federated_computation(*given, tff.SequenceType(model.batch_type))
        def client_update(
            start: tff.Value, instructions: tff.Value, kept: tff.Value, data: tff.Value
        ) -> tff.Value:
            end = tff.sequence_reduce(data, begin(start, instructions, kept), step)
            return finish(start, instructions, kept, end)

        return tff.federated_map(client_update, (start, instructions, kept, data))

    def after_upload(self, trained: tff.Value, decoded: tff.Value | None) -> tff.Value:
        """Returns what each client keeps, once it knows what the server `decoded`."""
        if not overrides(self.rule, "after_upload"):
            return trained.state

        @tff.tensorflow.computation
        def remember(state: Nest, sent: Weights, verdict: validity.Verdict) -> Nest:
            after = self.rule.after_upload(tuple(sent), self._of_rule(state))
            after = state._replace(rule=after) if self.rule.keeps_optimizer else after
            return tf.cond(verdict.valid, lambda: after, lambda: state)

        return tff.federated_map(remember, (trained.state, decoded, trained.verdict))

    def _of_rule(self, kept: Nest) -> Nest:
        return kept.rule if self.rule.keeps_optimizer else kept

    def _begin(self, start: ModelWeights, instructions: Instructions, kept: Nest) -> Progress:
        model, settings, optimizer = self._model, self._settings, self._settings.optimizer
        state, first = self._of_rule(kept), optimizer.initialize(model.weight_specs.trainable)
        if self.rule.keeps_optimizer:
            fresh = weights.copy(first)
            first = tf.cond(kept.has_trained, lambda: kept.optimizer, lambda: fresh)
        probe: Nest = ()
        if self.rule.uses_step_sum:
            scalar = optimizer.initialize(tf.TensorSpec([]))
            probe = _Probe(optimizer.set_hparams(scalar, instructions.hparams), tf.zeros([]))
        correction, shift = self.rule.correction(instructions.message, state), ()
        if correction and optimizers.is_plain_sgd(optimizer):
            # It moves the weights alike in every step, which saves a pass over each gradient.
            rate = instructions.hparams["learning_rate"]
            correction, shift = (), weights.scale(correction, -rate)
        return Progress(
            current=start,
            optimizer=optimizer.set_hparams(first, instructions.hparams),
            tally=model.first_tally(start, instructions.block_share),
            seed=seeds.derive(settings.seed, "client_update", instructions.round),
            start=self._shared.trainable(start.trainable) if self._steering else (),
            memory=(instructions.message, state) if overrides(self.rule, "direction") else (),
            key=tf.constant(0, tf.int64) if self._aggregator.uses_keys else (),
            loss_scale=model.loss_scale(),
            correction=correction,
            shift=shift,
            probe=probe,
        )

    def _step(self, progress: Progress, batch: Nest) -> Progress:
        settings, shared, current = self._settings, self._shared, progress.current
        trainable, others = current.trainable, list(current.non_trainable)
        # The seed depends on the data and not on the weights, whose rounding differs by back end.
        checksum = seeds.checksum(progress.tally.examples, batch)
        seed = progress.seed + checksum
        inputs = progress.tally, batch, seed, progress.loss_scale
        (tally, gradients, statistics), loss_scale = self._train(current, *inputs)
        if self._steering:
            step = Step(
                shared.trainable(trainable),
                progress.start,
                shared.trainable(gradients),
                lambda point: self._gradient_at(self._with_shared(current, point), *inputs),
            )
            direction = self._direction(step, progress.memory)
            gradients = self._with_shared(
                current._replace(trainable=gradients), direction
            ).trainable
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

    def _direction(self, step: Step, memory: Nest) -> Weights:
        """Passes a step's gradient through the rules. Only the main one has a memory."""
        for rule in self._steering:
            message, state = memory if rule is self.rule else ((), ())
            direction = rule.direction(step._replace(message=message, state=state))
            step = step._replace(gradient=tuple(direction))
        return step.gradient

    def _gradient_at(self, point: ModelWeights, *inputs: Nest) -> Weights:
        return self._shared.trainable(self._train(point, *inputs)[0].gradients)

    def _with_shared(self, whole: ModelWeights, trainable: Weights) -> ModelWeights:
        own = self._shared.of(whole)._replace(trainable=tuple(trainable))
        return self._shared.joined(own, self._shared.local(whole))

    def _step_probe(self, probe: _Probe) -> _Probe:
        rule, specs, constant = self.rule, (tf.TensorSpec([]),), (tf.constant(-1.0),)
        server, client = weights.zeros_like((rule.server_specs(specs), rule.client_specs(specs)))
        step = Step((probe.position,), (tf.zeros([]),), constant, lambda _: constant)
        [gradient] = self._direction(step, (rule.message(server), client))
        return _Probe(*self._settings.optimizer.next(probe.optimizer, probe.position, gradient))

    def _clipped(self, update: Weights, norm: tf.Tensor) -> tuple[Weights, tf.Tensor]:
        if (most := self._settings.clip_norm) is None:
            return update, norm
        factor = most / tf.maximum(norm, most)
        return weights.scale(update, factor), norm * factor

    def _finish(
        self, start: ModelWeights, instructions: Instructions, kept: Nest, end: Progress
    ) -> ClientOutput:
        settings, (last, others) = self._settings, self._shared.of(end.current)
        update = weights.subtract(self._shared.trainable(start.trainable), last)
        statistics = tuple(tf.cast(others[i], tf.float64) for i in self.statistics)
        examples, (update, norm) = end.tally.examples, self._clipped(update, weights.norm(update))
        weight = tf.cast(examples if settings.by_examples else tf.minimum(examples, 1), tf.float32)
        result = LocalResult(update, weight, end.probe and end.probe.position)
        outcome = self.rule.finish(result, instructions.message, self._of_rule(kept))
        if self.rule.keeps_optimizer:
            outcome = outcome._replace(
                state=_WithOptimizer(outcome.state, end.optimizer, tf.constant(True))
            )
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
