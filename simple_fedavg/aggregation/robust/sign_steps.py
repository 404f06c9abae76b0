"""The downlink of a majority vote: one bit per weight for each round that a client has missed."""

import collections
from typing import Any

import numpy as np

from fed_core import distribution, measurements, weights
from fed_core.imports import tf, tff
from simple_fedavg.aggregation.robust import sign_bits, vectors

_ROUNDING = 0.1  # The clients' copy may miss a weight by this share of a step.


class SignSteps(distribution.SendsChange):
    """Sends each step of the model as a sign for each weight, and a size for each tensor.

    The server keeps the copy that its messages so far decode to, and clients train from that. A
    client gets every message that it has missed, or the whole copy if that is smaller. When a
    tensor's weights have not all moved by the same amount, as under momentum or after
    `set_model_weights`, the message is the whole copy.

    Each client's state is the number of messages that it has.

    A client with no state has the initial model.
    """

    def create(self, change_type: tff.Type) -> distribution.Distribution:
        specs = tff.types.type_to_tf_tensor_specs(change_type)

        @tff.tensorflow.computation
        def first() -> collections.OrderedDict:
            zeros, none = weights.zeros_like(specs), tf.constant(0, tf.int64)
            return collections.OrderedDict(given=zeros, copy=zeros, messages=none, last_whole=none)

        @tff.tensorflow.computation
        def count(state: Any, step_bytes: tf.Tensor, had: tf.Tensor) -> Any:
            whole = np.int64(weights.num_bytes(specs))
            steps = tf.minimum((state["messages"] - had) * step_bytes, whole)
            sizes = tf.where(had >= state["last_whole"], steps, whole)
            total = {measurements.DOWNLINK_BYTES: tf.reduce_sum(sizes)}
            return sizes, collections.OrderedDict(total)

        def distribute(state: tff.Value, change: tff.Value, had: tff.Value) -> Any:
            follow = tff.tensorflow.computation(_follow, first.type_signature.result, change_type)
            state, step_bytes = tff.federated_map(follow, (state, change))
            sizes, measured = tff.federated_map(
                count, (state, step_bytes, measurements.collect(had))
            )
            replace = tff.tensorflow.computation(lambda _, now: now, np.int64, np.int64)
            has = tff.federated_map(replace, (had, tff.federated_broadcast(state["messages"])))
            copy = tff.federated_broadcast(state["copy"])
            return distribution.Distributed(state, copy, sizes, measured, has)

        initialize = tff.federated_computation(lambda: tff.federated_eval(first, tff.SERVER))
        return distribution.Distribution(initialize, distribute, tf.TensorSpec([], tf.int64))


def _follow(state: Any, change: Any) -> tuple[collections.OrderedDict, tf.Tensor]:
    """Returns the server's state after this round's message, and the bytes of one sign step."""
    gaps = weights.subtract(change, state["copy"])
    sizes = tf.nest.map_structure(_mean_magnitude, gaps)
    payload = sign_bits.pack(vectors.join(gaps) > 0)
    steps = tf.nest.map_structure(tf.multiply, sizes, sign_bits.unpack(payload, gaps))
    moved = weights.add(state["copy"], steps)
    triples = zip(*map(tf.nest.flatten, (change, moved, sizes)))
    fits = tf.reduce_all([tf.reduce_all(abs(a - b) <= _ROUNDING * size) for a, b, size in triples])
    is_new = weights.norm(weights.subtract(change, state["given"])) > 0
    messages = state["messages"] + tf.cast(is_new, tf.int64)

    def copy(old: tf.Tensor, stepped: tf.Tensor, whole: tf.Tensor) -> tf.Tensor:
        return tf.where(is_new, tf.where(fits, stepped, whole), old)

    following = collections.OrderedDict(
        given=change,
        copy=tf.nest.map_structure(copy, state["copy"], moved, change),
        messages=messages,
        last_whole=tf.where(is_new & ~fits, messages, state["last_whole"]),
    )
    return following, tf.size(payload, tf.int64) + weights.num_bytes(sizes)


def _mean_magnitude(gap: tf.Tensor) -> tf.Tensor:
    total = tf.reduce_sum(tf.cast(tf.abs(gap), tf.float64))
    return tf.cast(total / max(vectors.size(gap), 1), gap.dtype)
