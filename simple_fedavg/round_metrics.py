"""Puts together what a round reports, and keeps the byte totals."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from fed_core.imports import tf
from fed_core.measurements import CLIENT_SETUP_BYTES, DOWNLINK_BYTES, UPLINK_BYTES, Traffic, spread
from simple_fedavg.clients.local_training import ClientSummary
from simple_fedavg.cohorts.attendance import Attendance


class OtherBytes(NamedTuple):
    """The bytes that are sent outside the aggregator."""

    down: tf.Tensor | None  # To each client, as a vector; None if it is unknown.
    up: int  # From each client whose training gave a valid result.
    setup: int | tf.Tensor  # To a client once, before its first round.


def no_totals() -> collections.OrderedDict:
    """Returns the byte totals before the first round."""
    return collections.OrderedDict.fromkeys(
        (UPLINK_BYTES, DOWNLINK_BYTES), tf.constant(0, tf.int64)
    )


def report(
    totals: Mapping[str, tf.Tensor],
    clients: ClientSummary,
    traffic: Traffic,
    other: OtherBytes,
    attendance: Attendance | None,
) -> tuple[collections.OrderedDict, collections.OrderedDict]:
    """Returns the round's metrics and the new totals. Bytes that are unknown have no key.

    Args:
        totals: The bytes of the rounds so far.
        clients: The clients' summaries, each field a vector.
        traffic: What the aggregator sent and received.
        other: The bytes of the other parts.
        attendance: The clients' `Attendance`, each field a vector; None for a plain cohort.
    """
    valid = clients.valid & traffic.with_defaults(valid=clients.valid).valid
    num_valid = tf.reduce_sum(tf.cast(valid, tf.int32))
    traffic = traffic.with_defaults(uploads=num_valid, probability=tf.cast(valid, tf.float32))
    metrics = collections.OrderedDict(
        clients_uploaded=traffic.uploads, clients_dropped=tf.size(valid) - num_valid
    )
    each = collections.OrderedDict(
        examples=clients.examples, loss=clients.loss, valid=valid, probability=traffic.probability
    )
    if attendance is not None:
        metrics["clients_absent"] = tf.reduce_sum(tf.cast(attendance.absent, tf.int32))
        metrics["clients_dropped"] -= metrics["clients_absent"]
        each.update(cohort_probability=attendance.probability, absent=attendance.absent)
    sent = _client_bytes(clients, traffic, other, attendance)
    totals = collections.OrderedDict(totals)
    metrics.update((name, tf.reduce_sum(counts)) for name, counts in sent.items())
    for name in sent:
        metrics[f"total_{name}"] = totals[name] = totals[name] + metrics[name]
    if DOWNLINK_BYTES in sent:
        metrics["total_bytes"] = totals[UPLINK_BYTES] + totals[DOWNLINK_BYTES]
        metrics[CLIENT_SETUP_BYTES] = tf.convert_to_tensor(other.setup, tf.int64)
    metrics["clients"] = collections.OrderedDict(each, **sent)
    return metrics, totals


def _client_bytes(
    clients: ClientSummary, traffic: Traffic, other: OtherBytes, attendance: Attendance | None
) -> dict[str, tf.Tensor]:
    """Returns each client's bytes, for the directions in which they are known."""
    if not traffic.counts_bytes:
        return {}
    up = traffic.uplink + tf.cast(clients.valid, tf.int64) * other.up
    if attendance is not None:
        up = tf.where(attendance.absent, attendance.sent, up)
    if other.down is None:
        return {UPLINK_BYTES: up}
    down = other.down + spread(traffic.downlink, tf.size(up, tf.int64))
    return {UPLINK_BYTES: up, DOWNLINK_BYTES: down}
