"""A model's loss, computed as Keras's own `train_step` computes it, but with no variables."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from fed_core.compat import private
from fed_core.errors import UserError
from fed_core.imports import tf

_TRAINING_METHODS = ("train_step", "make_train_function")
_TESTING_METHODS = ("test_step", "make_test_function")


def overrides(model: tf.keras.Model, method: str) -> bool:
    """Tells whether the model's class, or the object itself, replaces one of Keras's methods."""
    found = getattr(model, method)
    return getattr(found, "__func__", found) is not getattr(tf.keras.Model, method)


def check_step(model: tf.keras.Model, *, training: bool) -> None:
    """Refuses a model that Keras would train, or test, by other code than its own."""
    for method in _TRAINING_METHODS if training else _TESTING_METHODS:
        if overrides(model, method):
            raise UserError(
                f"{type(model).__name__} overrides {method}, which a federated round cannot run. "
                f"Move a custom loss to compute_loss or add_loss. For privacy, use a plain model "
                f"and a tff.aggregators.DifferentiallyPrivateFactory."
            )
    for optimizer in tf.nest.flatten(model.optimizer) if training else ():
        check_optimizer(str(type(getattr(optimizer, "inner_optimizer", optimizer)).__mro__))


def check_optimizer(classes: str) -> None:
    """Refuses a compiled optimizer, from its classes' full names, if it is there for privacy."""
    if "tensorflow_privacy" in classes:
        raise UserError(
            "The model is compiled with an optimizer of TensorFlow Privacy, which a federated "
            "round cannot run, so no noise would be added. Compile it with a plain one, and use a "
            "tff.aggregators.DifferentiallyPrivateFactory."
        )


def compiled(model: tf.keras.Model) -> tuple[Any, Any]:
    """Returns the `loss` and the `loss_weights` that `compile` was given, each or None."""
    given = model.compiled_loss
    return (None, None) if given is None else (given._user_losses, given._user_loss_weights)


class KerasLoss:
    """Calls `model.compute_loss`, as if the model were compiled with `loss`."""

    def __init__(self, model: tf.keras.Model, loss: Any) -> None:
        compiled_loss, loss_weights = compiled(model)
        loss = compiled_loss if loss is None else loss
        if loss is None and model.compiled_loss is None and not overrides(model, "compute_loss"):
            raise UserError("loss is None, and the model is not compiled with one.")
        for each in tf.nest.flatten(loss):
            _check_loss(each)
        self._model = model
        self._losses = _Losses(loss, loss_weights, model.output_names, total_loss_mean=_NoMean())

    def __call__(self, features: Any, labels: Any, outputs: Any) -> tf.Tensor:
        """Returns the loss. If it is not reduced, Keras descends its sum and reports its mean."""
        autograph = tf.__internal__.autograph
        compute = autograph.tf_convert(self._model.compute_loss, autograph.control_status_ctx())
        with self._compiled():
            loss = compute(features, labels, outputs, None)
        if loss is None:
            raise UserError("The model has no loss: give one, and labels for the same output.")
        return loss

    def of_outputs(self, outputs: Any) -> list[tf.keras.losses.Loss | None]:
        """Returns each output's loss, as an object."""
        if not self._losses.built:
            self._losses.build(outputs)
        return self._losses._losses

    def by_output(self, labels: Any, outputs: Any) -> list[tuple[tf.Tensor | None, tf.Tensor]]:
        """Returns each output after its labels, in the rank and type that Keras gives a metric."""
        labels = self._losses._conform_to_outputs(outputs, labels)
        match = private.keras_compile_utils.match_dtype_and_rank
        return [
            (None if label is None else match(label, output, None)[0], output)
            for label, output in zip(tf.nest.flatten(labels), tf.nest.flatten(outputs))
        ]

    @contextlib.contextmanager
    def _compiled(self) -> Iterator[None]:
        before, self._model.compiled_loss = self._model.compiled_loss, self._losses
        try:
            yield
        finally:
            self._model.compiled_loss = before


def _check_loss(loss: Any) -> None:
    with contextlib.suppress(ValueError):
        if not isinstance(tf.keras.losses.get(loss), type):
            return
    raise UserError(
        f"loss must be an instance of tf.keras.losses.Loss, a function or a name that Keras "
        f"knows, not {loss!r}."
    )


class _NoMean:
    """Stands in for the metric in which Keras keeps the running loss."""

    def update_state(self, *_: Any, **__: Any) -> None:
        pass


class _Losses(private.keras_compile_utils.LossesContainer):
    """Keeps no metrics, and refuses the lists that Keras would cut short without a word."""

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, y_true: Any, y_pred: Any, sample_weight: Any = None, regularization_losses: Any = None
    ) -> tf.Tensor | None:
        if not self.built:
            self.build(y_pred)
        reductions = {loss.reduction == "none" for loss in self._losses if loss}
        if True in reductions and (regularization_losses or False in reductions):
            raise UserError(
                "Keras cannot add a loss with reduction='none' to a regularizer or to a reduced "
                "loss. Use reduction='sum', which gives the same gradient."
            )
        return super().__call__(y_true, y_pred, sample_weight, regularization_losses)

    def _create_metrics(self) -> None:
        self._per_output_metrics = [None] * len(self._losses)

    def _conform_to_outputs(self, outputs: Any, given: Any) -> Any:
        names = list(outputs) if isinstance(outputs, Mapping) else self._output_names
        names = names or private.keras_compile_utils.create_pseudo_output_names(outputs)
        flat, count = tf.nest.flatten(given), len(tf.nest.flatten(outputs))
        by_name = isinstance(given, Mapping) and set(given) <= set(names)
        if len(flat) == 1 and not by_name and (count == 1 or not isinstance(given, Mapping)):
            given = flat[0]
        elif not by_name and (isinstance(given, Mapping) or len(flat) != count):
            found = list(given) if isinstance(given, Mapping) else len(flat)
            raise UserError(
                f"The model's outputs are {names}. Give labels, losses and loss weights once, as "
                f"one for each in that order, or by those names; found {found}."
            )
        return super()._conform_to_outputs(outputs, given)
