"""What the local and the Ray context share: compiling a computation once, and running its steps."""

import abc
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fed_core import collector, weights
from fed_core.compat import private
from fed_core.imports import tf, tff
from fed_runtime import values
from fed_runtime.backends.interface import (
    Backend,
    Columns,
    CompiledPhase,
    CompiledStage,
    Outcome,
    Program,
    Tensors,
)
from fed_runtime.contexts.base import Context
from fed_runtime.execution import splitting, threads
from fed_runtime.execution.arguments import ArgumentReader
from fed_runtime.execution.columns import Column
from fed_runtime.execution.splitting import Chunk
from fed_runtime.frontend import from_tff
from fed_runtime.ir.nodes import Key

_LARGE_ARGUMENT_BYTES = 1 << 30  # From here on, memory counts for more than page faults do.
_PARALLEL_BYTES = 1 << 22  # Less is copied before a thread would start.

# Runs a phase on every shard, from the shared values and the accumulators' start.
RunPhase = Callable[[CompiledPhase, Tensors, Tensors], list[Outcome]]


class _Compiled(NamedTuple):
    """A program, the constants that are its last arguments, and whether it needs much memory."""

    program: Program
    constants: list[tf.Tensor]
    is_large: bool


class CompilingContext(Context):
    """Runs the server's stages here; a subclass says where the shards of the cohort run.

    Attributes:
        compilations: How many programs it has compiled.
    """

    def __init__(self, backend: Backend, cores: int, default_num_clients: int) -> None:
        self._backend, self._cores = backend, cores
        self._default_num_clients = default_num_clients
        self._known: dict[int, tuple[ArgumentReader | None, Callable, dict[tuple, _Compiled]]] = {}
        self._threads = threads.Threads()
        self._notes: dict[str, None] = {}  # The programs' notes, each once.
        self.compilations = 0
        threads.keep_freed_memory()
        private.eager_context.ensure_initialized()  # A computation may be the first op of all.

    @property
    @abc.abstractmethod
    def num_shards(self) -> int:
        """How many parts a cohort is split into."""

    @abc.abstractmethod
    def _start(
        self, program: Program, shards: list[list[Chunk]], columns: Columns
    ) -> contextlib.AbstractContextManager[RunPhase]:
        """Sets up the shards of one invocation."""

    def close(self) -> None:
        """Ends the threads."""
        self._threads.close()

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        """Runs a computation."""
        if id(comp) not in self._known:  # Its hash would serialize it.
            parameter = comp.type_signature.parameter
            reader = None if parameter is None else ArgumentReader(parameter)
            self._known[id(comp)] = reader, values.python_builder(comp.type_signature.result), {}
            weakref.finalize(comp, self._known.pop, id(comp), None)
        reader, to_python, programs = self._known[id(comp)]
        with collector.paused():
            leaves, count = reader(arg) if reader else ([], None)
        forms = tuple(leaf.form if isinstance(leaf, Column) else None for leaf in leaves)
        variant = self._backend.variant([leaf for leaf in leaves if isinstance(leaf, Column)])
        if (forms, variant) not in programs:
            programs[forms, variant] = self._compile(comp, leaves, forms, variant)
        program, constants, is_large = programs[forms, variant]
        count = self._default_num_clients if count is None else count
        try:
            results = self._run(program, [*leaves, *constants], count, is_large)[::-1]
            # Each tensor is freed once it is copied, so the result is never held twice.
            return to_python(results.pop() for _ in range(len(results)))
        finally:
            self._notes.update(dict.fromkeys(program.notes))

    def _compile(
        self, comp: tff.Computation, leaves: list[Any], forms: tuple, variant: Any
    ) -> _Compiled:
        with collector.paused():
            at_clients, static = [form is not None for form in forms], self._backend.static_shapes
            graph, constants = from_tff.to_graph(comp, at_clients, static_shapes=static)
            program = self._backend.compile(graph, (*forms, *[None] * len(constants)), variant)
        self.compilations += 1
        size = weights.num_bytes([leaf for leaf in leaves if isinstance(leaf, tf.Tensor)])
        return _Compiled(program, constants, size > _LARGE_ARGUMENT_BYTES)

    def _with_notes(self, description: str) -> str:
        return description + "".join(f". On the CPU: {note}" for note in self._notes)

    def _at_server(self, function: Callable[..., Any], *args: Any) -> Any:
        cancellation = threads.Cancellation()
        job = self._backend.host_device, functools.partial(function, *args, cancellation)
        try:
            return self._threads.run([job], self._cores)[0]
        finally:
            cancellation.start_cancel()

    def _concatenated(self, start: np.ndarray, clients: Any) -> tf.Tensor:
        """Joins the clients' rows. A cohort's whole updates are copied once, on every core."""
        if isinstance(clients, np.ndarray):
            clients = [clients.reshape(clients.shape[0] * clients.shape[1], *clients.shape[2:])]
        parts = [start, *clients]
        if start.dtype == object or sum(part.nbytes for part in parts) < _PARALLEL_BYTES:
            return values.to_tensor(np.concatenate(parts))
        ends = np.cumsum([0, *map(len, parts)])
        joined = values.aligned_array((ends[-1], *start.shape[1:]), start.dtype)

        def copy(first: int, stop: int) -> None:
            np.concatenate(parts[first:stop], out=joined[ends[first] : ends[stop]])

        cuts = np.unique(np.linspace(0, len(parts), self._cores + 1).astype(int))
        copies = [functools.partial(copy, *pair) for pair in itertools.pairwise(cuts)]
        self._threads.run([(self._backend.host_device, job) for job in copies], self._cores)
        return values.to_tensor(joined)

    def _run(self, program: Program, leaves: list[Any], count: int, is_large: bool) -> list[Any]:
        known = dict(zip(program.arguments, leaves))
        columns = {key: leaf.clients for key, leaf in known.items() if isinstance(leaf, Column)}
        with collector.paused():
            shards = self._backend.split(program.grouping, columns, count, self.num_shards)
        places = np.argsort([client for shard in shards for client in splitting.clients_of(shard)])
        fetched: dict[Key, Any] = {}
        with self._start(program, shards, columns) as run_phase:
            for step in program.steps:
                if is_large:
                    threads.return_freed_memory()
                if isinstance(step, CompiledStage):
                    outputs = self._at_server(step.function, [known[key] for key in step.inputs])
                    known.update(zip(step.outputs, outputs))
                    continue
                shared = {key: known[key] for key in step.shared}
                starts = {key: known[start] for key, start in step.starts.items()}
                outcomes = run_phase(step, shared, starts)
                totals = [outcome.totals for outcome in outcomes] or [starts]
                if len(totals) > 1 and starts:
                    totals = [self._at_server(step.merged, shared, totals)]
                known.update(totals[0])
                for key in step.fetched:
                    pieces = [piece for outcome in outcomes for piece in outcome.fetched[key]]
                    fetched[key] = splitting.in_cohort_order(pieces, places)
                for start, rows, result in step.concats:
                    known[result] = self._concatenated(known[start].numpy(), fetched[rows])
                del outcomes  # Each shard's totals may be as large as the model.
        return [
            range(count) if result is None else (fetched if result[1] else known)[result[0]]
            for result in program.results
        ]
