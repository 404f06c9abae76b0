"""The Ray context: the server's stages run here, and the shards of the cohort on actors."""

import contextlib
import functools
import itertools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import ray

from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_runtime.backends.interface import (
    Backend,
    Columns,
    CompiledPhase,
    Outcome,
    Program,
    Tensors,
)
from fed_runtime.backends.tf_graph.backend import CpuBackend
from fed_runtime.backends.xla.backend import XlaBackend
from fed_runtime.backends.xla.device import Device
from fed_runtime.contexts.compiling import CompilingContext, RunPhase
from fed_runtime.contexts.ray import cluster
from fed_runtime.contexts.ray.actor import as_tensors, portable, restored
from fed_runtime.contexts.ray.pool import LOST, Member, Pool
from fed_runtime.execution.splitting import Chunk, clients_of
from fed_runtime.ir.nodes import Key

_ATTEMPTS = 4

_log = logging.getLogger(__name__)


class RayContext(CompilingContext):
    """Runs computations on a Ray cluster. See `set_ray_context`."""

    _open: "RayContext | None" = None

    def __init__(
        self,
        address: str | None = None,
        *,
        workers: int | None = None,
        cache_bytes: int = 2 << 30,
        tf32: bool = True,
        default_num_clients: int = 0,
    ) -> None:
        if workers is not None:
            workers = check_whole("workers", workers, 1)
        if RayContext._open:  # As when a notebook's cell runs again. Its actors hold every core.
            RayContext._open.close()
        self._owns_ray = not ray.is_initialized()
        if self._owns_ray:
            cluster.connect(address)
        try:
            backend = self._start_workers(workers, tf32)
        except BaseException:
            if self._owns_ray:
                ray.shutdown()
            raise
        super().__init__(backend, 1, default_num_clients)
        self.data = cluster.DataStore(cache_bytes)
        self._numbers: weakref.WeakKeyDictionary[Program, int] = weakref.WeakKeyDictionary()
        self._counter = itertools.count()
        RayContext._open = self

    def _start_workers(self, workers: int | None, tf32: bool) -> Backend:
        """Starts the workers on GPUs, or else on cores. Returns what compiles for them."""
        if ray.cluster_resources().get("GPU"):
            self._kind, self._products = "GPU", f", {'TF32' if tf32 else 'float32'} products"
            try:
                self._pool = Pool(workers, True, functools.partial(_on_own_gpu, tf32))
                return XlaBackend(None)
            except (
                UserError
            ) as error:  # Ray counts every GPU that the driver reports, usable or not.
                _log.warning(f"Using the Ray cluster's cores, and not its GPUs. {error}")
        self._kind, self._products = "CPU", ""
        self._pool = Pool(workers, False, CpuBackend)
        return CpuBackend()

    @property
    def num_shards(self) -> int:
        """One for each worker, even a lost or waiting one, so that a loss changes no result."""
        return self._pool.size

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        """Runs a computation, on the nodes that have joined by now."""
        self._pool.use_new_nodes()
        return super().invoke(comp, arg)

    def describe(self) -> str:
        """Says what the context runs on."""
        nodes = sum(node["Alive"] for node in ray.nodes())
        workers = f"{self.num_shards} {self._kind} worker(s) on {nodes} node(s){self._products}"
        return self._with_notes(f"ray runtime: {workers}")

    def close(self) -> None:
        """Ends the workers, and Ray too if this context started it."""
        super().close()
        if RayContext._open is self and ray.is_initialized():
            RayContext._open = None
            self._pool.close()
            if self._owns_ray:
                ray.shutdown()

    @contextlib.contextmanager
    def _start(
        self, program: Program, shards: list[list[Chunk]], columns: Columns
    ) -> Iterator[RunPhase]:
        number = self._numbers.setdefault(program, next(self._counter))
        remote = [
            _RemoteShard(
                self._pool, program, number, index, chunks, self._references(chunks, columns)
            )
            for index, chunks in enumerate(shards if program.phases else [])
        ]
        history: list[Any] = []

        def run_phase(phase: CompiledPhase, *inputs: Tensors) -> list[Outcome]:
            history.append(ray.put([portable(tensors) for tensors in inputs]))
            for shard in remote:
                shard.advance(history)
            return [shard.result(history) for shard in remote]

        try:
            yield run_phase
        finally:
            for member in self._pool.members if remote else []:
                member.actor.forget.remote()

    def _references(self, chunks: list[Chunk], columns: Columns) -> dict[Key, dict]:
        clients = clients_of(chunks)
        refer = self.data.reference
        return {key: {c: refer(column[c]) for c in clients} for key, column in columns.items()}


def _on_own_gpu(tf32: bool) -> Backend:
    """Runs in an actor, to which Ray shows one GPU."""
    return XlaBackend(Device("GPU:0", tf32=tf32, cache_bytes=None))


class _RemoteShard:
    """A shard on some worker. If that is lost, another runs the shard's phases from the first."""

    def __init__(
        self, pool: Pool, program: Program, number: int, index: int, *clients: Any
    ) -> None:
        self._pool, self._program, self._number = pool, program, number
        self._index, self._clients = index, clients
        self._member: Member | None = None
        self._calls: list[ray.ObjectRef] = []
        self._phases_sent = 0

    def advance(self, history: list[Any]) -> None:
        """Starts the phases whose inputs are in `history` and that the worker has not seen."""
        if self._member is None:
            self._member = member = self._pool.member(self._index)
            self._calls, self._phases_sent = [], 0
            if self._number not in member.programs:
                phases = {(self._number, i): p for i, p in enumerate(self._program.phases)}
                self._calls.append(member.actor.learn.remote(phases, self._program.library()))
                member.programs.add(self._number)
            self._calls.append(
                member.actor.take.remote(self._index, self._program.grouping, *self._clients)
            )
        for step, inputs in list(enumerate(history))[self._phases_sent :]:
            self._calls.append(
                self._member.actor.run.remote(self._index, (self._number, step), inputs)
            )
        self._phases_sent = len(history)

    def result(self, history: list[Any]) -> Outcome:
        """Waits for the latest phase."""
        for _ in range(_ATTEMPTS):
            self.advance(history)
            try:
                outcome = ray.get(self._calls)[-1]
            except LOST as error:
                out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
                if self._member:
                    self._pool.replace(self._member)
                self._member = None
                continue
            self._calls = []
            if isinstance(outcome, UserError):
                raise outcome
            fetched = {key: restored(pieces) for key, pieces in outcome[1].items()}
            return Outcome(as_tensors(outcome[0]), fetched)
        cause = (
            "Their nodes ran out of memory. Use fewer workers, or a smaller cohort, batch or model."
            if out_of_memory
            else "Ray's logs say why."
        )
        raise UserError(f"{_ATTEMPTS} Ray workers in a row were lost on the same clients. {cause}")
