"""The local context: shards of the cohort on this machine's cores or GPUs."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime import profiles
from fed_runtime.arguments import Column
from fed_runtime.lowering import LoweringContext, RunPhase
from fed_runtime.program import Key, Program
from fed_runtime.shards import Shard
from fed_runtime.splitting import Chunk

_MAX_THREADS = 128


def _resolve(devices: Sequence[Any] | str | None) -> list[str]:
    """Returns the devices' short names; by default every GPU, or else the CPU."""
    short = lambda name: ":".join(name.upper().replace("/", ":").split(":")[-2:])
    present = [short(device.name) for device in tf.config.list_logical_devices()]
    if devices is None:
        return [name for name in present if name.startswith("GPU")] or present[:1]
    names = [
        short(getattr(d, "name", d)) for d in ([devices] if isinstance(devices, str) else devices)
    ]
    if not names or set(names) - set(present):
        raise UserError(f"devices must name some of {present}; found {devices!r}.")
    return names


class LocalContext(LoweringContext):
    """Runs computations in this process. See `set_local_context`."""

    def __init__(
        self,
        devices: Sequence[Any] | str | None = None,
        *,
        threads: int | None = None,
        default_num_clients: int = 0,
        profile: profiles.Profile | None = None,
    ) -> None:
        if threads is not None:
            threads = check_whole("threads", threads, 1, _MAX_THREADS)
        self.devices = _resolve(devices)
        cores = threads or min(len(os.sched_getaffinity(0)), _MAX_THREADS)
        on_cpu = all(name.startswith("CPU") for name in self.devices)
        self._places = self.devices * (max(1, cores // len(self.devices)) if on_cpu else 1)
        profile = profile or (profiles.CPU if on_cpu else profiles.GPU)
        super().__init__(profile, self.devices[0], cores, default_num_clients)

    @property
    def num_shards(self) -> int:
        """How many parts a cohort is split into."""
        return len(self._places)

    def describe(self) -> str:
        """Says what the context runs on."""
        shards = "1 shard" if self.num_shards == 1 else f"{self.num_shards} shards"
        return f"local runtime: {shards} on {', '.join(self.devices)}"

    @contextlib.contextmanager
    def _start(
        self, program: Program, shards: list[list[Chunk]], columns: Mapping[Key, Column]
    ) -> Iterator[RunPhase]:
        clients = {key: column.clients for key, column in columns.items()}
        running = [Shard(chunks, clients) for chunks in shards]
        cores = max(1, self._cores // max(1, len(running)))

        def run_phase(*args: Any) -> list[Any]:
            pairs = zip(self._places, running)
            futures = [self._submit(device, cores, shard.run, *args) for device, shard in pairs]
            return [future.result() for future in futures]

        try:
            yield run_phase
        finally:
            for shard in running:
                shard.cancellation.start_cancel()


def set_local_context(devices: Sequence[Any] | str | None = None, **options: Any) -> LocalContext:
    """Runs TFF computations in this process from now on, or within a `with` block.

    Args:
        devices: Names such as "GPU:1" or "CPU:0". By default every visible GPU, or else the CPU.

    Options:
        threads: The cores to use; all that this process may, by default.
        default_num_clients: The cohort's size where no argument tells it.
    """
    return LocalContext(devices, **options).set_default()
