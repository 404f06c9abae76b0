"""The local context: shards of the cohort on this machine's cores or GPUs."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from fed_core.checks import check_whole
from fed_runtime.backends.interface import Backend, Columns, Outcome, Program
from fed_runtime.backends.tf_graph.backend import CpuBackend
from fed_runtime.backends.tf_graph.compiler import Sizes
from fed_runtime.backends.xla.backend import XlaBackend
from fed_runtime.contexts import devices as known_devices
from fed_runtime.contexts.compiling import CompilingContext, RunPhase
from fed_runtime.execution.splitting import Chunk

_MAX_THREADS = 128


class LocalContext(CompilingContext):
    """Runs computations on this machine. See `set_local_context`."""

    def __init__(
        self,
        devices: Sequence[Any] | str | None = None,
        *,
        threads: int | None = None,
        tf32: bool = True,
        cache_bytes: int | None = None,
        default_num_clients: int = 0,
        sizes: Sizes = Sizes(),  # noqa: B008
    ) -> None:
        if threads is not None:
            threads = check_whole("threads", threads, 1, _MAX_THREADS)
        if cache_bytes is not None:
            cache_bytes = check_whole("cache_bytes", cache_bytes, 4)
        options = {"tf32": bool(tf32), "cache_bytes": cache_bytes}
        if devices is None:
            self.xla_devices = known_devices.start_every_gpu(**options)
            self.devices = [device.name for device in self.xla_devices] or ["CPU:0"]
        else:
            self.devices = known_devices.names(devices)
            on_xla = [name for name in self.devices if not name.startswith("CPU")]
            self.xla_devices = known_devices.start(on_xla, **options)
        cores = threads or min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        each = max(1, cores // len(self.devices))
        self.backends: list[Backend] = [XlaBackend(device, each) for device in self.xla_devices]
        if not self.backends:
            self.backends += [CpuBackend(name, sizes) for name in self.devices] * each
        super().__init__(self.backends[0], cores, default_num_clients)

    @property
    def num_shards(self) -> int:
        """How many parts a cohort is split into."""
        return len(self.backends)

    def describe(self) -> str:
        """Says what the context runs on, and which work so far has stayed on the CPU, and why."""
        if self.xla_devices:
            names = ", ".join(device.describe() for device in self.xla_devices)
            return self._with_notes(f"local runtime: XLA on {names}")
        shards = "1 shard" if self.num_shards == 1 else f"{self.num_shards} shards"
        return f"local runtime: {shards} on {', '.join(self.devices)}"

    def close(self) -> None:
        """Ends the threads, and the devices' workers."""
        super().close()
        for backend in self.backends:
            backend.close()

    @contextlib.contextmanager
    def _start(
        self, program: Program, shards: list[list[Chunk]], columns: Columns
    ) -> Iterator[RunPhase]:
        running = [
            (backend.host_device, backend.shard(program.grouping, chunks, columns))
            for backend, chunks in zip(self.backends, shards)
        ]

        def run_phase(*args: Any) -> list[Outcome]:
            jobs = [(device, functools.partial(shard.run, *args)) for device, shard in running]
            return self._threads.run(jobs, self._cores)

        try:
            yield run_phase
        finally:
            for _, shard in running:
                shard.close()


def set_local_context(devices: Sequence[Any] | str | None = None, **options: Any) -> LocalContext:
    """Runs TFF computations on this machine from now on, or within a `with` block.

    Args:
        devices: Names such as "GPU:1", "CPU:0", or "XLA_CPU:0", which runs the GPU's code on the
            processor. By default every visible GPU, or else the CPU.

    Options:
        threads: The cores to use; all that this process may, by default.
        tf32: Whether a GPU's float32 products round their inputs to 10 bits; True by default.
        cache_bytes: How much client data stays on each GPU; an eighth of its memory by default.
        default_num_clients: The cohort's size, for a computation with no argument at the clients.
    """
    return LocalContext(devices, **options).set_default()
