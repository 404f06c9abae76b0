"""Starts or joins Ray, and stores clients' data once."""

import logging
import os
import signal
import socket
import threading
from typing import Any

import cachetools
import ray

from fed_core.errors import UserError
from fed_runtime.batches import Batched
from fed_runtime.contexts.ray.actor import StoredBatches, portable

_ENVIRONMENT = {
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # Or Ray warns about it.
    # A task on a node that goes silent fails only when a ping does, by default after 5 + 2 minutes.
    # Ray's servers hang up on a caller that pings more than once a minute.
    "RAY_grpc_client_keepalive_time_ms": "65000",
    "RAY_grpc_client_keepalive_timeout_ms": "55000",
}


def connect(address: str | None) -> None:
    """Joins the cluster at `address`, or starts a private one that listens on loopback only."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if address == "auto":  # Ray reads it too, but would not check it.
        address = os.environ.get("RAY_ADDRESS") or address
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    elif "://" in address:
        raise UserError(
            f"{address!r} is an address of Ray Client or of the dashboard, which fedlean does not "
            "use. Run it on a node of the cluster, directly or with `ray job submit`, and give "
            "the address auto or the head's HOST:PORT (port 6379 by default)."
        )
    elif address != "auto":
        _check_reachable(address)
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address or "local", **options)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Cannot join Ray at {address}: {error}") from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's would exit before a run is saved.


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for many minutes."""
    name, _, port = address.rpartition(":")
    try:
        socket.create_connection((name.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"No Ray cluster answers at {address!r} ({error}). Give the HOST:PORT that "
            f"`ray start --head` printed, or no address for a private instance."
        ) from None


class DataStore:
    """Puts clients' arrays in Ray's object store once, and keeps the most recently used there."""

    def __init__(self, max_bytes: int) -> None:
        self._stored: cachetools.LRUCache = cachetools.LRUCache(max_bytes, lambda entry: entry[1])
        self.bytes_sent = 0

    def reference(self, value: Any) -> Any:
        """Returns what to send a worker in place of one client's value."""
        if not isinstance(value, Batched):
            return portable(value)
        # By content, as arrays may be changed in place between rounds.
        entry = self._stored.get(key := value.content())
        if entry is None:
            entry = ray.put(value.leaves), sum(leaf.nbytes for leaf in value.leaves)
            self.bytes_sent += entry[1]
            if entry[1] <= self._stored.maxsize:
                self._stored[key] = entry
        return StoredBatches(entry[0], value.bounds, value.rows)
