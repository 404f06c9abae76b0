"""A sum over the clients to which many add nothing, and then cost nothing."""

from collections.abc import Callable
from typing import Any

from fed_core import weights
from fed_core.imports import tf, tff


def sparse_sum(
    messages: tff.Value,
    specs: Any,
    is_sent: Callable[[Any], tf.Tensor],
    term: Callable[[Any], Any],
) -> tff.Value:
    """Returns Σ `term(message)` at the server, over the messages of which `is_sent` holds.

    A term is a nest of tensors like `specs`.
    """
    total_type = tff.types.tensorflow_to_type(specs)

    @tff.tensorflow.computation(total_type, messages.type_signature.member)
    def accumulate(total: Any, message: Any) -> Any:
        result = tf.cond(is_sent(message), lambda: weights.add(total, term(message)), lambda: total)
        return tf.nest.map_structure(lambda t, spec: tf.ensure_shape(t, spec.shape), result, specs)

    zero = tff.tensorflow.computation(lambda: weights.zeros_like(specs))
    merge = tff.tensorflow.computation(weights.add, total_type, total_type)
    report = tff.federated_computation(lambda total: total, total_type)
    return tff.federated_aggregate(messages, zero(), accumulate, merge, report)
