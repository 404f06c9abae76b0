"""Chooses the lanes for some clients, and cuts them into chunks that fit the device.

The choice depends on the program, the cohort and the device alone, and on no earlier round. So a
resumed run makes the same choices, and gets the same bits.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fed_runtime.backends.xla.lane_program import LaneProgram
from fed_runtime.batches import Batched
from fed_xla import tables

_SLOTS_PER_LANE = 8
_MAX_LANES = 1024
# Extra lanes cost almost no time until they use this many bytes together, or are this many.
_FILLING_BYTES, _MAX_FREE_LANES = 1 << 28, 16


class Plan(NamedTuple):
    """How many lanes and slots, and the clients that share the slots at a time."""

    lanes: int
    slots: int
    chunks: list[np.ndarray]


def choose(
    program: LaneProgram,
    batches: np.ndarray,
    words: np.ndarray,
    memory_bytes: int,
    cache_words: int,
) -> Plan:
    """Returns the fastest plan whose number of lanes is a power of two, to limit compilations.

    Args:
        program: What the clients run.
        batches: How many batches each client has.
        words: The size of each client's data, at most `cache_words`.
        memory_bytes: What the lanes and slots may take.
        cache_words: The room for one chunk's data.
    """
    working = program.working_bytes + 4 * program.num_bytes("state")
    slot = sum(map(program.num_bytes, ("inputs", "state", "small", "large")))
    per_lane = min(max((memory_bytes - working) // slot, 1), _SLOTS_PER_LANE)
    most = min(max(memory_bytes // (working + per_lane * slot), 1), _MAX_LANES)
    free = min(max(_FILLING_BYTES // working, 1), _MAX_FREE_LANES, most)
    longest_first = np.argsort(-batches, kind="stable")
    ends = np.cumsum(words[longest_first])

    def plan(lanes: int) -> Plan:
        cuts = [0]
        while cuts[-1] < len(batches):
            used = ends[cuts[-1] - 1] if cuts[-1] else 0
            fitting = int(np.searchsorted(ends, used + cache_words, "right"))
            cuts.append(min(cuts[-1] + per_lane * lanes, fitting))
        chunks = [longest_first[first:end] for first, end in itertools.pairwise(cuts)]
        return Plan(lanes, per_lane * lanes, chunks)

    def cost(plan: Plan) -> int:
        steps = sum(tables.num_steps(batches[chunk], plan.lanes) + 1 for chunk in plan.chunks)
        return steps * (plan.lanes + free)

    widest = max(min(most, 2 * len(batches)), free)
    return min((plan(1 << n) for n in range(free.bit_length() - 1, widest.bit_length())), key=cost)


class Batches(NamedTuple):
    """Some clients' batches, one client after another.

    Attributes:
        counts: The rows in each batch.
        owners: The client of each batch.
        rows: Each batch's rows among its client's, as `[batches, batch_rows]`.
    """

    counts: np.ndarray
    owners: np.ndarray
    rows: np.ndarray


def batches_of(clients: Sequence[Batched], batches: np.ndarray, batch_rows: int) -> Batches:
    """Returns the clients' batches, given how many each has."""
    bounds = np.fromiter(itertools.chain.from_iterable([c.bounds for c in clients]), np.int64)
    owners = np.repeat(np.arange(len(clients)), batches)
    places = np.arange(len(owners)) + owners
    starts, counts = bounds[places], bounds[places + 1] - bounds[places]
    offsets = np.arange(batch_rows)
    rows = starts[:, np.newaxis] + offsets * (offsets < counts[:, np.newaxis])
    if any(client.rows is not None for client in clients):
        orders = [np.arange(c.bounds[-1]) if c.rows is None else c.rows for c in clients]
        firsts = np.cumsum([0, *map(len, orders)])
        rows = np.concatenate(orders)[rows + firsts[owners, np.newaxis]]
    return Batches(counts, owners, rows)
