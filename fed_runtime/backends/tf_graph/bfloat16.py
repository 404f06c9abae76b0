"""Decides whether products in bfloat16 run on the processor's own instructions for them."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from pathlib import Path

_NATIVE = contextvars.ContextVar("native_bfloat16", default=False)


def has_instructions(flags: set[str]) -> bool:
    """Tells whether a processor with these flags, as Linux names them, multiplies bfloat16.

    oneDNN's kernels need AVX-512. With that alone they emulate bfloat16, more slowly than float32.
    """
    return "avx512f" in flags and bool({"avx512_bf16", "amx_bf16"} & flags)


@functools.cache
def on_this_machine() -> bool:
    """Tells whether this machine's processor multiplies bfloat16."""
    return has_instructions(set(Path("/proc/cpuinfo").read_text().split()))


@contextlib.contextmanager
def native(wanted: bool) -> Iterator[None]:
    """Sets what `is_native` says to the graphs that are traced within the block."""
    token = _NATIVE.set(wanted)
    try:
        yield
    finally:
        _NATIVE.reset(token)


def is_native() -> bool:
    """Tells whether the graph being traced will run on a processor that multiplies bfloat16."""
    return _NATIVE.get()
