"""One XLA device, through its worker process."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.errors import UserError
from fed_runtime import values
from fed_runtime.backends.xla import environment, lane_plan
from fed_runtime.backends.xla.data_cache import DataCache
from fed_runtime.backends.xla.lane_program import LaneProgram
from fed_runtime.batches import Batched
from fed_xla import process, tables
from fed_xla.channel import Header, Section
from fed_xla.records import Layout, Records

_MAX_FETCH_WORDS = 1 << 24  # Bounds the shared memory.


class DeviceError(UserError):
    """A device's worker has ended or failed, or the device is full."""


class Hold(NamedTuple):
    """A handle to the large values of one chunk's clients, which stay on the device."""

    number: int
    num_bytes: int


class Results(NamedTuple):
    """What a chunk of clients gives: the sums, and a row of each small value for each client."""

    sums: list[np.ndarray]
    small: list[np.ndarray]
    hold: Hold | None


class Device:
    """An XLA device's worker process, which is restarted after a failure. Hold `lock` to use it.

    Args:
        name: Such as "GPU:1" or "XLA_CPU:0".
        tf32: Whether float32 products may use TF32.
        cache_bytes: The room for clients' data, or None for an eighth of the device's memory.

    Attributes:
        held_bytes: The size of the `Hold`s that have not been freed.
        steps: The lanes' steps so far; `busy_steps` counts those that trained on a batch.
        fetched: How many clients' large values have come back.
    """

    def __init__(self, name: str, *, tf32: bool, cache_bytes: int | None) -> None:
        self.name, self._tf32, self._cache_bytes = name, tf32, cache_bytes
        self.lock = threading.Lock()
        self._numbers = itertools.count()
        self._unwanted: list[Hold | str] = []  # To be freed. Any thread may add to it.
        self.steps = self.busy_steps = self.fetched = 0
        self._start()

    def _start(self) -> None:
        gpu = environment.gpu_for(self.name)
        try:
            self.worker = process.Worker(gpu, tf32=self._tf32, cache_bytes=self._cache_bytes)
        except process.WorkerError as error:
            fix = (
                "Compare what nvidia-smi shows with the oldest card and driver in docs/runtimes.md"
            )
            raise self._error(error, "did not start", fix) from None
        call = weakref.WeakMethod(self._call)  # So that the worker ends once the device is dropped.
        write = lambda records, offset: call()({"request": "write", "offset": offset}, [records])  # type: ignore[misc]
        self._cache = DataCache(self.worker.device["cache_words"], write)
        self._loaded: set[str] = set()
        self.held_bytes = 0

    @property
    def memory_bytes(self) -> int:
        """The memory that XLA may use."""
        return self.worker.device["memory_bytes"]

    def describe(self) -> str:
        """Names the device, and the precision of its products."""
        if not self.name.startswith("GPU"):
            return self.name
        products = "TF32" if self._tf32 else "float32"
        return f"{self.name} ({self.worker.device['kind']}, {products} products)"

    def close(self) -> None:
        """Ends the worker."""
        self.worker.close()

    def plan(self, program: LaneProgram, clients: Sequence[Batched]) -> lane_plan.Plan | None:
        """Returns how to train some clients, or None if one has more data than the cache holds."""
        if not self.worker.close.alive:
            self._start()
        words = np.array([len(c.leaves[0]) for c in clients]) * program.layouts["row"].words
        if words.max() > self._cache.capacity:
            return None
        batches = np.array([len(client.bounds) for client in clients]) - 1
        return lane_plan.choose(
            program, batches, words, self.memory_bytes // 2, self._cache.capacity
        )

    def train(
        self,
        program: LaneProgram,
        plan: lane_plan.Plan,
        clients: Sequence[Batched],
        shared: Records,
        inputs: Records,
    ) -> Results | None:
        """Runs one chunk. Returns None if a client failed, or has a batch of no rows."""
        self._tidy(program)
        layouts, count = program.layouts, len(clients)
        batches = np.array([len(client.bounds) for client in clients]) - 1
        counts, owners, rows = lane_plan.batches_of(clients, batches, program.batch_rows)
        if not counts.all():
            return None
        hold = Hold(next(self._numbers), plan.slots * program.num_bytes("large"))
        header = {"request": "run", "name": program.name, "lanes": plan.lanes, "slots": plan.slots}
        header |= {"clients": count, "hold": hold.number if hold.num_bytes else None}
        is_current = [False]
        while not is_current.pop():
            offsets, check = self._cache.place(layouts["row"], clients)
            words = rows * layouts["row"].words + offsets[owners, np.newaxis]
            table = tables.build(batches, counts, words, plan.lanes, plan.slots)
            meanwhile = lambda check=check: is_current.append(check())
            (results,) = self._call(header, [shared, inputs, table], meanwhile)
        self.steps += table.shape[0] * plan.lanes
        self.busy_steps += len(counts)
        self.held_bytes += hold.num_bytes
        sums, small = np.split(results, [layouts["sums"].words])
        failed, *kept = _copies(layouts["small"], small.reshape(plan.slots, -1)[:count])
        if failed.any():
            self.let_go(hold)
            return None
        return Results(_copies(layouts["sums"], sums), kept, hold if hold.num_bytes else None)

    def fetch(self, layout: Layout, hold: Hold, rows: Sequence[int]) -> list[list[np.ndarray]]:
        """Returns the large values of some of a chunk's clients."""
        self.fetched += len(rows)
        step = max(1, _MAX_FETCH_WORDS // layout.words)
        request = {"request": "fetch", "hold": hold.number}
        return [
            _copies(layout, record)
            for first in range(0, len(rows), step)
            for record in self._call({**request, "rows": rows[first : first + step]})
        ]

    def let_go(self, hold: Hold) -> None:
        """Marks a `Hold` to be freed before the next chunk runs. It needs no lock."""
        self._unwanted.append(hold)

    def _tidy(self, program: LaneProgram) -> None:
        """Frees what is no longer wanted, and sends a program that the worker lacks."""
        if unwanted := [self._unwanted.pop() for _ in range(len(self._unwanted))]:
            holds = [each for each in unwanted if isinstance(each, Hold)]
            names = [each for each in unwanted if isinstance(each, str)]
            self.held_bytes = max(0, self.held_bytes - sum(hold.num_bytes for hold in holds))
            self._loaded -= {*names}
            self._call({"request": "forget", "holds": [h.number for h in holds], "names": names})
        if program.name not in self._loaded:
            header = {"request": "load", "name": program.name, "program": program.description}
            self._call(header, [program.constants])
            self._loaded.add(program.name)
            weakref.finalize(program, self._unwanted.append, program.name)

    def _call(
        self, header: Header, sections: Sequence[Section] = (), meanwhile: Callable | None = None
    ) -> list[np.ndarray]:
        try:
            return self.worker.call(header, sections, meanwhile)[1]
        except BaseException as error:
            self.close()  # What it holds is no longer known.
            if isinstance(error, process.WorkerError):
                raise self._error(
                    error, "failed", "Or train on the CPU, with devices CPU:0"
                ) from None
            raise

    def _error(self, error: Exception, event: str, fix: str) -> DeviceError:
        if isinstance(error, process.DeviceFullError):
            return DeviceError(
                f"{self.name} is out of memory. Free it, or use a smaller batch or model, or train "
                f"on the CPU with devices CPU:0. A run resumes from its last checkpoint."
            )
        resume = " Run again to resume from the last checkpoint." * (event == "failed")
        return DeviceError(f"The XLA worker of {self.name} {event}: {error}.{resume} {fix}.")


def _copies(layout: Layout, records: np.ndarray) -> list[Any]:
    """Returns the tensors of records in shared memory, each in memory that TensorFlow can share."""
    return [values.aligned_copy(view) for view in layout.views(records)]
