"""The entry point of the Ray context. It imports Ray, which is optional and slow, only on use."""

import importlib.util
from typing import Any

from fed_core.errors import UserError
from fed_runtime.contexts.base import Context


def require_ray() -> None:
    """Refuses, if Ray is not installed."""
    if importlib.util.find_spec("ray") is None:
        raise UserError("The Ray runtime needs Ray. Install fedlean's extra: pip install '.[ray]'")


def set_ray_context(address: str | None = None, **options: Any) -> Context:
    """Runs TFF computations on Ray from now on, or within a `with` block.

    Args:
        address: A cluster's `HOST:PORT`, or "auto" on one of its nodes. Without it, a private
            instance starts on loopback, and ends with the block or with Python. If `ray.init` was
            called, that connection is used.

    Options:
        workers: How many actors share a cohort, which decides how its sums round. Those that have
            no room yet start when there is some. By default one for each GPU, or else each core,
            and more as the cluster grows.
        cache_bytes: How much client data stays in Ray's object store between rounds.
        tf32: Whether a GPU's float32 products round their inputs to 10 bits; True by default.
        default_num_clients: The cohort's size, for a computation with no argument at the clients.
    """
    require_ray()
    from fed_runtime.contexts.ray.context import RayContext

    return RayContext(address, **options).set_default()
