"""A model's loss, computed as Keras's own `train_step` computes it, but with no variables."""

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from fed_core.compat import autograph, keras_internals
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_setup

_TRAINING_METHODS = ("train_step", "make_train_function")
_TESTING_METHODS = ("test_step", "make_test_function")


def overrides(model: keras.Model, method: str) -> bool:
    """Tells whether the model's class, or the object itself, replaces one of Keras's methods."""
    found = getattr(model, method)
    return getattr(found, "__func__", found) is not getattr(keras.Model, method)


def check_step(model: keras.Model, *, training: bool) -> None:
    """Refuses a model with a custom `train_step` or `test_step`."""
    for method in _TRAINING_METHODS if training else _TESTING_METHODS:
        if overrides(model, method):
            raise UserError(
                f"{type(model).__name__} overrides {method}, which a federated round cannot run. "
                f"Move a custom loss to compute_loss or add_loss. For privacy, use a plain model "
                f"and a tff.aggregators.DifferentiallyPrivateFactory."
            )


class KerasLoss:
    """Calls `model.compute_loss`, as if the model were compiled with `loss`.

    Keras's own container of losses keeps running means in variables, and lets flat labels
    broadcast against a column of outputs. This class takes its place during the call.
    """

    def __init__(self, model: keras.Model, loss: Any) -> None:
        compiled, self._weights = keras_internals.compiled_loss(model)
        loss = compiled if loss is None else loss
        if loss is None and not model.compiled and not overrides(model, "compute_loss"):
            raise UserError("loss is None, and the model is not compiled with one.")
        self._model, self._losses = model, tf.nest.map_structure(_as_object, loss)

    @property
    def losses(self) -> list[keras.losses.Loss]:
        """The losses, as objects."""
        return [loss for loss in tf.nest.flatten(self._losses) if loss is not None]

    def output_names(self, outputs: Any) -> Sequence[Any]:
        """Returns a name for each of the flattened outputs."""
        if isinstance(outputs, Mapping):
            return sorted(outputs)
        numbered = [f"output_{i + 1}" for i in range(len(tf.nest.flatten(outputs)))]
        return getattr(self._model, "output_names", None) or numbered

    def by_output(self, labels: Any, outputs: Any) -> list[tuple[tf.Tensor | None, tf.Tensor]]:
        """Returns (labels, output) for each output. Flat labels for one column become a column."""
        pairs = zip(self._for_each(outputs, labels), tf.nest.flatten(outputs))
        return [(None if label is None else _like(label, out), out) for label, out in pairs]

    def __call__(
        self,
        features: Any,
        labels: Any,
        outputs: Any,
        weights: Any = None,
        *,
        training: bool = True,
    ) -> tf.Tensor:
        """Returns the loss. If it is not reduced, Keras descends its sum and reports its mean."""
        model, compute = self._model, self._model.compute_loss
        self._check_reductions()
        if not (self.losses or model.losses or overrides(model, "compute_loss")):
            raise UserError("The model has no loss: give one, and labels for the same output.")
        options = {"training": training} if "training" in _parameters(compute) else {}
        if overrides(model, "compute_loss"):
            compute = autograph.converted(compute)
        changes = keras_internals.with_loss(self._total) | {"compiled_loss": self._total}
        with keras_setup.attributes(model, changes):
            return compute(features, labels, outputs, weights, **options)

    @tf.autograph.experimental.do_not_convert
    def _total(
        self, labels: Any, outputs: Any, sample_weight: Any = None, regularization_losses: Any = ()
    ) -> tf.Tensor | None:
        """Returns the weighted sum of the outputs' losses, or None if no output has one."""
        given = self._losses, self._weights, sample_weight
        parts = zip(self.by_output(labels, outputs), *(self._for_each(outputs, g) for g in given))
        terms = []
        for name, ((label, output), loss, factor, rows) in zip(self.output_names(outputs), parts):
            if loss is None:
                continue
            if label is None:
                raise UserError(f"The output {name!r} has a loss, and no labels.")
            value = tf.cast(loss(label, output, rows), keras.config.floatx())
            terms.append(value if factor is None else value * factor)
        terms += regularization_losses or ()
        return functools.reduce(operator.add, terms) if terms else None

    def _for_each(self, outputs: Any, given: Any) -> list[Any]:
        """Returns one of the labels, losses or weights for each output. One may serve them all."""
        names = self.output_names(outputs)
        flat, count = tf.nest.flatten(given), len(tf.nest.flatten(outputs))
        if isinstance(given, Mapping) and set(given) <= set(names):
            return [given.get(name) for name in names]
        if len(flat) == 1 and (count == 1 or not isinstance(given, Mapping)):
            return flat * count
        if isinstance(given, Mapping) or len(flat) != count:
            found = list(given) if isinstance(given, Mapping) else len(flat)
            raise UserError(
                f"The model's outputs are {names}. Give labels, losses and loss weights once, as "
                f"one for each in that order, or by those names; found {found}."
            )
        return flat

    def _check_reductions(self) -> None:
        unreduced = {loss.reduction in (None, "none") for loss in self.losses}
        if True in unreduced and (False in unreduced or self._model.losses):
            raise UserError(
                "Keras cannot add a loss with reduction='none' to a regularizer or to a reduced "
                "loss. Use reduction='sum', which gives the same gradient."
            )


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _like(labels: Any, output: tf.Tensor) -> tf.Tensor:
    labels = tf.convert_to_tensor(labels)
    if labels.shape.rank == 1 and output.shape[1:] == [1]:
        labels = labels[:, tf.newaxis]
    both_float = labels.dtype.is_floating and output.dtype.is_floating
    return tf.cast(labels, output.dtype) if both_float and output.dtype.size > 2 else labels


def _as_object(loss: Any) -> keras.losses.Loss | None:
    if loss is None or isinstance(loss, keras.losses.Loss):
        return loss
    if type(loss).__module__.startswith("tf_keras"):
        raise UserError(
            "The loss is from Keras 2. Take it from `keras.losses`, with `import keras`."
        )
    try:
        found = None if isinstance(loss, type) else keras.losses.get(loss)
    except ValueError:
        found = None
    if found is None:
        raise UserError(
            f"loss must be an instance of keras.losses.Loss, a function or a name that Keras "
            f"knows, not {loss!r}."
        )
    if isinstance(found, keras.losses.Loss):
        return found
    return keras_internals.loss_of_function(found)
