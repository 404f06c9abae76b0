"""The names under which aggregators and distributors report, and how they gather the values.

A layer that counts its bytes has these keys in its measurements. Where they are absent, the bytes
are unknown.
"""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fed_core.imports import tf, tff

UPLINK_BYTES = "uplink_bytes"  # int64: all that the cohort sent in this round.
DOWNLINK_BYTES = "downlink_bytes"  # int64: all that the cohort received.
CLIENTS_UPLOADED = "clients_uploaded"  # int32: how many clients sent an update.
CLIENTS_DROPPED = "clients_dropped"  # int32: how many were left out as not valid.
CLIENT_VALID = "client_valid"  # bool[clients], in cohort order.
CLIENT_UPLINK_BYTES = "client_uplink_bytes"  # int64[clients], in cohort order.
CLIENT_PROBABILITY = "client_probability"  # float32[clients]; from samplers only.
AGGREGATE_ERROR = "aggregate_error"  # float32: ‖estimate - mean‖² / ‖mean‖²; on request only.


def counts_bytes(measured: Any) -> bool:
    """Tells whether an aggregator's measurements are those of `traffic`."""
    return isinstance(measured, Mapping) and CLIENT_UPLINK_BYTES in measured


def collect(value: tff.Value) -> tff.Value:
    """Stacks the clients' nests of fixed-shape tensors into one at the server, a row a client."""
    member = value.type_signature.member
    specs = tff.types.type_to_tf_tensor_specs(member)
    rows = lambda spec: tff.TensorType(spec.dtype.as_numpy_dtype, [None, *spec.shape])
    table = tff.to_type(tf.nest.map_structure(rows, specs))

    @tff.tensorflow.computation(member)
    def as_row(client: Any) -> Any:
        return tf.nest.map_structure(lambda t: tf.expand_dims(t, 0), client)

    @tff.tensorflow.computation
    def empty() -> Any:
        zeros = lambda spec: tf.zeros([0, *spec.shape], spec.dtype)
        loose = lambda spec: tf.compat.v1.placeholder_with_default(zeros(spec), [None, *spec.shape])
        return tf.nest.map_structure(loose, specs)

    @tff.tensorflow.computation(table, table)
    def append(first: Any, second: Any) -> Any:
        return tf.nest.map_structure(lambda a, b: tf.concat([a, b], 0), first, second)

    identity = tff.federated_computation(lambda result: result, table)
    row = tff.federated_map(as_row, value)
    return tff.federated_aggregate(row, empty(), append, append, identity)


def traffic(
    uplink: tff.Value, uploaded: tff.Value, valid: tff.Value, downlink_each: int = 0
) -> tff.Value:
    """Returns an aggregator's measurements at the server.

    Args:
        uplink: `{int64}@CLIENTS`, every byte that each client sent.
        uploaded: `{bool}@CLIENTS`, whether its update was among them.
        valid: `{bool}@CLIENTS`, whether it counted.
        downlink_each: The bytes that the aggregator broadcast to each client.
    """

    @tff.tensorflow.computation
    def totals(
        sent: tf.Tensor, did_upload: tf.Tensor, is_valid: tf.Tensor
    ) -> collections.OrderedDict:
        return collections.OrderedDict(
            [
                (UPLINK_BYTES, tf.reduce_sum(sent)),
                (DOWNLINK_BYTES, tf.size(sent, tf.int64) * np.int64(downlink_each)),
                (CLIENTS_UPLOADED, tf.reduce_sum(tf.cast(did_upload, tf.int32))),
                (CLIENTS_DROPPED, tf.reduce_sum(tf.cast(~is_valid, tf.int32))),
                (CLIENT_UPLINK_BYTES, sent),
                (CLIENT_VALID, is_valid),
            ]
        )

    return tff.federated_map(totals, collect(tff.federated_zip((uplink, uploaded, valid))))
