"""Execution contexts for TFF computations, and the fast form of a client's data."""

from fed_runtime.batches import batched
from fed_runtime.local import LocalContext, set_local_context
from fed_runtime.native import NativeContext, UnconfinedWorkerError, set_native_context
from fed_runtime.ray_extra import set_ray_context
from fed_runtime.shards import ClientError

__all__ = [
    "ClientError",
    "LocalContext",
    "NativeContext",
    "UnconfinedWorkerError",
    "batched",
    "set_local_context",
    "set_native_context",
    "set_ray_context",
]
