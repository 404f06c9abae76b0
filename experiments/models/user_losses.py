"""A user's loss, from `compile` or from `--loss`, fitted to the data's labels."""

import types
from collections.abc import Callable
from typing import Any

from fed_core.compat import keras_internals
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf
from fed_data import FederatedData
from simple_fedavg.keras_model import keras_loss

losses = keras.losses
_NEED_RAW_TARGETS = (
    losses.binary_crossentropy,
    losses.kl_divergence,
    losses.mean_absolute_percentage_error,
    losses.mean_squared_logarithmic_error,
    losses.poisson,
)


class _OnConvertedLabels(keras.losses.Loss):
    """Gives a loss the class numbers as floats for one output, and as one-hot rows for several."""

    def __init__(self, loss: keras.losses.Loss, width: int) -> None:
        super().__init__(loss.name, loss.reduction)
        self._loss, self._width = loss, width

    def __call__(self, y_true: Any, y_pred: tf.Tensor, sample_weight: Any = None) -> tf.Tensor:
        return self._loss(self._converted(y_true, y_pred), y_pred, sample_weight)

    def call(self, y_true: Any, y_pred: tf.Tensor) -> tf.Tensor:
        return self._loss.call(self._converted(y_true, y_pred), y_pred)

    def _converted(self, y_true: Any, y_pred: tf.Tensor) -> tf.Tensor:
        if self._width > 1:
            y_true = tf.one_hot(tf.cast(y_true, tf.int32), self._width)
        return tf.reshape(tf.cast(y_true, y_pred.dtype), tf.shape(y_pred))


def brings_loss(model: keras.Model) -> bool:
    """Tells whether the model is compiled with a loss, or has a `compute_loss` of its own."""
    compiled = keras_internals.compiled_loss(model)[0]
    return compiled is not None or keras_loss.overrides(model, "compute_loss")


def of_model(name: str, model: keras.Model, data: FederatedData) -> keras.losses.Loss | None:
    """Returns the loss given to `compile`, if any. Refuses one that does not fit the data."""
    if not keras_internals.compiled_loss(model)[0]:
        return None
    return fitted(None, model, data, f"--model={name} is compiled with")


def fitted(given: Any, model: keras.Model, data: FederatedData, origin: str) -> Any:
    """Returns a loss that takes the data's labels, or refuses one that does not fit them.

    Args:
        given: Anything that `compile` takes as a loss, or None for the model's compiled loss.
        model: The model whose outputs the loss takes.
        data: The data whose labels it takes.
        origin: The start of an error's sentence, up to "the loss".
    """
    x, y = (part[:2] for part in data.test)
    outputs = model(x)
    [loss] = keras_loss.KerasLoss(model, given).losses
    function, width = getattr(loss, "fn", loss), outputs.shape[-1]
    called = getattr(function, "__name__", type(function).__name__)
    misfit = f"{origin} the loss {called}, which"
    if data.task == "regression":
        if function in _NEED_RAW_TARGETS and data.has_standardized_targets:
            raise UserError(
                f"{misfit} has no meaning on standardized targets; give --nostandardize."
            )
    elif data.is_multilabel:
        if function in (losses.sparse_categorical_crossentropy, losses.categorical_crossentropy):
            raise UserError(f"{misfit} is for one class a row; use binary_crossentropy.")
        loss = _OnConvertedLabels(loss, 1)
    elif function is losses.sparse_categorical_crossentropy:
        if width == 1:
            raise UserError(f"{misfit} needs an output for each class; use binary_crossentropy.")
    elif width == 1 or function.__module__.startswith("keras."):
        loss = _OnConvertedLabels(loss, width)
    try:
        keras_loss.KerasLoss(model, loss)(x, tf.constant(y), outputs)
    except Exception as error:
        raise UserError(
            f"{misfit} fails on {y.dtype} labels of shape {y.shape} and outputs of shape "
            f"{outputs.shape} ({cause(error)}). Use another, or none."
        ) from error
    return loss


def removed(model_fn: Callable[[], keras.Model]) -> Callable[[], keras.Model]:
    """Returns a function that builds the model without its compiled loss and `compute_loss`."""

    def build() -> keras.Model:
        model = model_fn()
        vars(model).update(keras_internals.with_loss(None))
        model.compute_loss = types.MethodType(keras.Model.compute_loss, model)
        return model

    return build
