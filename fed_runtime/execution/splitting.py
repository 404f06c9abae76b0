"""Splits a cohort into shards of about equal work, those into chunks, and those into groups."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_runtime.batches import Batched

_CLIENT_COST = 8  # A client's fixed work, in examples.
MAX_CHUNK_CLIENTS = 4096

Group = list[int]  # Clients, by their place in the cohort.
Chunk = list[Group]


class Grouping(NamedTuple):
    """What a compiled program allows.

    Attributes:
        width: How many clients with batches of the same sizes may form a group.
        ordered: Whether the clients must be folded in the cohort's order.
        chunk_bytes: How much client data is packed at a time.
    """

    width: int
    ordered: bool
    chunk_bytes: int


def clients_of(chunks: Iterable[Chunk]) -> list[int]:
    """Returns a shard's clients in the order in which it works on them."""
    return [client for chunk in chunks for group in chunk for client in group]


def in_cohort_order(pieces: list[Any], places: np.ndarray) -> Any:
    """Joins arrays or lists of clients' values. Client i's is at `places[i]` among them all."""
    if pieces and all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)[places]
    clients = [value for piece in pieces for value in piece]
    return [clients[place] for place in places]


def split(
    grouping: Grouping, columns: Sequence[Sequence[Any]], count: int, num_shards: int
) -> list[list[Chunk]]:
    """Returns shards of about equal examples. The same cohort is always split the same way."""
    width, ordered, chunk_bytes = grouping
    packed = [column for column in columns if count and isinstance(column[0], Batched)]
    shapes = list(zip(*([c.bounds for c in clients] for clients in packed))) or [()] * count
    width = 1 if ordered else min(width, -(-count // num_shards))

    alike: dict[Any, Group] = {}
    for client, shape in enumerate(shapes):
        alike.setdefault(shape if width > 1 else client, []).append(client)
    groups = []
    for clients in alike.values():
        size = max(1, sum(_num_bytes(column[clients[0]]) for column in columns))
        step = max(1, min(width, chunk_bytes // size))
        cost = _CLIENT_COST + sum(bounds[-1] for bounds in shapes[clients[0]])
        parts = [clients[i : i + step] for i in range(0, len(clients), step)]
        groups += [_Sized(part, cost * len(part), size * len(part)) for part in parts]
    assign = _in_order if ordered else _largest_first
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
        if not chunks or size > chunk_bytes or clients > MAX_CHUNK_CLIENTS:
            chunks.append([])
            size, clients = group.num_bytes, len(group.clients)
        chunks[-1].append(group.clients)
    return chunks
