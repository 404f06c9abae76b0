"""The host's handle on a worker process."""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from fed_xla.channel import Channel, Header, Section

# Autotuning picks kernels by their timing, and so would give each process other bits.
# Untuned, cuBLAS is faster than Triton. Do not add WHILE to xla_gpu_enable_command_buffer: it is
# faster, but gave an RNN wrong results (JAX 0.11.2 on an H100).
_REPEATABLE = (
    "--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0 "
    "--xla_gpu_enable_triton_gemm=false"
)
# The processor serves tests, so the first two flags make it compile quickly. Its YNNPACK kernels
# would turn NaN into 0. And it would drop optimization barriers before it fuses, which is what they
# must prevent.
_ON_PROCESSOR = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_cpu_experimental_ynn_fusion_type= --xla_disable_hlo_passes=cse_barrier_expander"
)
if importlib.metadata.version("jaxlib").startswith("0.10."):  # So does this, which 0.11 refuses.
    _ON_PROCESSOR += " --xla_cpu_use_fusion_emitters=false"


class WorkerError(Exception):
    """The worker has ended, or could not serve a request."""


class DeviceFullError(WorkerError):
    """The worker's device has too little free memory."""


class Worker:
    """A running worker.

    Args:
        gpu: Its entry for CUDA_VISIBLE_DEVICES, or None for the processor.
        tf32: Whether float32 products may round their inputs to TF32, on a GPU.
        cache_bytes: The room for clients' data; by default it follows the device's memory.

    Attributes:
        device: Its `kind`, its `memory_bytes`, the `cache_words` for data, and JAX's `version`.
        seconds: The time that it has spent on requests.
        compilations: How many programs it has compiled.
    """

    def __init__(self, gpu: str | None, *, tf32: bool, cache_bytes: int | None = None) -> None:
        flags = _ON_PROCESSOR if gpu is None else _REPEATABLE
        environment = {
            **os.environ,
            "CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),  # nvidia-smi's.
            "CUDA_VISIBLE_DEVICES": gpu or "",
            "JAX_PLATFORMS": "cpu" if gpu is None else "cuda",
            "PYTHONPATH": os.pathsep.join(
                [str(Path(__file__).parents[1]), *filter(None, sys.path)]
            ),
            "XLA_FLAGS": f"{flags} {os.environ.get('XLA_FLAGS', '')}",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        (requests, to_worker), (from_worker, replies) = os.pipe(), os.pipe()
        memory = os.memfd_create("fedlean")
        self._channel = Channel(from_worker, to_worker, memory)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-m", "fed_xla"]
        try:
            self.process = subprocess.Popen(
                [*command, *map(str, (os.getpid(), requests, replies, memory))],
                pass_fds=(requests, replies, memory),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is for Python, which may want to finish the round.
            )
        finally:
            os.close(requests)
            os.close(replies)
        self.close = weakref.finalize(self, _stop, self.process, self._channel, self._log)
        self.seconds, self.compilations = 0.0, 0
        self.device, _ = self.call({"request": "start", "tf32": tf32, "cache_bytes": cache_bytes})

    def call(
        self, header: Header, sections: Sequence[Section] = (), meanwhile: Callable | None = None
    ) -> tuple[Header, list[np.ndarray]]:
        """Returns the reply to a request. Its sections last until the next call.

        `meanwhile` is called while the worker is busy.
        """
        try:
            self._channel.send(header, sections)
            if meanwhile:
                meanwhile()
            reply, words = self._channel.receive()
        except (EOFError, BrokenPipeError):
            raise WorkerError(self._cause_of_death()) from None
        if "error" in reply:
            is_full = any(s in reply["error"] for s in ("RESOURCE_EXHAUSTED", "Out of memory"))
            raise (DeviceFullError if is_full else WorkerError)(reply["error"])
        self.seconds += reply.pop("seconds")
        self.compilations = reply.pop("compilations")
        return reply, words

    def _cause_of_death(self) -> str:
        status = self.process.wait()
        if status < 0 or self._log.closed:
            return f"it was ended by signal {-status}"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"it ended with status {status}" + "".join(f": {line}" for line in lines[-1:])


def _stop(process: subprocess.Popen, channel: Channel, log: IO[bytes]) -> None:
    process.kill()
    process.wait()
    channel.close()
    log.close()
