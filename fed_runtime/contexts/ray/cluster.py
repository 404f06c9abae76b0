"""Starts or joins Ray, keeps a pool of workers alive, and stores clients' data once."""

import dataclasses
import functools
import hashlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import cachetools
import numpy as np
import ray

from fed_core.errors import UserError
from fed_runtime.backends.interface import Backend
from fed_runtime.batches import Batched
from fed_runtime.contexts.ray.actor import StoredBatches, Worker, portable

_START_SECONDS = 180


def connect(address: str | None) -> None:
    """Joins the cluster at `address`, or starts a private one that listens on loopback only."""
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # Or Ray warns about it.
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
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


@dataclasses.dataclass(eq=False)
class Member:
    """A worker, and the programs that it has been sent."""

    actor: Any
    programs: set[int] = dataclasses.field(default_factory=set)


class Pool:
    """Workers. One that is lost is replaced in the background, while the others do its work."""

    def __init__(self, size: int, on_gpu: bool, backend: Callable[[], Backend]) -> None:
        make = ray.remote(num_cpus=1, num_gpus=int(on_gpu))(Worker).remote
        self._make = functools.partial(make, backend)
        self._starting: dict[ray.ObjectRef, Member] = {}
        self.members: list[Member] = []
        for _ in range(size):
            self._start_one()
        self._admit(size, _START_SECONDS)

    def _start_one(self) -> None:
        member = Member(self._make())
        self._starting[member.actor.forget.remote()] = member

    def _admit(self, count: int, seconds: float) -> None:
        for ready in ray.wait(list(self._starting), num_returns=count, timeout=seconds)[0]:
            member = self._starting.pop(ready)
            try:
                ray.get(ready)
            except ray.exceptions.RayActorError as error:
                cause = str(error).strip().splitlines()[-1]
                raise UserError(
                    f"A Ray worker did not start ({cause}). Every node needs this fedlean."
                ) from None
            self.members.append(member)

    def member(self, index: int) -> Member:
        """Returns the live worker for a shard."""
        if self._starting:
            wait = not self.members
            self._admit(1 if wait else len(self._starting), _START_SECONDS * wait)
        if not self.members:
            raise UserError(f"Ray had no room for a worker within {_START_SECONDS} s.")
        return self.members[index % len(self.members)]

    def replace(self, member: Member) -> None:
        """Gives up on a worker."""
        if member in self.members:
            self.members.remove(member)
            self._start_one()

    def close(self) -> None:
        """Ends every worker."""
        for member in [*self.members, *self._starting.values()]:
            ray.kill(member.actor)


class DataStore:
    """Puts clients' arrays in Ray's object store once, and keeps the most recently used there."""

    def __init__(self, max_bytes: int) -> None:
        self._stored: cachetools.LRUCache = cachetools.LRUCache(max_bytes, lambda entry: entry[1])
        self.bytes_sent = 0

    def reference(self, value: Any) -> Any:
        """Returns what to send a worker in place of one client's value."""
        if not isinstance(value, Batched):
            return portable(value)
        digest = hashlib.sha256()  # By content, as arrays may be changed in place between rounds.
        for leaf in value.leaves:
            leaf = leaf.astype(bytes) if leaf.dtype.hasobject else leaf
            digest.update(f"{leaf.dtype}{leaf.shape}".encode())
            digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        entry = self._stored.get(key := digest.digest())
        if entry is None:
            entry = ray.put(value.leaves), sum(leaf.nbytes for leaf in value.leaves)
            self.bytes_sent += entry[1]
            if entry[1] <= self._stored.maxsize:
                self._stored[key] = entry
        return StoredBatches(entry[0], value.bounds, value.rows)
