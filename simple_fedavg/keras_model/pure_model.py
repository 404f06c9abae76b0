"""A Keras model, its loss and its metrics, as functions of tensors that hold no variables."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tree

from fed_core import random_ops, weights
from fed_core.compat import keras_internals
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg.keras_model import (
    keras_loss,
    keras_setup,
    loss_scaling,
    pure_ops,
    stateless,
)

ModelWeights: TypeAlias = tff.learning.models.ModelWeights


class Tally(NamedTuple):
    """The sums over batches and clients from which the loss and the metrics are computed."""

    examples: Any
    loss: Any  # The batches' losses, each times its examples.
    metrics: Any  # The values of the metrics' variables.


class Pass(NamedTuple):
    """The result of one batch. In evaluation the last two are empty."""

    tally: Tally
    gradients: Any
    statistics: Any  # New values of the non-trainable weights that the model assigned, by index.


class PureModel:
    """Builds a Keras model once, and traces its passes as functions without variables.

    The arguments are those of `build_fed_avg`.

    Attributes:
        weight_specs, tally_specs: The `tf.TensorSpec`s of the weights and of a `Tally`.
        weights_type, batch_type: The TFF types of the weights and of one batch.
    """

    def __init__(
        self,
        model_fn: Callable[[], keras.Model],
        loss: Any,
        input_spec: Any,
        metrics_fn: Callable[[], Any] | None = None,
        seed: int | None = None,
    ) -> None:
        # tf.data orders a dict by its keys, and the native sequence_reduce assumes the type does.
        self._batch_spec = tree.traverse(_sorted_by_key, input_spec, top_down=False)
        features, labels = _split(self._batch_spec)
        self._model_fn, self._model = model_fn, keras_setup.build(model_fn, features, seed)
        self._loss = keras_loss.KerasLoss(self._model, loss)
        self._metrics = metrics_fn() if metrics_fn else []
        if not all(map(keras_internals.is_built, tf.nest.flatten(self._metrics))):
            keras_setup.call_to_build(
                self._model,
                lambda x, y: self._update_metrics(y, self._outputs(x, training=False)),
                features,
                labels,
            )
        self._metric_variables = [v for m in tf.nest.flatten(self._metrics) for v in m.variables]
        self._variables = ModelWeights(
            tuple(self._model.trainable_weights), tuple(self._model.non_trainable_weights)
        )
        self.weight_specs = tf.nest.map_structure(_spec, self._variables)
        self.tally_specs = Tally(
            tf.TensorSpec([], tf.int64),
            tf.TensorSpec([], tf.float64),
            tuple(map(_spec, self._metric_variables)),
        )
        self.weights_type = tff.types.tensorflow_to_type(self.weight_specs)
        self.batch_type = tff.types.tensorflow_to_type(self._batch_spec)

    @functools.cached_property
    def initial_weights(self) -> ModelWeights:
        """The model's initial weights, as arrays. An evaluation never needs this copy."""
        return tf.nest.map_structure(lambda v: v.numpy(), self._variables)

    def trace(
        self, *, training: bool, differentiate: Callable[..., tuple] = loss_scaling.gradients
    ) -> tuple[Callable[..., tuple[Pass, Any]], list[int]]:
        """Returns a pass over one batch, and the indices of the non-trainable weights it sets.

        The pass is (weights, tally, batch, seed, loss scale) -> (Pass, the next loss scale).
        Its gradients are `differentiate(tape, loss, trainable weights, loss scale)`.
        """
        keras_loss.check_step(self._model, training=training)
        scale_spec = tf.nest.map_structure(_spec, self.loss_scale()) if training else ()
        seed_spec = tf.TensorSpec(2, tf.int64)
        specs = self.weight_specs, self.tally_specs, self._batch_spec, seed_spec, scale_spec
        assigned: list[int] = []

        def traced(in_resources: bool) -> Callable[..., Pass]:
            def run(*args: Any) -> Pass:
                result = self._pass(
                    differentiate, *args, training=training, in_resources=in_resources
                )
                assigned[:] = result.statistics
                return result._replace(statistics=tuple(result.statistics.values()))

            return pure_ops.trace(run, specs)

        try:
            attempt = traced(in_resources=False)
        except stateless.NestedAssignmentError:
            attempt = traced(in_resources=True)
        statistics = tuple(self.weight_specs.non_trainable[i] for i in assigned)
        result_specs = Pass(self.tally_specs, self.weight_specs.trainable, statistics)

        def run_pass(*args: Any) -> tuple[Pass, Any]:
            at_scale = functools.partial(attempt, *args[:-1])
            return loss_scaling.until_finite(at_scale, args[-1], result_specs)

        return run_pass, assigned

    def weights_from(self, seed: int) -> ModelWeights:
        """Builds the model again with another seed, and returns its initial weights."""
        model = keras_setup.build(self._model_fn, _split(self._batch_spec)[0], seed)
        parts = model.trainable_weights, model.non_trainable_weights
        return ModelWeights(*(tuple(variable.numpy() for variable in part) for part in parts))

    @property
    def keras_model(self) -> keras.Model:
        """The Keras model, for its layers. Its variables keep the starting weights."""
        return self._model

    @property
    def losses(self) -> list[keras.losses.Loss]:
        """The outputs' losses."""
        return self._loss.losses

    def loss_scale(self) -> Any:
        """Returns the loss scale of a client's first step; `()` for a model that needs none."""
        return loss_scaling.first_scale(self._model)

    def trace_scores(self) -> Callable[[Tally], collections.OrderedDict]:
        """Returns the function from a tally to the loss, the examples and each metric."""

        def scores(tally: Tally) -> collections.OrderedDict:
            loss = tf.cast(tally.loss / tf.cast(tally.examples, tf.float64), tf.float32)
            result = collections.OrderedDict(loss=loss, num_examples=tally.examples)
            with stateless.Scope(self._metric_variables, tally.metrics):
                for metric in tf.nest.flatten(self._metrics):
                    if metric.name in result:
                        raise UserError(f"Two scores are called {metric.name!r}; rename one.")
                    result[metric.name] = metric.result()
            return result

        return pure_ops.trace(scores, [self.tally_specs])

    def constrained(self, trainable: Sequence[tf.Tensor], seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns the weights within their constraints, as Keras's optimizers leave them."""
        pairs = zip(self._variables.trainable, trainable)
        with random_ops.seeded(seed):
            return tuple(v.constraint(value) if v.constraint else value for v, value in pairs)

    def empty_tally(self) -> Tally:
        """Returns the tally of no batches."""
        return weights.zeros_like(self.tally_specs)

    def first_tally(self, start: ModelWeights, block_share: Any) -> Tally:
        """Returns the tally that a client's training begins with; `MixedNormModel` adds to it."""
        return self.empty_tally()

    def _pass(
        self,
        differentiate: Callable[..., tuple],
        current: ModelWeights,
        tally: Tally,
        batch: Any,
        seed: tf.Tensor,
        loss_scale: Any,
        *,
        training: bool,
        in_resources: bool,
    ) -> Pass:
        features, labels = _split(batch)
        others = [*self._variables.non_trainable, *self._metric_variables]
        with (
            keras_setup.adapted(self._model),
            pure_ops.stateless(seed) as next_seed,
            stateless.Scope(
                [*self._variables.trainable, *others],
                [*current.trainable, *current.non_trainable, *tally.metrics],
                next_seed,
                nested=others if in_resources else (),
            ) as scope,
        ):
            with tf.GradientTape() as tape:
                if training:
                    tape.watch(current.trainable)
                outputs = self._outputs(features, training=training)
                rows = _sample_weights(batch)
                loss = self._loss(features, labels, outputs, rows, training=training)
            if training:
                gradients = differentiate(tape, loss, current.trainable, loss_scale)
            self._update_metrics(labels, outputs)
            after = list(map(scope.get_current_value, others))

        mean_loss = tf.reduce_mean(tf.cast(loss, tf.float64))
        count = tf.shape(tf.nest.flatten(labels)[0], tf.int64)[0]
        split = len(current.non_trainable)
        tally = Tally(
            tally.examples + count,
            tally.loss + mean_loss * tf.cast(count, tf.float64),
            tuple(after[split:]),
        )
        if not training:
            return Pass(tally, (), {})
        statistics = {i: after[i] for i in range(split) if scope.was_assigned(others[i])}
        return Pass(tally, gradients, statistics)

    def _outputs(self, features: Any, *, training: bool) -> Any:
        return self._model(keras_setup.arranged(features, self._model), training=training)

    def _update_metrics(self, labels: Any, outputs: Any) -> None:
        names = self._loss.output_names(outputs)
        metrics = self._metrics if isinstance(self._metrics, Mapping) else {names[0]: self._metrics}
        if set(metrics) - set(names):
            raise UserError(f"metrics_fn names {list(metrics)}; the outputs are {list(names)}.")
        for name, (label, output) in zip(names, self._loss.by_output(labels, outputs)):
            mask = keras_internals.mask_of(output)
            weight = {} if mask is None else {"sample_weight": tf.cast(mask, tf.float32)}
            for metric in tf.nest.flatten(metrics.get(name, [])):
                if label is None:
                    raise UserError(f"The metric {metric.name!r} needs labels for {name!r}.")
                metric.update_state(label, output, **weight)


def _sorted_by_key(node: Any) -> Any:
    return type(node)(sorted(node.items())) if isinstance(node, dict) else None


def _spec(variable: keras.Variable | tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(variable.shape, variable.dtype)


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and set(batch) == {"x", "y"}:
        return batch["x"], batch["y"]
    if isinstance(batch, tuple | list) and len(batch) in (2, 3):
        return batch[0], batch[1]
    raise UserError(
        f"input_spec must be the (features, labels) specs of one batch, or a dict of them under "
        f"'x' and 'y'; found {batch!r}. A third spec is that of the rows' weights in the loss."
    )


def _sample_weights(batch: Any) -> Any:
    return batch[2] if isinstance(batch, tuple | list) and len(batch) == 3 else None
