"""Runs one client's three functions for a chunk of clients, as many at once as there are lanes.

    begin(shared, inputs) -> state
    step(shared, state, rows in the batch, batch) -> state
    finish(shared, inputs, state) -> (terms of sums, small values, large values)

Each client's state has a slot on the device. At each step a lane reads the slot that the table
names, advances it by one batch, and writes it back. The numbers of clients and of steps are
arguments, so one compiled program serves every cohort.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fed_xla import device_records, hlo, tables
from fed_xla.records import Layout

Arrays = list[jax.Array]
_TABLE_WORDS = 1 << 16  # A longer table takes several calls.
_MIN_STEPS, _MAX_STEPS = 4, 256


class Program:
    """The three functions of one phase of a computation, compiled for each number of lanes.

    Args:
        program: The three functions as HLO, `batch_rows`, and the specs of the records `shared`,
            `inputs`, `row`, `state`, `sums`, `small`, `large` and `constants`.
        constants: The record of the HLO's constants.
        near_host: The sharding of the results that the host reads: pinned memory on a GPU.
    """

    def __init__(self, program: dict[str, Any], constants: np.ndarray, near_host: Any) -> None:
        self._near_host = near_host
        self._layouts = {name: Layout(specs) for name, specs in program["records"].items()}
        literals = self._layouts["constants"].views(constants)
        self._functions = {k: hlo.Module(v, literals) for k, v in program["functions"].items()}
        self._batch_rows = program["batch_rows"]
        self._compiled: dict[tuple[int, int], tuple[Callable, Callable]] = {}
        self._lanes = self._slots = 0
        self._states: Arrays = []

    def prepare(self, lanes: int, slots: int) -> bool:
        """Sets the numbers of lanes and slots. Returns whether that needs a new compilation."""
        is_new = (lanes, slots) not in self._compiled
        if is_new:
            fields = self._layouts["state"].fields
            empty = lambda: [jnp.zeros((slots, *shape), dtype) for dtype, shape, *_ in fields]
            advance = jax.jit(
                functools.partial(self._advance, lanes),
                donate_argnums=0,
                out_shardings=(None, self._near_host, None),
            )
            # The states start as committed to the device as `advance` returns them. Were they not,
            # its second call would compile it again.
            on_device = jax.sharding.SingleDeviceSharding(*self._near_host.device_set)
            self._compiled[lanes, slots] = jax.jit(empty, out_shardings=on_device), advance
        if (lanes, slots) != (self._lanes, self._slots):
            self._lanes, self._slots, self._states = lanes, slots, []
            self._states = self._compiled[lanes, slots][0]()
        return is_new

    def run(
        self, cache: jax.Array, shared: Any, inputs: Any, table: np.ndarray, clients: int
    ) -> tuple[jax.Array, jax.Array]:
        """Trains a chunk. Returns its sums and small values as one array, and its large values."""
        step_words = self._lanes * (tables.ROWS + self._batch_rows)
        room = step_words * min(max(_TABLE_WORDS // step_words, _MIN_STEPS), _MAX_STEPS)
        firsts = range(0, max(len(table), 1), room)
        inputs = np.resize(inputs, (self._slots, self._layouts["inputs"].words))
        shared, inputs = jax.device_put((shared, inputs if inputs.size else None))
        blocks = -(-clients // self._lanes)
        for first in firsts:
            part = table[first : first + room]
            counts = [
                blocks * (first == 0),
                len(part) // step_words,
                blocks * (first == firsts[-1]),
            ]
            plan = np.empty(4 + room, np.int32)
            plan[:4], plan[4 : 4 + len(part)] = [clients, *counts], part
            advance = self._compiled[self._lanes, self._slots][1]
            self._states, results, large = advance(self._states, cache, shared, inputs, plan)
        return results, large

    def _advance(
        self, lanes: int, states: Arrays, cache: jax.Array, shared: Any, inputs: Any, plan: Any
    ) -> tuple[Arrays, jax.Array, jax.Array]:
        """Begins, steps and finishes clients, as far as the first four entries of `plan` say."""
        clients, to_begin, steps, to_finish = plan[:4]
        table = plan[4:].reshape(-1, lanes, tables.ROWS + self._batch_rows)
        layouts, slots = self._layouts, len(states[0])
        shared = device_records.unpack(layouts["shared"], shared)
        in_lanes = functools.partial(jax.vmap, axis_name=hlo.LANES)

        def call(name: str, client: jax.Array, *state: jax.Array) -> Arrays:
            own = [] if inputs is None else device_records.unpack(layouts["inputs"], inputs[client])
            return self._functions[name](*shared, *own, *state)

        def block(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Returns a block's clients, and which are real. Spare lanes repeat the last one."""
            wanted = index * lanes + jnp.arange(lanes, dtype=jnp.int32)
            return jnp.minimum(wanted, clients - 1), wanted < clients

        def put(buffers: Arrays, rows: Arrays, index: jax.Array) -> Arrays:
            update = lax.dynamic_update_slice_in_dim
            return [update(buffer, new, index * lanes, 0) for buffer, new in zip(buffers, rows)]

        def begin(index: jax.Array, states: Arrays) -> Arrays:
            return put(states, in_lanes(functools.partial(call, "begin"))(block(index)[0]), index)

        def read_row(offset: jax.Array) -> Arrays:
            words = lax.dynamic_slice(cache, [offset], [layouts["row"].words])
            return device_records.unpack(layouts["row"], words)

        def step_lane(cell: jax.Array, state: Arrays) -> Arrays:
            batch = jax.vmap(read_row)(cell[tables.ROWS :])
            return self._functions["step"](*shared, *state, cell[tables.COUNT], *batch)

        def step(index: jax.Array, states: Arrays) -> Arrays:
            cells = table[index]
            stepped = in_lanes(step_lane)(cells, _gather(states, cells[:, tables.READ]))
            return [
                slots.at[cells[:, tables.WRITE]].set(new, mode="drop", unique_indices=True)
                for slots, new in zip(states, stepped)
            ]

        def finish_lane(client: jax.Array, is_real: jax.Array, state: Arrays) -> Any:
            results = iter(call("finish", client, *state))
            terms, *kept = ([next(results) for _ in layouts[name].fields] for name in _RESULTS)
            terms = [jnp.where(is_real, term, jnp.zeros_like(term)) for term in terms]
            return terms, [device_records.pack(values) for values in kept]

        def finish(index: jax.Array, results: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            chosen, is_real = block(index)
            terms, kept = in_lanes(finish_lane)(chosen, is_real, _gather(states, chosen))
            sums = [total + term.sum(0, term.dtype) for total, term in zip(results[0], terms)]
            return sums, put(results[1], kept, index)

        states = lax.fori_loop(np.int32(0), to_begin, begin, states)
        states = lax.fori_loop(np.int32(0), steps, step, states)
        sums = [jnp.zeros(shape, dtype) for dtype, shape, *_ in layouts["sums"].fields]
        kept = [jnp.zeros((slots, layouts[name].words), jnp.uint32) for name in _RESULTS[1:]]
        sums, (small, large) = lax.fori_loop(np.int32(0), to_finish, finish, (sums, kept))
        return states, jnp.concatenate([device_records.pack(sums), small.ravel()]), large


_RESULTS = ("sums", "small", "large")


def _gather(states: Arrays, slots: jax.Array) -> Arrays:
    return [state.at[slots].get(mode="promise_in_bounds") for state in states]
