"""The bytes and uploads of a round, and the measurement keys under which users see them.

fedlean's aggregators pass a `Traffic` to each other. TFF's interfaces carry only measurements, so a
`Traffic` is converted to and from these keys wherever it meets TFF's own aggregators.
"""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fed_core.imports import tf, tff

UPLINK_BYTES = "uplink_bytes"  # int64: all that the cohort sent in this round.
DOWNLINK_BYTES = "downlink_bytes"  # int64: all that the cohort received.
CLIENTS_UPLOADED = "clients_uploaded"  # int32: how many clients sent an update.
CLIENTS_DROPPED = "clients_dropped"  # int32: how many were left out as not valid.
CLIENT_VALID = "client_valid"  # bool[clients], in cohort order.
CLIENT_UPLINK_BYTES = "client_uplink_bytes"  # int64[clients], in cohort order.
CLIENT_SETUP_BYTES = "client_setup_bytes"  # int64: what a client receives once, before all else.
CLIENT_PROBABILITY = "client_probability"  # float32[clients]; from samplers only.
AGGREGATE_ERROR = "aggregate_error"  # float32: ‖estimate - mean‖² / ‖mean‖²; on request only.


class Traffic(NamedTuple):
    """What an aggregator sent and received in a round. An unknown field is `()`.

    Attributes:
        uplink: `int64[clients]`, every byte that each client sent, in the cohort's order.
        downlink: `int64`, all that the aggregator sent to the cohort. It is known if `uplink` is.
        uploads: `int32`, how many clients sent an update.
        valid: `bool[clients]`, whether each client was valid.
        probability: `float32[clients]`, each client's chance to upload under a sampler.
    """

    uplink: Any = ()
    downlink: Any = ()
    uploads: Any = ()
    valid: Any = ()
    probability: Any = ()

    @property
    def counts_bytes(self) -> bool:
        """Whether the bytes are known."""
        return tf.is_tensor(self.uplink)

    def with_defaults(self, **defaults: tf.Tensor) -> "Traffic":
        """Returns a copy in which the named fields have these values, where they were unknown."""
        unknown = {k: v for k, v in defaults.items() if not tf.is_tensor(getattr(self, k))}
        return self._replace(**unknown)

    def to_measurements(self) -> collections.OrderedDict:
        """Returns what is known, under the keys above."""
        entries = {
            UPLINK_BYTES: tf.reduce_sum(self.uplink) if self.counts_bytes else (),
            DOWNLINK_BYTES: self.downlink,
            CLIENTS_UPLOADED: self.uploads,
            CLIENTS_DROPPED: (
                tf.reduce_sum(tf.cast(~self.valid, tf.int32)) if tf.is_tensor(self.valid) else ()
            ),
            CLIENT_UPLINK_BYTES: self.uplink,
            CLIENT_VALID: self.valid,
            CLIENT_PROBABILITY: self.probability,
        }
        return collections.OrderedDict((k, v) for k, v in entries.items() if tf.is_tensor(v))

    @classmethod
    def from_measurements(cls, measured: Any) -> "Traffic":
        """Reads the keys above from the measurements of any TFF aggregation process."""
        found = measured if isinstance(measured, Mapping) else {}
        counted = CLIENT_UPLINK_BYTES in found and DOWNLINK_BYTES in found
        return cls(
            uplink=found[CLIENT_UPLINK_BYTES] if counted else (),
            downlink=found[DOWNLINK_BYTES] if counted else (),
            uploads=found.get(CLIENTS_UPLOADED, ()),
            valid=found.get(CLIENT_VALID, ()),
            probability=found.get(CLIENT_PROBABILITY, ()),
        )


def spread(total: tf.Tensor, clients: tf.Tensor) -> tf.Tensor:
    """Returns `int64[clients]`: equal shares of a cohort's bytes, which add up to them exactly."""
    return (tf.cast(total, tf.int64) + tf.range(clients)) // tf.maximum(clients, 1)


def collect(value: tff.Value) -> tff.Value:
    """Gathers a value from the clients at the server, as tensors with one row for each client."""
    member = value.type_signature.member
    specs = tff.types.type_to_tf_tensor_specs(member)
    rows = lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype)
    table = tff.types.tensorflow_to_type(tf.nest.map_structure(rows, specs))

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
    """Returns an aggregator's `Traffic` at the server.

    Args:
        uplink: `{int64}@CLIENTS`, every byte that each client sent.
        uploaded: `{bool}@CLIENTS`, whether it uploaded an update.
        valid: `{bool}@CLIENTS`, whether it was valid.
        downlink_each: The bytes that the aggregator broadcast to each client.
    """

    @tff.tensorflow.computation
    def totals(sent: tf.Tensor, did_upload: tf.Tensor, is_valid: tf.Tensor) -> Traffic:
        downlink = tf.size(sent, tf.int64) * np.int64(downlink_each)
        return Traffic(sent, downlink, tf.reduce_sum(tf.cast(did_upload, tf.int32)), is_valid)

    return tff.federated_map(totals, collect(tff.federated_zip((uplink, uploaded, valid))))


def of_traffic(traffic: tff.Value) -> tff.Value:
    """Converts a `Traffic` at the server to measurements."""
    return tff.federated_map(
        tff.tensorflow.computation(Traffic.to_measurements, traffic.type_signature.member), traffic
    )
