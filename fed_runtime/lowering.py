"""What the local and the Ray context share: compiling a computation once, and running its steps."""

import abc
import concurrent.futures
import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fed_core import collector
from fed_core.imports import tf, tff
from fed_runtime import host, values
from fed_runtime.arguments import Column, Reader
from fed_runtime.context import Context
from fed_runtime.functions import Cancellation
from fed_runtime.profiles import Profile
from fed_runtime.program import Key, Phase, Program, Stage
from fed_runtime.splitting import Chunk, split

# Runs a phase on every shard, from the shared values and the accumulators' start. Returns what
# `Shard.run` does, for each shard.
RunPhase = Callable[[Phase, list[tf.Tensor], list[tf.Tensor]], list[tuple[Sequence, Mapping]]]


class LoweringContext(Context):
    """Runs the server's stages here; a subclass says where the shards of the cohort run."""

    def __init__(self, profile: Profile, device: str, cores: int, default_num_clients: int) -> None:
        self._profile, self._device, self._cores = profile, device, cores
        self._default_num_clients = default_num_clients
        self._known: dict[int, tuple[Reader | None, dict[tuple, Program]]] = {}
        # TensorFlow runs on these threads, so that the caller's can take Ctrl-C at once.
        self._threads = concurrent.futures.ThreadPoolExecutor(
            thread_name_prefix="fedlean", max_workers=256
        )
        self.compilations = 0
        host.keep_freed_memory()

    @property
    @abc.abstractmethod
    def num_shards(self) -> int:
        """How many parts a cohort is split into."""

    @abc.abstractmethod
    def _start(
        self, program: Program, shards: list[list[Chunk]], columns: Mapping[Key, Column]
    ) -> contextlib.AbstractContextManager[RunPhase]:
        """Sets up the shards of one invocation."""

    def close(self) -> None:
        """Ends the threads."""
        self._threads.shutdown(wait=False)

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        """Runs a computation."""
        if id(comp) not in self._known:  # Its hash would serialize it.
            parameter = comp.type_signature.parameter
            self._known[id(comp)] = (None if parameter is None else Reader(parameter), {})
            weakref.finalize(comp, self._known.pop, id(comp), None)
        reader, programs = self._known[id(comp)]
        with collector.paused():
            leaves, count = reader(arg) if reader else ([], None)
        forms = tuple(leaf.form if isinstance(leaf, Column) else None for leaf in leaves)
        if forms not in programs:
            with collector.paused():
                programs[forms] = Program(comp, forms, self._profile)
            self.compilations += 1
        count = self._default_num_clients if count is None else count
        results = self._run(programs[forms], leaves, count)
        return values.to_python(comp.type_signature.result, iter(results))

    def _submit(
        self, device: str, cores: int, fn: Callable, *args: Any
    ) -> concurrent.futures.Future:
        def run() -> Any:
            host.limit_kernel_threads(cores)
            with tf.device(device):
                return fn(*args)

        return self._threads.submit(run)

    def _at_server(self, function: Any, args: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        cancellation = Cancellation()
        try:
            return self._submit(self._device, self._cores, function, args, cancellation).result()
        finally:
            cancellation.start_cancel()

    def _run(self, program: Program, leaves: list[Any], count: int) -> list[Any]:
        known = dict(zip(program.arguments, leaves))
        columns = {key: leaf for key, leaf in known.items() if isinstance(leaf, Column)}
        with collector.paused():
            shards = split(program, columns, count, self.num_shards, self._profile.chunk_bytes)
        places = np.argsort(
            [c for shard in shards for chunk in shard for group in chunk for c in group]
        )
        fetched: dict[Key, Any] = {}
        with self._start(program, shards, columns) as run_phase:
            for step in program.steps:
                if isinstance(step, Stage):
                    outputs = self._at_server(step.function, [known[key] for key in step.inputs])
                    known.update(zip(step.outputs, outputs))
                    continue
                shared, zeros = [known[k] for k in step.shared], [known[k] for k in step.zeros]
                parts = run_phase(step, shared, zeros)
                merge = lambda left, right: self._at_server(step.merge, [*shared, *left, *right])  # noqa: B023
                if step.merge:
                    totals = functools.reduce(merge, [part[0] for part in parts] or [zeros])
                    known.update(zip(step.totals, totals))
                for key in step.fetched:
                    fetched[key] = _in_cohort_order(
                        [c for _, each in parts for c in each[key]], places
                    )
                for start, rows, result in step.concats:
                    known[result] = _concatenated(known[start].numpy(), fetched[rows])
        return [
            range(count) if result is None else (fetched if result[1] else known)[result[0]]
            for result in program.results
        ]


def _in_cohort_order(chunks: list[Any], places: np.ndarray) -> Any:
    if chunks and isinstance(chunks[0], np.ndarray):
        return np.concatenate(chunks)[places]
    clients = [value for chunk in chunks for value in chunk]
    return [clients[place] for place in places]


def _concatenated(start: np.ndarray, clients: Any) -> tf.Tensor:
    if isinstance(clients, np.ndarray):
        clients = [clients.reshape(clients.shape[0] * clients.shape[1], *clients.shape[2:])]
    return values.to_tensor(np.concatenate([start, *clients]))
