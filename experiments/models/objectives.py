"""Chooses the loss, and the function from outputs to probabilities, by the last activation."""

from collections.abc import Callable
from typing import Any

from fed_core.errors import UserError
from fed_core.imports import keras, tf
from fed_data import FederatedData


class _BinaryCrossentropy(keras.losses.BinaryCrossentropy):
    """Reshapes labels `[n]`, which Keras's own loss would broadcast against `[n, 1]`."""

    row_by_row = True  # So DP-SGD need not run one example at a time.

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return super().call(tf.reshape(y_true, [-1, 1]), tf.convert_to_tensor(y_pred))


def of_logits(data: FederatedData) -> tuple[Any, Callable]:
    """Returns the loss, and the function to probabilities, of a model that outputs logits."""
    return _objective("", data.num_classes, data)


def of_model(model: keras.Model, data: FederatedData) -> tuple[Any, Callable]:
    """Returns the loss, and the function to probabilities, that match the last activation."""
    return _objective(ending(model, data), model(data.test[0][:1]).shape[-1], data)


def ending(model: keras.Model, data: FederatedData) -> str:
    """Returns the type of the model's last op that changes values, such as "Softmax"."""
    traced = tf.function(lambda x: model(x, training=False), autograph=False)
    operation = traced.get_concrete_function(data.input_spec[0]).outputs[0].op
    while operation.type in ("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "Cast"):
        operation = operation.inputs[0].op
    return operation.type


def _objective(ending: str, width: int, data: FederatedData) -> tuple[Any, Callable]:
    losses = keras.losses
    if data.task == "regression":
        standardized = data.has_standardized_targets
        if ending == "Softmax" or (standardized and ending in ("Sigmoid", "Relu", "Softplus")):
            raise UserError(
                f"The model ends in {ending.lower()}, which cannot reach standardized targets; "
                "remove that activation."
            )
        return losses.MeanSquaredError(), tf.identity
    if data.is_multilabel:
        return _of_several_labels(ending)
    if ending == ("Softmax" if width == 1 else "Sigmoid"):
        raise UserError(
            f"The model ends in {ending.lower()} on {width} outputs; end it in sigmoid for one "
            "output, in softmax for several, or in no activation."
        )
    logits = ending not in ("Softmax", "Sigmoid")
    if width > 1:
        probabilities = tf.nn.softmax if logits else tf.identity
        return losses.SparseCategoricalCrossentropy(logits), probabilities

    def both_classes(outputs: tf.Tensor) -> tf.Tensor:
        positive = tf.sigmoid(outputs) if logits else outputs
        return tf.concat([1 - positive, positive], -1)

    return _BinaryCrossentropy(logits), both_classes


def _of_several_labels(ending: str) -> tuple[Any, Callable]:
    """Returns the multilabel loss, and the function to probabilities `[n, labels, 2]`."""
    if ending == "Softmax":
        raise UserError(
            "The model ends in softmax, and a row can have several labels; end it in sigmoid, or "
            "in no activation."
        )

    def both_classes(outputs: tf.Tensor) -> tf.Tensor:
        positive = outputs if ending == "Sigmoid" else tf.sigmoid(outputs)
        return tf.stack([1 - positive, positive], -1)

    return keras.losses.BinaryCrossentropy(ending != "Sigmoid"), both_classes
