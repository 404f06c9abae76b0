"""The kernel of `fed_core.order_statistics.mean_of_ranks`, for many short columns.

TensorFlow sorts one column at a time, and mispredicts a branch at most comparisons. Batcher's
odd-even merge sort compares the same rows whatever the values, so it sorts a block of columns with
vector instructions, in the cache. The JAX that TFF requires compiles that loop for the CPU.
"""

import functools
import logging
import os
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from fed_core.imports import tf

_BLOCK = 256  # Columns that are sorted together.
_MIN_VALUES = 1 << 19  # NumPy sorts fewer in less time than a new shape takes to compile.
_MAX_ROWS = 1024  # A network's size grows faster than a sort's work.

Pairs = list[tuple[int, int]]


def mean_of_ranks(rows: tf.Tensor, first: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
    """Adds the kernel to the graph being traced."""

    def run(rows: tf.Tensor, first: tf.Tensor, stop: tf.Tensor) -> np.ndarray:
        return of_array(np.asarray(rows), int(first), int(stop))

    mean = tf.py_function(run, [rows, first, stop], rows.dtype)
    mean.set_shape(rows.shape[1:])
    return mean


def of_array(rows: np.ndarray, first: int, stop: int, threads: int | None = None) -> np.ndarray:
    """Returns `sort(column)[first:stop].mean()` for each column, the same on any `threads`."""
    count, width = rows.shape
    if rows.dtype != np.float32 or rows.size < _MIN_VALUES or count > _MAX_ROWS:
        return np.sort(rows, 0)[first:stop].mean(0)
    kernel, shared = _compiled(count, width, first, stop), jax.device_put(rows, _cpu())
    blocks = -(-width // _BLOCK)
    ends = np.linspace(0, blocks, min(threads or _cores(), blocks) + 1).astype(np.int32)

    def part(begin: np.int32, end: np.int32) -> np.ndarray:
        return np.asarray(kernel(shared, begin, end))[begin * _BLOCK : end * _BLOCK]

    with futures.ThreadPoolExecutor(len(ends) - 1) as pool:
        return np.concatenate(list(pool.map(part, ends[:-1], ends[1:])))


def _cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def _cpu() -> Any:
    """Starts JAX without its warning that it found no GPU, which users would take for ours."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return jax.devices("cpu")[0]
    finally:
        logging.disable(level)


@functools.lru_cache(256)
def _compiled(count: int, width: int, first: int, stop: int) -> Callable[..., Any]:
    """Returns (rows, first block, block to stop at) -> the means, of which those are filled in."""
    pairs, kept = network(count, first, stop)
    # The loop reads one pair ahead. Unsigned indices spare it a test for negative ones.
    pairs_of, kept_at = np.array([*pairs, (0, 0)], np.uint32), np.array(kept, np.uint32)

    def pair(block: Any, step: Any) -> tuple[Any, Any]:
        return tuple(lax.dynamic_index_in_dim(block, i) for i in jnp.asarray(pairs_of)[step])

    def compare(step: Any, state: Any) -> Any:
        # Rows that were read in the turn before are copies, so XLA can write the block in place.
        block, (a, b) = state
        low, high = jnp.asarray(pairs_of)[step]
        block = lax.dynamic_update_index_in_dim(block, jnp.where(a < b, a, b), low, 0)
        block = lax.dynamic_update_index_in_dim(block, jnp.where(a > b, a, b), high, 0)
        return block, pair(block, step + 1)

    def kernel(rows: Any, begin: Any, end: Any) -> Any:
        def sort_block(index: Any, means: Any) -> Any:
            # A last block that would reach past the end is moved back, both here and in `means`.
            block = lax.dynamic_slice_in_dim(rows, index * _BLOCK, _BLOCK, 1)
            steps = np.uint32(0), np.uint32(len(pairs))
            block, _ = lax.fori_loop(*steps, compare, (block, pair(block, 0)))

            def add(place: Any, total: Any) -> Any:
                return total + block[jnp.asarray(kept_at)[place]]

            total = lax.fori_loop(0, len(kept), add, jnp.zeros(_BLOCK, np.float32))
            return lax.dynamic_update_slice_in_dim(means, total / len(kept), index * _BLOCK, 0)

        return lax.fori_loop(begin, end, sort_block, jnp.zeros(width, np.float32))

    rows, index = jax.ShapeDtypeStruct((count, width), np.float32), np.int32(0)
    with jax.default_device(_cpu()):
        return jax.jit(kernel).lower(rows, index, index).compile()


def network(count: int, first: int, stop: int) -> tuple[Pairs, list[int]]:
    """Returns the comparisons that isolate ranks `first` to `stop`, and the rows those end in.

    A comparison leaves the lesser value in the first row of its pair. One that only orders two
    values on the same side of both cuts is left out.
    """
    order, pairs = _sort(list(range(count)))
    side = {row: (rank >= first) + (rank >= stop) for rank, row in enumerate(order)}
    needed = []
    for low, high in reversed(pairs):
        if low not in side or side[low] != side.get(high):
            needed.append((low, high))
            side.pop(low, None)
            side.pop(high, None)
    return needed[::-1], order[first:stop]


def _sort(rows: list[int]) -> tuple[list[int], Pairs]:
    """Returns the rows from least to greatest value, and the comparisons that make that true."""
    if len(rows) < 2:
        return rows, []
    half = len(rows) // 2
    (left, left_pairs), (right, right_pairs) = _sort(rows[:half]), _sort(rows[half:])
    order, pairs = _merge(left, right)
    return order, left_pairs + right_pairs + pairs


def _merge(left: list[int], right: list[int]) -> tuple[list[int], Pairs]:
    if not (left and right):
        return left + right, []
    if len(left) == len(right) == 1:
        return left + right, [(left[0], right[0])]
    even, even_pairs = _merge(left[::2], right[::2])
    odd, odd_pairs = _merge(left[1::2], right[1::2])
    pairs = list(zip(odd, even[1:]))
    middle = [row for pair in pairs for row in pair]
    order = [even[0], *middle, *odd[len(pairs) :], *even[1 + len(pairs) :]]
    return order, even_pairs + odd_pairs + pairs
