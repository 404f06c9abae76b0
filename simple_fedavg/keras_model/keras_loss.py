"""A model's loss, computed as Keras's own `train_step` computes it, but with no variables."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fed_core.compat import autograph, keras_losses
from fed_core.errors import UserError
from fed_core.imports import tf

_TRAINING_METHODS = ("train_step", "make_train_function")
_TESTING_METHODS = ("test_step", "make_test_function")


def overrides(model: tf.keras.Model, method: str) -> bool:
    """Tells whether the model's class, or the object itself, replaces one of Keras's methods."""
    found = getattr(model, method)
    return getattr(found, "__func__", found) is not getattr(tf.keras.Model, method)


def check_step(model: tf.keras.Model, *, training: bool) -> None:
    """Refuses a model with a custom `train_step` or `test_step`, or with a private optimizer."""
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
    """Refuses an optimizer of TensorFlow Privacy, given the full names of its classes."""
    if "tensorflow_privacy" in classes:
        raise UserError(
            "The model is compiled with an optimizer of TensorFlow Privacy, which a federated "
            "round cannot run, so no noise would be added. Compile it with a plain one, and use a "
            "tff.aggregators.DifferentiallyPrivateFactory."
        )


class KerasLoss:
    """Calls `model.compute_loss`, as if the model were compiled with `loss`."""

    def __init__(self, model: tf.keras.Model, loss: Any) -> None:
        compiled_loss, loss_weights = keras_losses.compiled(model)
        loss = compiled_loss if loss is None else loss
        if loss is None and model.compiled_loss is None and not overrides(model, "compute_loss"):
            raise UserError("loss is None, and the model is not compiled with one.")
        for each in tf.nest.flatten(loss):
            _check_loss(each)
        self._model = model
        self._losses = keras_losses.Losses(loss, loss_weights, model.output_names)
        self.of_outputs, self.by_output = self._losses.of_outputs, self._losses.by_output

    def __call__(self, features: Any, labels: Any, outputs: Any, weights: Any = None) -> tf.Tensor:
        """Returns the loss. If it is not reduced, Keras descends its sum and reports its mean."""
        compute = autograph.converted_if_enabled(self._model.compute_loss)
        with self._compiled():
            loss = compute(features, labels, outputs, weights)
        if loss is None:
            raise UserError("The model has no loss: give one, and labels for the same output.")
        return loss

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
