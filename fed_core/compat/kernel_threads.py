"""Limits the threads of TensorFlow's kernels, through names of its C++ library."""

import ctypes
import functools
import os
import threading
from concurrent import futures

from fed_core.compat import private
from fed_core.imports import tf

_SHARES_POOL = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"
_ADDING = threading.Lock()


@functools.cache
def _framework() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))


def limit(count: int) -> None:
    """Limits the threads of each kernel that the calling thread runs.

    This is `tensorflow::SetPerThreadMaxParallelism`. Python offers only a limit for the process,
    and only before the first op, while shards side by side are fastest with a core each.
    """
    _framework()._ZN10tensorflow26SetPerThreadMaxParallelismEi(count)


def with_one_thread(device: str) -> str:
    """Returns a stand-in for a CPU device, on which oneDNN's kernels stay on the calling thread.

    They ignore `limit`, and use all of their device's pool. Where the user has configured logical
    devices, those are kept.
    """
    with _ADDING:
        return _added_device() or device


@functools.cache
def _added_device() -> str | None:
    """Adds a device with a pool of its own. `tf.config` does not list it."""
    if len(tf.config.list_logical_devices("CPU")) > 1:
        return None

    def add() -> None:
        # A new pool has a thread for each core that the thread which makes it may use.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        shares_pool = ctypes.c_bool.in_dll(_framework(), _SHARES_POOL)
        before, shares_pool.value = shares_pool.value, False
        try:
            private.add_cpu_devices(private.eager_context.context()._handle, 2, "")
        finally:
            shares_pool.value = before

    with futures.ThreadPoolExecutor(1) as thread:
        thread.submit(add).result()
    return "CPU:1"
