"""Chooses the loss, and the function from outputs to probabilities, by the last activation."""

from collections.abc import Callable
from typing import Protocol

from fed_core.errors import UserError
from fed_core.imports import keras, tf
from fed_data import FederatedData

ops = keras.ops
Objective = tuple[keras.losses.Loss, Callable]  # The function also takes Keras's symbolic tensors.


class Targets(Protocol):
    """What the objective depends on, as `FederatedData` has it."""

    @property
    def task(self) -> str: ...
    @property
    def is_multilabel(self) -> bool: ...
    @property
    def has_standardized_targets(self) -> bool: ...


class _BinaryCrossentropy(keras.losses.BinaryCrossentropy):
    """Reshapes labels `[n]`, which Keras's own loss would broadcast against `[n, 1]`."""

    row_by_row = True  # So DP-SGD need not run one example at a time.

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return super().call(tf.reshape(y_true, [-1, 1]), tf.convert_to_tensor(y_pred))


def of_logits(data: FederatedData) -> Objective:
    """Returns the loss, and the function to probabilities, of a model that outputs logits."""
    return of_ending("", data.num_classes, data)


def of_model(model: keras.Model, data: FederatedData) -> Objective:
    """Returns the loss, and the function to probabilities, that match the last activation."""
    return of_ending(ending(model, data.input_spec[0]), model(data.test[0][:1]).shape[-1], data)


def ending(model: keras.Model, features: tf.TensorSpec) -> str:
    """Returns the type of the model's last op that changes values, such as "Softmax"."""
    traced = tf.function(lambda x: model(x, training=False), autograph=False)
    operation = traced.get_concrete_function(features).outputs[0].op
    while operation.type in ("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "Cast"):
        operation = operation.inputs[0].op
    return operation.type


def of_ending(ending: str, width: int, data: Targets) -> Objective:
    """Returns the objective of a model with this `ending` and this many outputs."""
    losses = keras.losses
    if data.task == "regression":
        standardized = data.has_standardized_targets
        if ending == "Softmax" or (standardized and ending in ("Sigmoid", "Relu", "Softplus")):
            raise UserError(
                f"The model ends in {ending.lower()}, which cannot reach standardized targets; "
                "remove that activation."
            )
        return losses.MeanSquaredError(), _unchanged
    if data.is_multilabel:
        return _of_several_labels(ending)
    if ending == ("Softmax" if width == 1 else "Sigmoid"):
        raise UserError(
            f"The model ends in {ending.lower()} on {width} outputs; end it in sigmoid for one "
            "output, in softmax for several, or in no activation."
        )
    logits = ending not in ("Softmax", "Sigmoid")
    if width > 1:
        probabilities = ops.softmax if logits else _unchanged
        return losses.SparseCategoricalCrossentropy(logits), probabilities

    def both_classes(outputs: tf.Tensor) -> tf.Tensor:
        positive = ops.sigmoid(outputs) if logits else outputs
        return ops.concatenate([1 - positive, positive], -1)

    return _BinaryCrossentropy(logits), both_classes


def _of_several_labels(ending: str) -> Objective:
    """Returns the multilabel loss, and the function to probabilities `[n, labels, 2]`."""
    if ending == "Softmax":
        raise UserError(
            "The model ends in softmax, and a row can have several labels; end it in sigmoid, or "
            "in no activation."
        )

    def both_classes(outputs: tf.Tensor) -> tf.Tensor:
        positive = outputs if ending == "Sigmoid" else ops.sigmoid(outputs)
        return ops.stack([1 - positive, positive], -1)

    return keras.losses.BinaryCrossentropy(ending != "Sigmoid"), both_classes


def _unchanged(outputs: tf.Tensor) -> tf.Tensor:
    return outputs
