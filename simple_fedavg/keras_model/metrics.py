"""Keras metrics that are sums in float64, so that they pool over clients by example."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fed_core.checks import check_whole
from fed_core.compat import autograph
from fed_core.imports import keras, tf

MAX_AUC_CLASSES = 100
_BINS = 1024
_EDGE = 4.0  # Of asinh(log-odds): probabilities are told apart down to 1e-12.
_Ratio = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # The first three arguments of `_mean_ratio`.


class Sums(keras.metrics.Metric):
    """A metric that sums `of_batch(labels, outputs, weights)`, and returns `score(total)`."""

    def __init__(self, name: str, shape: list[int], of_batch: Callable, score: Callable) -> None:
        super().__init__(name=name, dtype="float64")
        self._of_batch, self._score = of_batch, score
        self._total = self.add_variable(shape, "zeros", "float64", name="total")

    @tf.autograph.experimental.do_not_convert  # That would take half a second, and change nothing.
    def update_state(self, y_true: tf.Tensor, y_pred: tf.Tensor, sample_weight: Any = None) -> None:
        y_true, y_pred = map(tf.convert_to_tensor, (y_true, y_pred))
        weights = tf.ones_like(y_true, tf.float64)
        if sample_weight is not None:  # A mask, which may lack the labels' last axes.
            extra = [tf.newaxis] * (y_true.shape.rank - sample_weight.shape.rank)
            weights *= tf.cast(sample_weight, tf.float64)[(..., *extra)]
        self._total.assign_add(self._of_batch(y_true, y_pred, tf.reshape(weights, [-1])))

    @tf.autograph.experimental.do_not_convert
    def result(self) -> tf.Tensor:
        return self._score(tf.convert_to_tensor(self._total))


def classification_metrics(
    num_classes: int,
    probabilities: Callable[[tf.Tensor], tf.Tensor] = tf.nn.softmax,
    *,
    positive_class: int | None = None,
    confusion: bool = False,
) -> list[keras.metrics.Metric]:
    """Returns the metrics `accuracy`, `precision`, `recall`, `f1`, `auc` and `pr_auc`.

    All but accuracy are one-vs-rest. `auc` is the mean over the classes that have both positive and
    negative examples. The others are those of the positive class, if there is one. Otherwise they
    are macro averages: recall and `pr_auc` over the classes among the labels, and precision and F1
    over those among the labels or the predictions. With no such class, a score is NaN.

    `pr_auc` is the average precision. It and `auc` use 1,024 bins of the log-odds, and are left out
    above 100 classes.

    Args:
        num_classes: The number of classes. Labels are integers from 0.
        probabilities: Turns the model's outputs into `[..., num_classes]` probabilities.
        positive_class: By default class 1 if there are two classes, and otherwise none.
        confusion: Adds the matrix `confusion`, for up to 100 classes, with a row for each true
            class and a column for each predicted one. An evaluation gives it pooled only.
    """
    converted = autograph.converted(probabilities)
    if positive_class is not None:
        check_whole("positive_class", positive_class, 0, num_classes - 1)
    elif num_classes == 2:
        positive_class = 1
    counted = np.array([positive_class in (None, each) for each in range(num_classes)])

    def flat(labels: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = tf.reshape(tf.cast(converted(outputs), tf.float32), [-1, num_classes])
        return tf.reshape(tf.cast(labels, tf.int32), [-1]), rows

    def hits(labels: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        labels, rows = flat(labels, outputs)
        return _sum_and_count(tf.cast(tf.argmax(rows, 1, tf.int32) == labels, tf.float64), weights)

    def outcomes(labels: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Counts each class's hits, its labels and its predictions."""
        labels, rows = flat(labels, outputs)
        predicted = tf.argmax(rows, 1, tf.int32)
        cells = tf.concat([labels, labels + num_classes, predicted + 2 * num_classes], 0)
        each = tf.concat([weights * tf.cast(predicted == labels, tf.float64), weights, weights], 0)
        return _counts(each, cells, [3, num_classes])

    def pairs(labels: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        labels, rows = flat(labels, outputs)
        return _counts(weights, labels * num_classes + tf.argmax(rows, 1, tf.int32), square)

    def histogram(labels: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        labels, rows = flat(labels, outputs)
        # With two classes the other's probability is 1 - p, without the rounding near 1.
        rest = rows[:, ::-1] if num_classes == 2 else 1 - rows
        odds = tf.asinh(tf.math.log(rows) - tf.math.log(rest))
        odds = tf.where(tf.math.is_nan(odds), 0.0, tf.clip_by_value(odds, -_EDGE, _EDGE))
        bins = tf.cast((odds + _EDGE) * ((_BINS - 1) / (2 * _EDGE)), tf.int32)
        classes = tf.range(num_classes)
        sides = tf.cast(labels[:, tf.newaxis] == classes, tf.int32)
        cells = (sides * num_classes + classes) * _BINS + bins
        each = tf.ones_like(cells, tf.float64) * weights[:, tf.newaxis]
        return _counts(each, cells, ranked)

    def over_classes(score: Callable[..., _Ratio]) -> Callable:
        return lambda counts: _mean_ratio(*score(*tf.unstack(counts)), counted)

    square, ranked = [num_classes, num_classes], [2, num_classes, _BINS]
    metrics = [Sums("accuracy", [2], hits, _mean)]
    if few := num_classes <= MAX_AUC_CLASSES:
        metrics.append(Sums("auc", ranked, histogram, _area))
    for name, score in (("precision", _precision), ("recall", _recall), ("f1", _f1)):
        metrics.append(Sums(name, [3, num_classes], outcomes, over_classes(score)))
    if few:
        metrics.append(Sums("pr_auc", ranked, histogram, over_classes(_average_precision)))
    if few and confusion:
        metrics.append(Sums("confusion", square, pairs, tf.identity))
    return metrics


def regression_metrics(target_scale: float = 1.0) -> list[keras.metrics.Metric]:
    """Returns `rmse`, `mae` and `r2`; the last is NaN where the targets do not vary.

    Args:
        target_scale: What standardized targets were divided by, to give errors in raw units.
    """
    return multi_target_metrics([target_scale])


def multi_target_metrics(target_scales: Sequence[float]) -> list[keras.metrics.Metric]:
    """Returns `rmse`, `mae` and `r2` for a regression with several targets in each row.

    `rmse` and `mae` are over all the targets, in their raw units. `r2` is 1 minus the squared error
    over the targets' summed variances, in the model's units, so standardized targets count equally.

    Args:
        target_scales: What each target was divided by when it was standardized.
    """
    scales = np.asarray(target_scales, np.float64)

    def rows(tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(tensor, tf.float64), [-1, len(scales)])

    def total(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.reduce_sum(values * rows(weights)), tf.reduce_sum(weights)])

    def squared(y: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return total(tf.square((rows(outputs) - rows(y)) * scales), weights)

    def absolute(y: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        return total(tf.abs((rows(outputs) - rows(y)) * scales), weights)

    def moments(y: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        error, square = (total(tf.square(v), weights) for v in (rows(outputs) - rows(y), rows(y)))
        return tf.concat([error, square[:1], tf.reduce_sum(rows(y) * rows(weights), 0)], 0)

    def explained(sums: tf.Tensor) -> tf.Tensor:
        error, count, square = tf.unstack(sums[:3])
        spread = square - tf.reduce_sum(tf.square(sums[3:])) * len(scales) / count
        return tf.where(spread > 1e-13 * square, 1 - error / spread, float("nan"))

    return [
        Sums("rmse", [2], squared, lambda sums: tf.sqrt(sums[0] / sums[1])),
        Sums("mae", [2], absolute, lambda sums: sums[0] / sums[1]),
        Sums("r2", [3 + len(scales)], moments, explained),
    ]


def _sum_and_count(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.reduce_sum(values * weights), tf.reduce_sum(weights)])


def _mean(sums: tf.Tensor) -> tf.Tensor:
    return sums[0] / sums[1]


def _counts(weights: tf.Tensor, cells: tf.Tensor, shape: list[int]) -> tf.Tensor:
    return tf.reshape(tf.math.unsorted_segment_sum(weights, cells, math.prod(shape)), shape)


def _mean_ratio(part: Any, whole: Any, occurs: Any, counted: Any = True) -> tf.Tensor:
    """Returns the mean of part / whole over the `counted` classes that occur; 0 / 0 is 0."""
    scored = tf.cast((occurs > 0) & counted, tf.float64)
    return tf.reduce_sum(tf.math.divide_no_nan(part, whole) * scored) / tf.reduce_sum(scored)


def _precision(hits: tf.Tensor, labels: tf.Tensor, predictions: tf.Tensor) -> _Ratio:
    return hits, predictions, labels + predictions


def _recall(hits: tf.Tensor, labels: tf.Tensor, predictions: tf.Tensor) -> _Ratio:
    return hits, labels, labels


def _f1(hits: tf.Tensor, labels: tf.Tensor, predictions: tf.Tensor) -> _Ratio:
    return 2 * hits, labels + predictions, labels + predictions


def _average_precision(negatives: tf.Tensor, positives: tf.Tensor) -> _Ratio:
    """Returns the terms of the average precision, with a threshold at each bin."""
    found, wrong = (tf.cumsum(side, 1, reverse=True) for side in (positives, negatives))
    precisions = tf.reduce_sum(positives * tf.math.divide_no_nan(found, found + wrong), 1)
    return precisions, found[:, 0], found[:, 0]


def _area(counts: tf.Tensor) -> tf.Tensor:
    """Returns the ROC AUC: the chance that a positive outranks a negative. A tie counts half."""
    negatives, positives = tf.unstack(counts)
    wins = tf.reduce_sum(positives * (tf.cumsum(negatives, 1) - negatives / 2), 1)
    pairs = tf.reduce_sum(positives, 1) * tf.reduce_sum(negatives, 1)
    return _mean_ratio(wins, pairs, pairs)
