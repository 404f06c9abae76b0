"""Each client's probability of uploading, computed so that the server learns sums only.

Chen, Horváth and Richtárik, Optimal Client Sampling for Federated Learning, TMLR 2022. Unlike the
authors' code, this takes the cohort's size from the cohort, and gives 0 where every norm is 0.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fed_core.checks import check_positive, check_whole
from fed_core.imports import tf, tff

MAX_ITERATIONS = 100  # They are unrolled; four are nearly always enough.
_SCALAR = 4  # The bytes of one float32 or int32.

# From the clients' weights and norms to their probabilities and, at the server, the bytes that
# each client sent and received on the way.
Rule = Callable[[tff.Value, tff.Value], tuple[tff.Value, tff.Value]]


def importance_rule(expected_clients: float, max_iterations: int) -> Rule:
    """Returns the rule of optimal client sampling, for m = `expected_clients` uploads.

    It starts from pᵢ = min(1, m·uᵢ/Σu), where uᵢ is client i's weight times its update's norm.
    Then, up to `max_iterations` times, it multiplies the probabilities by C = (m - k)/P and caps
    them at 1 again. k is the number that are 1, and P is the sum of the others.
    """
    m = check_positive("expected_clients", expected_clients)
    max_iterations = check_whole("max_iterations", max_iterations, 0, MAX_ITERATIONS)

    def split(p: tf.Tensor) -> Any:
        capped = p >= 1
        return p, (tf.cast(capped, tf.float64), tf.cast(tf.where(capped, 0.0, p), tf.float64))

    @tff.tensorflow.computation(np.float32, np.float64)
    def first(norm: tf.Tensor, total: tf.Tensor) -> Any:
        share = tf.math.divide_no_nan(tf.cast(norm, tf.float64), total)
        return split(tf.cast(tf.minimum(m * share, 1), tf.float32))

    @tff.tensorflow.computation((np.float64, np.float64), np.bool_, (np.int64, np.int64))
    def next_factor(sums: Any, active: tf.Tensor, sent: Any) -> Any:
        factor = tf.math.divide_no_nan(m - sums[0], sums[1])
        count = tf.cast(active, tf.int64) * _SCALAR
        active &= factor > 1 + 1e-5
        factor = tf.cast(tf.minimum(tf.where(active, factor, 1), tf.float32.max), tf.float32)
        return factor, active, (sent[0] + 2 * count, sent[1] + count)

    @tff.tensorflow.computation(np.float32, np.float32)
    def rescale(p: tf.Tensor, factor: tf.Tensor) -> Any:
        return split(tf.minimum(factor * p, 1))

    widen = tff.tensorflow.computation(lambda norm: tf.cast(norm, tf.float64), np.float32)

    def rule(weight: tff.Value, norm: tff.Value) -> tuple[tff.Value, tff.Value]:
        total = tff.federated_sum(tff.federated_map(widen, norm))
        p, terms = tff.federated_map(first, (norm, tff.federated_broadcast(total)))
        active = tff.federated_value(True, tff.SERVER)
        sent = tff.federated_value((np.int64(_SCALAR), np.int64(_SCALAR)), tff.SERVER)
        for _ in range(max_iterations):
            sums = tff.federated_sum(terms)
            factor, active, sent = tff.federated_map(next_factor, (sums, active, sent))
            p, terms = tff.federated_map(rescale, (p, tff.federated_broadcast(factor)))
        return p, sent

    return rule


def uniform_rule(expected_clients: float) -> Rule:
    """Returns the rule pᵢ = min(1, m/n), where n counts the clients with a positive weight."""
    m = check_positive("expected_clients", expected_clients)

    def rule(weight: tff.Value, norm: tff.Value) -> tuple[tff.Value, tff.Value]:
        is_valid = tff.tensorflow.computation(lambda w: tf.cast(w > 0, tf.float32))
        share = tff.tensorflow.computation(lambda valid, n: valid * (m / tf.maximum(n, m)))
        valid = tff.federated_map(is_valid, weight)
        count = tff.federated_broadcast(tff.federated_sum(valid))
        sent = tff.federated_value((np.int64(_SCALAR), np.int64(_SCALAR)), tff.SERVER)
        return tff.federated_map(share, (valid, count)), sent

    return rule


def inclusion_probabilities(expected_clients: float, max_iterations: int = 4) -> tff.Computation:
    """Returns a computation that gives each client's probability of uploading.

    Its type is `{float32}@CLIENTS -> {float32}@CLIENTS`, and it takes each client's weight times
    its update's norm. The arguments are those of `ImportanceSamplingFactory`.
    """
    rule = importance_rule(expected_clients, max_iterations)
    norms_type = tff.FederatedType(np.float32, tff.CLIENTS)
    return tff.federated_computation(lambda norms: rule(None, norms)[0], norms_type)
