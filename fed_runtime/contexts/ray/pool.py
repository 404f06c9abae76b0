"""Keeps Ray's actors alive, with as many at work as the cluster has room for."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray

from fed_core.errors import UserError
from fed_runtime.backends.interface import Backend
from fed_runtime.contexts.ray.actor import Worker

# The errors with which Ray reports that an actor is gone. They share no base but `RayError`.
LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.ObjectLostError,
)
_USUAL_START_SECONDS = 30
_MAX_START_SECONDS = 180

_log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Member:
    """A worker, and the programs that it has been sent."""

    actor: Any
    is_second_try: bool
    programs: set[int] = dataclasses.field(default_factory=set)


class Pool:
    """A pool of Ray actors. While one is lost or waits for resources, the others do its work.

    Attributes:
        size: How many it asks Ray for: `workers`, or else the most that the cluster has ever fit.
        members: Those that have started.
    """

    def __init__(self, workers: int | None, on_gpu: bool, backend: Callable[[], Backend]) -> None:
        self._needs = ["CPU", "GPU"] if on_gpu else ["CPU"]
        make = ray.remote(num_cpus=1, num_gpus=int(on_gpu))(Worker).remote
        self._make = functools.partial(make, backend)
        self._starting: dict[ray.ObjectRef, Member] = {}
        self.members: list[Member] = []
        self._capacity = self._fitting(ray.cluster_resources())
        self.size, self._may_grow = workers or max(1, self._capacity), workers is None
        free = min(self.size, self._fitting(ray.available_resources()))
        try:
            self._fill()
            self._await_one(has_room=free > 0)
            self._admit(free - len(self.members), _USUAL_START_SECONDS)
        except BaseException:  # Ctrl-C too: waiting actors would take the room once there is some.
            self.close()
            raise
        if len(self.members) < self.size:
            _log.warning(
                f"{len(self.members)} of {self.size} Ray workers have started. They do all the "
                "work until the cluster has room for the others."
            )

    def use_new_nodes(self) -> None:
        """Starts workers if the cluster has grown since the last call, and does not wait."""
        before, self._capacity = self._capacity, self._fitting(ray.cluster_resources())
        if self._may_grow and self._capacity > self.size:
            self.size = self._capacity
            _log.info(
                f"The Ray cluster has grown to {self.size} workers, so sums now round differently. "
                "To fix their number, give --threads, or `workers` to set_ray_context."
            )
        if self._capacity > before:  # Not always, or one that cannot start is tried without end.
            self._fill()

    def _fitting(self, resources: Mapping[str, float]) -> int:
        """Returns how many workers these resources are enough for."""
        return int(min(resources.get(name, 0) for name in self._needs))

    def _fill(self) -> None:
        """Asks for the missing workers. Ray holds back those that have no room yet."""
        for _ in range(self.size - len(self.members) - len(self._starting)):
            self._start_one()

    def _start_one(self, is_second_try: bool = False) -> None:
        member = Member(self._make(), is_second_try)
        self._starting[member.actor.ping.remote()] = member

    def _await_one(self, has_room: bool) -> None:
        """Waits for a first worker, and logs a warning if that takes unusually long."""
        self._admit(1, _USUAL_START_SECONDS if has_room else 2)
        if not self.members:
            _log.warning(
                f"Waiting up to {_MAX_START_SECONDS} s for a Ray worker, which needs a free "
                f"{' and '.join(self._needs)}. `ray status` shows what is in use."
            )
            self._admit(1, _MAX_START_SECONDS)
        if not self.members:
            raise UserError(
                f"Ray had no room for a worker within {_MAX_START_SECONDS} s. Free a "
                f"{' and a '.join(self._needs)} of the cluster, or use the local runtime."
            )

    def _admit(self, count: int, seconds: float) -> None:
        """Adds up to `count` workers to `members`, as they start within `seconds`."""
        wanted, deadline = len(self.members) + count, time.monotonic() + seconds
        while self._starting and len(self.members) < wanted:
            ready, _ = ray.wait(list(self._starting), timeout=max(0, deadline - time.monotonic()))
            if not ready:
                return
            member = self._starting.pop(ready[0])
            try:
                ray.get(ready[0])
            except LOST as error:
                self._did_not_start(member, error)
            else:
                self.members.append(member)

    def _did_not_start(self, member: Member, error: Exception) -> None:
        """Tries once more, since Ray places actors on a dead node until it notices the loss."""
        ray.kill(member.actor)
        is_broken = getattr(error, "actor_init_failed", False)
        out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
        if not (is_broken or out_of_memory or member.is_second_try):
            self._start_one(is_second_try=True)
        elif is_broken or not self.members:
            raise UserError(f"A Ray worker did not start: {_cause_of(error)}") from None
        else:
            _log.warning(f"Going on without a worker that did not start: {_cause_of(error)}")

    def member(self, index: int) -> Member:
        """Returns the worker for a shard."""
        if not self.members:
            if not self._starting:  # An earlier start has failed; its cause may have passed.
                self._start_one()
            self._await_one(has_room=True)
        self._admit(len(self._starting), 0)
        return self.members[index % len(self.members)]

    def replace(self, member: Member) -> None:
        """Replaces a lost worker, and any others that no longer answer."""
        if member not in self.members:
            return
        lost = [member]
        for other, reply in [(m, m.actor.ping.remote()) for m in self.members if m is not member]:
            try:
                ray.get(reply)
            except LOST:
                lost.append(other)
        for each in lost:
            self.members.remove(each)
            ray.kill(each.actor)  # If it is only out of reach, it still holds its core.
            self._start_one()

    def close(self) -> None:
        """Ends every worker."""
        for member in [*self.members, *self._starting.values()]:
            ray.kill(member.actor)


def _cause_of(error: Exception) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "its node ran out of memory. Use fewer workers, or nodes with more memory."
    return f"{str(error).strip().splitlines()[-1]} (Every node needs this fedlean.)"
