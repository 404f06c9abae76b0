"""Federated standardization: the pooled mean and deviation of each feature, from sums alone.

Two passes in float64. The clients sum their counts and values; the server broadcasts the mean; the
clients sum their squared deviations from it. Averaging the clients' own variances instead would
drop the spread between their means.
"""

import functools
from typing import NamedTuple

import numpy as np

from fed_core.imports import tf, tff


class Statistics(NamedTuple):
    """Each feature's count, mean and scale over all clients. NaN is missing, and not counted."""

    present: np.ndarray  # The number of values.
    mean: np.ndarray  # 0 where there are none.
    scale: np.ndarray  # The standard deviation, or 1 where the feature is constant.


@functools.cache
def build_standardization(num_features: int) -> tff.Computation:
    """Returns the computation `{float64[?, num_features]}@CLIENTS -> Statistics@SERVER`."""
    rows_type = tff.TensorType(np.float64, [None, num_features])

    @tff.tensorflow.computation
    def totals(rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        present = tf.cast(~tf.math.is_nan(rows), tf.float64)
        return tf.reduce_sum(present, 0), tf.reduce_sum(_nan_to_zero(rows), 0)

    @tff.tensorflow.computation
    def average(count: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return tf.math.divide_no_nan(total, count)

    @tff.tensorflow.computation
    def deviations(rows: tf.Tensor, mean: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        centered = _nan_to_zero(rows - mean)
        return tf.reduce_sum(centered, 0), tf.reduce_sum(tf.square(centered), 0)

    @tff.tensorflow.computation
    def finish(count: tf.Tensor, mean: tf.Tensor, total: tf.Tensor, squares: tf.Tensor) -> tuple:
        # The deviations sum to the first pass's rounding error. Left in, it would be taken for
        # the spread of a constant feature.
        error, square = (tf.math.divide_no_nan(value, count) for value in (total, squares))
        variance = square - tf.square(error)
        scale = tf.where(variance <= 1e-9 * square, tf.ones_like(mean), tf.sqrt(variance))
        return Statistics(tf.cast(count, tf.int64), mean + error, scale)

    @tff.federated_computation(tff.FederatedType(rows_type, tff.CLIENTS))
    def standardization(rows: tff.Value) -> tff.Value:
        count, total = tff.federated_sum(tff.federated_map(totals, rows))
        mean = tff.federated_map(average, (count, total))
        spread = tff.federated_map(deviations, (rows, tff.federated_broadcast(mean)))
        return tff.federated_map(finish, (count, mean, *tff.federated_sum(spread)))

    return standardization


def _nan_to_zero(values: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_nan(values), tf.zeros([], values.dtype), values)
