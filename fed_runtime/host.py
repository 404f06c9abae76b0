"""Settings of this process that speed depends on: kernel threads, and how memory is freed."""

import ctypes
import functools
import os

from fed_core.imports import tf

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


@functools.cache
def _framework() -> ctypes.CDLL:
    return ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))


def limit_kernel_threads(count: int) -> None:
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
