"""Splits a cohort into shards of about equal work, those into chunks, and those into groups."""

import heapq
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from fed_runtime.arguments import Column
from fed_runtime.batches import Batched
from fed_runtime.program import Key, Program

_CLIENT_COST = 8  # A client's fixed work, in examples.
_MAX_CHUNK_CLIENTS = 4096

Group = list[int]  # Clients, by their place in the cohort.
Chunk = list[Group]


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
