"""Splits a cohort into shards, and runs one shard's part of each phase, a chunk at a time."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime import values
from fed_runtime.arguments import Column
from fed_runtime.batches import Batched
from fed_runtime.functions import Cancellation
from fed_runtime.program import Key, Phase, Program

_CLIENT_COST = 8  # A client's fixed work, in examples.
_MAX_CHUNK_CLIENTS = 4096

Group = list[int]  # Clients, by their place in the cohort.
Chunk = list[Group]


class ClientError(UserError):
    """A computation failed at a client. `client` is its place in the cohort."""

    def __init__(self, client: int, cause: str) -> None:
        super().__init__(client, cause)
        self.client, self.cause = client, cause

    def __str__(self) -> str:
        return f"Client {self.client} of the cohort failed: {self.cause}"


def _cause_of(error: tf.errors.OpError) -> str:
    """Returns what TensorFlow has to say, without the names of nodes that the user never made."""
    lines = [line.strip() for line in error.message.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith("[["))
    return text.rpartition("}} ")[2].partition(" [Op:")[0]


def split(
    program: Program, columns: Mapping[Key, Column], count: int, num_shards: int, chunk_bytes: int
) -> list[list[Chunk]]:
    """Returns shards of about equal examples. The same cohort is always split the same way."""
    packed = [c.clients for c in columns.values() if count and isinstance(c.clients[0], Batched)]
    shapes = list(zip(*([c.bounds for c in clients] for clients in packed))) or [()] * count
    width = min(
        (phase.width for phase in program.phases if phase.reads_batches), default=_MAX_CHUNK_CLIENTS
    )
    width = 1 if program.ordered else min(width, -(-count // num_shards))

    alike: dict[Any, Group] = {}
    for client, shape in enumerate(shapes):
        alike.setdefault(shape if width > 1 else client, []).append(client)
    groups = []
    for clients in alike.values():
        size = max(1, sum(_num_bytes(column.clients[clients[0]]) for column in columns.values()))
        step = max(1, min(width, chunk_bytes // size))
        cost = _CLIENT_COST + sum(bounds[-1] for bounds in shapes[clients[0]])
        parts = [clients[i : i + step] for i in range(0, len(clients), step)]
        groups += [_Sized(part, cost * len(part), size * len(part)) for part in parts]
    assign = _in_order if program.ordered else _largest_first
    return [_chunks(shard, chunk_bytes) for shard in assign(groups, num_shards) if shard]


class _Sized(NamedTuple):
    clients: Group
    cost: int
    num_bytes: int


def _num_bytes(value: Any) -> int:
    if isinstance(value, Batched):
        return sum(leaf[:1].nbytes for leaf in value.leaves) * value.bounds[-1]
    return getattr(value, "nbytes", 0)


def _largest_first(groups: list[_Sized], count: int) -> list[list[_Sized]]:
    shards: list[list[_Sized]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for group in sorted(groups, key=lambda group: -group.cost):
        load, index = loads[0]
        shards[index].append(group)
        heapq.heapreplace(loads, (load + group.cost, index))
    return shards


def _in_order(groups: list[_Sized], count: int) -> list[list[_Sized]]:
    shards: list[list[_Sized]] = [[] for _ in range(count)]
    total = sum(group.cost for group in groups)
    for group, end in zip(groups, itertools.accumulate(group.cost for group in groups)):
        shards[(2 * end - group.cost) * count // (2 * total)].append(group)
    return shards


def _chunks(groups: list[_Sized], chunk_bytes: int) -> list[Chunk]:
    chunks: list[Chunk] = []
    size = clients = 0
    for group in groups:
        size, clients = size + group.num_bytes, clients + len(group.clients)
        if not chunks or size > chunk_bytes or clients > _MAX_CHUNK_CLIENTS:
            chunks.append([])
            size, clients = group.num_bytes, len(group.clients)
        chunks[-1].append(group.clients)
    return chunks


class Shard:
    """Some clients, with the values that they hold from one phase to the next.

    Args:
        chunks: The clients.
        columns: The argument's leaves, each indexed by a client's place in the cohort.
    """

    def __init__(self, chunks: list[Chunk], columns: Mapping[Key, Any]) -> None:
        self._chunks, self._columns = chunks, columns
        self._held: list[dict[Key, tf.Tensor]] = [{} for _ in chunks]
        self.cancellation = Cancellation()

    def run(
        self, phase: Phase, shared: Sequence[tf.Tensor], totals: Sequence[tf.Tensor]
    ) -> tuple[Sequence[tf.Tensor], dict[Key, list[Any]]]:
        """Returns the accumulators after these clients, and what is fetched, by chunk."""
        fetched: dict[Key, list[Any]] = {key: [] for key in phase.fetched}
        for chunk, held in zip(self._chunks, self._held):
            clients = [client for group in chunk for client in group]
            feeds = []
            for key, form in phase.columns.items():
                feeds += (
                    [held[key]]
                    if key in held
                    else form.pack([self._columns[key][c] for c in clients])
                )
            if phase.reads_batches:
                bounds = [0, *itertools.accumulate(map(len, chunk))]
            else:
                bounds = [*range(0, len(clients), phase.width), len(clients)]
            outputs = self._call(phase, bounds, [*shared, *totals, *feeds], clients)
            totals = outputs[: len(totals)]
            held.update(zip(phase.kept, outputs[len(totals) :]))
            for key, parts in fetched.items():
                parts.append(phase.kept[key].unpack([held[key]]))
            for key in phase.released:
                held.pop(key, None)
        return totals, fetched

    def _call(
        self, phase: Phase, bounds: list[int], args: list[tf.Tensor], clients: list[int]
    ) -> Any:
        def run(bounds: list[int]) -> list[tf.Tensor]:
            groups = values.to_tensor(np.array(bounds, np.int32))
            return phase.loop([groups, *args], self.cancellation)

        try:
            return run(bounds)
        except tf.errors.OpError:
            for place in np.argsort(clients):  # The loop does not say at which client it stopped.
                try:
                    run([place, place + 1])
                except tf.errors.OpError as error:
                    raise ClientError(clients[place], _cause_of(error)) from error
            raise
