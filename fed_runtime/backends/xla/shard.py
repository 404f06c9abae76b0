"""Runs one device's share of a cohort: some parts of each phase there, and the rest on the host."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.compat import private
from fed_runtime import values
from fed_runtime.backends.interface import (
    ClientError,
    Columns,
    CompiledPhase,
    Outcome,
    Shard,
    Tensors,
)
from fed_runtime.backends.tf_graph.compiler import Loop
from fed_runtime.backends.tf_graph.shard import CpuShard
from fed_runtime.backends.xla.device import Device, Hold
from fed_runtime.backends.xla.lane_program import LaneProgram
from fed_runtime.execution import splitting
from fed_runtime.execution.columns import Form
from fed_runtime.execution.threads import Cancellation, Threads
from fed_runtime.ir.nodes import Key
from fed_xla.records import Layout, Records

_WAVE_BYTES = 2 << 30  # The large values of a wave's clients may all come to the host at once.
_TOO_LARGE = "clients with more data than cache_bytes, and those drawn with them"
_log = logging.getLogger(__name__)


class CompiledPart(NamedTuple):
    """A compiled `placement.Part`. A device part keeps a CPU `loop` too, to explain failures."""

    loop: Loop
    lanes: LaneProgram | None
    gates: dict[Key, Key]


class Work(NamedTuple):
    """One phase: its parts, the forms of the clients' values, and those not needed after it."""

    parts: list[CompiledPart]
    forms: dict[Key, Form]
    released: list[Key]
    notes: list[str]  # The `Program.notes` of its program.


@dataclasses.dataclass
class Host:
    """The threads and cores that shards use for their work on the CPU."""

    threads: Threads
    cores: int
    _warned: set[str] = dataclasses.field(default_factory=set)

    def warn_once(self, text: str) -> None:
        """Logs that some work falls back to the CPU, unless that has been logged before."""
        if text not in self._warned:
            self._warned.add(text)
            _log.warning("On the CPU: %s.", text)


