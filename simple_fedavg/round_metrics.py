"""Puts together what a round reports, and keeps the byte totals."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from fed_core import measurements as names
from fed_core.imports import tf


class PlainBytes(NamedTuple):
    """What crosses for each client outside the aggregator and the distributor."""

    down: int
    up: int  # The statistics, from valid clients only.


def report(
    totals: Mapping[str, tf.Tensor],
    clients: tuple[tf.Tensor, tf.Tensor, tf.Tensor],
    plain: PlainBytes,
    distributor: Any,
    aggregator: Any,
) -> tuple[collections.OrderedDict, collections.OrderedDict]:
    """Returns the round's metrics and the new totals. Bytes that are unknown have no key.

    Args:
        totals: The bytes of the rounds so far.
        clients: Each client's examples, loss and validity.
        plain: The bytes that no measurement includes.
        distributor: Its measurements, or None if the broadcast is plain.
        aggregator: Its measurements.
    """
    examples, loss, valid = clients
    own = aggregator if isinstance(aggregator, Mapping) else {}
    sent_statistics = tf.cast(valid, tf.int64)
    valid &= own.get(names.CLIENT_VALID, True)
    num_valid = tf.reduce_sum(tf.cast(valid, tf.int32))
    metrics = collections.OrderedDict(
        clients_uploaded=own.get(names.CLIENTS_UPLOADED, num_valid),
        clients_dropped=tf.size(valid) - num_valid,
    )
    each = collections.OrderedDict(examples=examples, loss=loss, valid=valid)
    each["probability"] = own.get(names.CLIENT_PROBABILITY, tf.cast(valid, tf.float32))
    if names.counts_bytes(aggregator):
        each["uplink_bytes"] = own[names.CLIENT_UPLINK_BYTES] + sent_statistics * plain.up
        metrics[names.UPLINK_BYTES] = tf.reduce_sum(each["uplink_bytes"])
        down = own[names.DOWNLINK_BYTES] + tf.size(valid, tf.int64) * plain.down
        if distributor is None:
            metrics[names.DOWNLINK_BYTES] = down
        elif isinstance(distributor, Mapping) and names.DOWNLINK_BYTES in distributor:
            metrics[names.DOWNLINK_BYTES] = down + distributor[names.DOWNLINK_BYTES]
    totals = collections.OrderedDict(totals)
    for name in totals:
        if name in metrics:
            metrics[f"total_{name}"] = totals[name] = totals[name] + metrics[name]
    metrics.update(clients=each, distributor=distributor or (), aggregator=aggregator)
    return metrics, totals
