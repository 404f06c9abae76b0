"""The threads that run TensorFlow, and the settings of this process that their speed needs."""

import concurrent.futures
import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fed_core.compat import private
from fed_core.imports import tf

Cancellation: TypeAlias = private.CancellationManager
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


class Threads:
    """Runs functions away from the calling thread, which can then take Ctrl-C at once."""

    def __init__(self) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(256, thread_name_prefix="fedlean")

    def run(self, jobs: Sequence[tuple[str, Callable[[], Any]]], cores: int) -> list[Any]:
        """Runs each (TensorFlow device, function) side by side, with an equal share of `cores`."""

        def run(device: str, function: Callable[[], Any]) -> Any:
            _limit_kernel_threads(max(1, cores // len(jobs)))
            with tf.device(device):
                return function()

        futures = [self._pool.submit(run, *job) for job in jobs]
        return [future.result() for future in futures]

    def close(self) -> None:
        """Ends the threads."""
        self._pool.shutdown(wait=False)


@functools.cache
def _framework() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))


def _limit_kernel_threads(count: int) -> None:
    """Limits the threads of each kernel that the calling thread runs.

    This is `tensorflow::SetPerThreadMaxParallelism`. Python offers only a limit for the process,
    and only before the first op, while shards side by side are fastest with a core each.
    """
    _framework()._ZN10tensorflow26SetPerThreadMaxParallelismEi(count)


def keep_freed_memory() -> None:
    """Has glibc reuse freed tensors, and not give their pages back only to fault them in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it allows.
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    libc.mallopt(_M_TOP_PAD, 64 << 20)
