"""Execution contexts for TFF computations, and the fast form of a client's data."""

from fed_runtime.batches import batched
from fed_runtime.native import NativeContext, UnconfinedWorkerError, set_native_context

__all__ = ["NativeContext", "UnconfinedWorkerError", "batched", "set_native_context"]
