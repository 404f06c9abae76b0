"""A loss in which each example counts by its class's weight."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import keras, tf


def balanced_class_weights(labels: Iterable[Any], num_classes: int) -> np.ndarray:
    """Returns the weight n / (K·nₖ) for each class, so that all classes count equally in the loss.

    n is the number of labels, nₖ that of class k, and K the number of classes that occur. A class
    that does not occur gets 1. The weights depend on the data, so they are not private.

    Args:
        labels: Each client's training labels, as class numbers.
        num_classes: The number of classes.
    """
    counts = np.zeros(check_whole("num_classes", num_classes, 2))
    for own in map(np.ravel, labels):
        if own.dtype.kind not in "iu" or (
            own.size and not 0 <= own.min() <= own.max() < num_classes
        ):
            raise UserError(f"Labels must be whole numbers from 0 to {num_classes - 1}.")
        counts += np.bincount(own, minlength=num_classes)
    share = counts.sum() / max(np.count_nonzero(counts), 1)
    return np.divide(share, counts, out=np.ones_like(counts), where=counts > 0)


class ClassWeightedLoss(keras.losses.Loss):
    """Multiplies each example's loss by its class's weight, as `class_weight` does in Keras's fit.

    Args:
        loss: A Keras loss that has a value for each example. Labels are class numbers or one-hot.
        weights: One for each class.
    """

    def __init__(self, loss: keras.losses.Loss, weights: Sequence[float] | np.ndarray) -> None:
        if not isinstance(loss, keras.losses.Loss):
            raise UserError(f"loss must be an instance of keras.losses.Loss, not {loss!r}.")
        super().__init__(loss.name, loss.reduction)
        self._loss, self._weights = loss, _checked(weights)

    def __call__(self, y_true: Any, y_pred: tf.Tensor, sample_weight: Any = None) -> tf.Tensor:
        labels, count, width = tf.convert_to_tensor(y_true), len(self._weights), y_pred.shape[-1]
        if max(width, 2) != count:
            raise UserError(f"There are {count} class weights, and the model has {width} outputs.")
        self._check_unreduced(labels, y_pred)
        has_axis = labels.shape.rank == y_pred.shape.rank
        if has_axis and labels.shape[-1] == count:
            classes = tf.argmax(labels, -1)
        else:
            classes = tf.cast(labels[..., 0] if has_axis else labels, tf.int32)
        weights = tf.gather(self._weights, classes)
        if sample_weight is not None:
            given = tf.cast(sample_weight, tf.float32)
            given = given[..., 0] if given.shape.rank > weights.shape.rank else given
            weights *= given[(..., *[tf.newaxis] * (weights.shape.rank - given.shape.rank))]
        return self._loss(y_true, y_pred, weights)

    def _check_unreduced(self, labels: tf.Tensor, outputs: tf.Tensor) -> None:
        """Refuses a loss that is already one number per batch, as weights would do nothing."""
        with contextlib.suppress(NotImplementedError):
            if self._loss.call(labels, outputs).shape.rank == 0:
                raise UserError(
                    f"Class weights need a loss for each example, and {self.name or 'this loss'} "
                    f"gives one for the batch. Leave the mean over the examples to Keras."
                )


def _checked(weights: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(weights, np.float32)
        if array.ndim == 1 and np.isfinite(array).all() and array.min() >= 0 and array.any():
            return array
    raise UserError(
        f"weights must be a list with a number for each class, 0 or more, not {weights!r}."
    )