class XlaShard(Shard):
    """Runs its clients in groups called waves, each through a whole phase, to bound the memory."""

    def __init__(
        self,
        device: Device,
        host: Host,
        grouping: splitting.Grouping,
        clients: list[int],
        columns: Columns,
    ) -> None:
        self._new_wave = functools.partial(_Wave, device, host, grouping, columns)
        self._device, self._clients = device, clients
        self._waves: list[_Wave] = []
        self._cancellation = Cancellation()

    def run(self, phase: CompiledPhase, shared: Tensors, starts: Tensors) -> Outcome:
        if not self._waves:
            large = sum(part.lanes.num_bytes("large") for part in phase.work.parts if part.lanes)
            size, clients = max(1, _WAVE_BYTES // max(large, 1)), self._clients
            firsts = range(0, len(clients), size)
            self._waves = [self._new_wave(clients[first : first + size]) for first in firsts]
        totals: list[Tensors] = []
        fetched: dict[Key, list[Any]] = {key: [] for key in phase.fetched}
        with self._device.lock:
            for wave in self._waves:
                if self._cancellation.is_cancelled:
                    raise InterruptedError
                totals += wave.run(phase.work, shared, starts)
                totals = [phase.merged(shared, totals, self._cancellation)]
                for key, pieces in fetched.items():
                    pieces.append(wave.values(key, phase.work.forms[key]))
                wave.release(phase.work.released)
        return Outcome(totals[0], fetched)

    def close(self) -> None:
        self._cancellation.start_cancel()
        for wave in self._waves:
            wave.close()


@dataclasses.dataclass
class _Held:
    """The large values that a chunk's clients have on the device, and those already fetched."""

    hold: Hold
    layout: Layout
    keys: list[Key]
    clients: list[int]
    fetched: dict[int, list[np.ndarray]] = dataclasses.field(default_factory=dict)


class _Wave:
    """A group of clients, numbered from 0. Values are in `_columns`, `_held` or `_shards`."""

    def __init__(
        self,
        device: Device,
        host: Host,
        grouping: splitting.Grouping,
        columns: Columns,
        clients: list[int],
    ) -> None:
        self._device, self._host, self._grouping, self._clients = device, host, grouping, clients
        self._columns: dict[Key, Any] = {
            key: [column[client] for client in clients] for key, column in columns.items()
        }
        self._arguments = list(self._columns.values())
        self._held: list[_Held] = []
        self._shards: list[CpuShard] = []
        self._places = np.empty(0, int)
        self._is_closed = False

    def run(self, work: Work, shared: Tensors, starts: Tensors) -> list[Tensors]:
        """Runs a phase, and returns accumulators that remain to be merged."""
        totals: list[Tensors] = [{}]
        for part in work.parts:
            sums = self._on_device(part.lanes, work, shared, starts) if part.lanes else None
            partial = self._on_host(part, work.forms, shared, starts) if sums is None else [sums]
            totals += [{} for _ in partial[len(totals) :]]
            for total, more in zip(totals, partial):
                total.update(more)
        return [{**starts, **total} for total in totals]

    def values(self, key: Key, form: Form) -> Any:
        """Returns each client's value."""
        self._fetch(key, None)
        if key in self._columns:
            return self._columns[key]
        pieces = [piece for shard in self._shards for piece in shard.read(key, form)]
        return splitting.in_cohort_order(pieces, self._places)

    def release(self, keys: Sequence[Key]) -> None:
        """Frees values that no later phase needs, and fetches the rest if the device is full."""
        for key in keys:
            self._columns.pop(key, None)
        for shard in self._shards:
            shard.release(keys)
        for held in self._held:
            held.keys = [(-1, -1) if key in keys else key for key in held.keys]
        is_short = self._device.held_bytes > self._device.memory_bytes // 4
        wanted = {key for held in self._held for key in held.keys} - {(-1, -1)}
        for key in wanted if is_short else ():
            self._fetch(key, None)
        if is_short or not wanted:
            self._let_go()

    def close(self) -> None:
        """Stops the work, and frees the device."""
        self._is_closed = True
        for shard in self._shards:
            shard.close()
        self._let_go()

    def _let_go(self) -> None:
        held, self._held = self._held, []
        for each in held:
            self._device.let_go(each.hold)

    def _on_device(
        self, program: LaneProgram, work: Work, shared: Tensors, starts: Tensors
    ) -> Tensors | None:
        """Returns the sums, or None if the host must do this part instead."""
        data, layouts, contents = self._columns[program.data], program.layouts, program.contents
        if (plan := self._device.plan(program, data)) is None:
            if _TOO_LARGE not in work.notes:
                work.notes.append(_TOO_LARGE)
                self._host.warn_once(_TOO_LARGE)
            return None
        common = Records.of_one(
            layouts["shared"], [private.array_view(shared[key]) for key in contents["shared"]]
        )
        columns = [self.values(key, work.forms[key]) for key in contents["inputs"]]
        sums: list[np.ndarray] = []
        small, held = [], []
        for chunk in (chunk.tolist() for chunk in plan.chunks):
            own = [[np.asarray(column[i])[np.newaxis] for i in chunk] for column in columns]
            inputs = Records(layouts["inputs"], len(chunk), own)
            results = self._device.train(program, plan, [data[i] for i in chunk], common, inputs)
            if results and results.hold:
                held.append(_Held(results.hold, layouts["large"], list(contents["large"]), chunk))
            if results is None or self._is_closed:
                for each in held:
                    self._device.let_go(each.hold)
                return None
            sums = [np.add(a, b, out=a) for a, b in zip(sums, results.sums)] or results.sums
            small.append(results.small)
        self._held += held
        places = np.argsort(np.concatenate(plan.chunks))
        for key, pieces in zip(contents["small"], zip(*small)):
            self._columns[key] = splitting.in_cohort_order(list(pieces), places)
        return {
            key: values.to_tensor(
                total if total.shape == starts[key].shape else starts[key] + total
            )
            for key, total in zip(contents["sums"], sums)
        }

    def _fetch(self, key: Key, wanted: np.ndarray | None) -> None:
        """Brings a large value to the host, for all clients or for those `wanted`."""
        holders = [held for held in self._held if key in held.keys]
        column: list[Any] = [None] * len(self._clients) if holders else []
        for held in holders:
            rows = [row for row, i in enumerate(held.clients) if wanted is None or wanted[i]]
            new = [row for row in rows if row not in held.fetched]
            held.fetched.update(zip(new, self._device.fetch(held.layout, held.hold, new)))
            place = held.keys.index(key)
            dtype, shape, *_ = held.layout.fields[place]
            unread = values.aligned_array(shape, dtype)
            for row, client in enumerate(held.clients):
                column[client] = held.fetched[row][place] if row in held.fetched else unread
            self._columns[key] = column

    def _on_host(
        self, part: CompiledPart, forms: Mapping[Key, Form], shared: Tensors, starts: Tensors
    ) -> list[Tensors]:
        if self._is_closed:
            raise InterruptedError
        if not self._shards:
            count, cores = len(self._clients), self._host.cores
            shards = splitting.split(self._grouping, self._arguments, count, cores)
            self._shards = [CpuShard(chunks, self._columns) for chunks in shards]
            self._places = np.argsort([c for shard in shards for c in splitting.clients_of(shard)])
        for key in part.loop.columns:
            gate = part.gates.get(key)
            self._fetch(key, None if gate is None else np.ravel(self.values(gate, forms[gate])))
        run = lambda shard: functools.partial(shard.run_loop, part.loop, shared, starts)
        try:
            jobs = [("CPU:0", run(shard)) for shard in self._shards]
            outcomes = self._host.threads.run(jobs, self._host.cores)
        except ClientError as error:
            raise ClientError(self._clients[error.client], error.cause) from error.__cause__
        for key in part.loop.fetched:
            pieces = [piece for outcome in outcomes for piece in outcome.fetched[key]]
            self._columns[key] = splitting.in_cohort_order(pieces, self._places)
        return [outcome.totals for outcome in outcomes]
