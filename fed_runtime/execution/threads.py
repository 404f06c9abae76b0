"""The threads that run TensorFlow, and the settings of this process that their speed needs."""

import concurrent.futures
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fed_core.compat import kernel_threads, private
from fed_core.imports import tf

Cancellation: TypeAlias = private.CancellationManager
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
# TensorFlow keeps strings and resources here. It cuts an op on another device in two if that takes
# any, and calls at the same time then get each other's tensors. So all ops run here, but for the
# compiled functions that take none.
HOST = "CPU:0"


class _Current(threading.local):
    device = HOST  # That of the calling thread's compiled functions.


current = _Current()


class Threads:
    """Runs functions away from the calling thread, which can then take Ctrl-C at once."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(256, thread_name_prefix="fedlean")

    def run(self, jobs: Sequence[tuple[str, Callable[[], Any]]], cores: int) -> list[Any]:
        """Runs each (TensorFlow device, function) side by side, with an equal share of `cores`."""
        share = max(1, cores // max(1, len(jobs)))

        def run(device: str, function: Callable[[], Any]) -> Any:
            kernel_threads.limit(share)
            current.device = kernel_threads.with_one_thread(device) if share == 1 else device
            with tf.device(HOST):
                return function()

        futures = [self._pool.submit(run, *job) for job in jobs]
        return [future.result() for future in futures]

    def close(self) -> None:
        """Ends the threads."""
        self._pool.shutdown(wait=False)


def keep_freed_memory() -> None:
    """Has glibc reuse freed tensors, and not give their pages back only to fault them in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    libc.mallopt(_M_TOP_PAD, 64 << 20)


def return_freed_memory() -> None:
    """Has glibc give back the freed tensors that lie between live ones, which it keeps."""
    ctypes.CDLL(None).malloc_trim(0)
