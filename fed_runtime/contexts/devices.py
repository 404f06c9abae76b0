"""From the names of this machine's devices to a back end for each shard of a cohort."""

import concurrent.futures
import logging
import re
from collections.abc import Sequence
from typing import Any

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime.backends.xla import environment
from fed_runtime.backends.xla.device import Device

_MAX_XLA_CPUS = 8

_log = logging.getLogger(__name__)


def names(devices: Sequence[Any] | str) -> list[str]:
    """Returns short names such as "GPU:0". Refuses absent devices, and CPU mixed with XLA."""
    given = devices.split(",") if isinstance(devices, str) else devices
    short = lambda name: ":".join(re.split("[/:]", name.strip().upper())[-2:])
    chosen = [short(str(getattr(device, "name", device))) for device in given]
    cpus = [short(device.name) for device in tf.config.list_logical_devices("CPU")]
    asks_for_gpu = any(name.startswith("GPU") for name in chosen)
    gpus = [f"GPU:{n}" for n in range(len(environment.visible_gpus()) if asks_for_gpu else 0)]
    if asks_for_gpu and not gpus:
        raise UserError(
            "No GPU was found. Check that nvidia-smi lists one and that CUDA_VISIBLE_DEVICES "
            "allows it, or choose the devices CPU:0."
        )
    on_xla = {*gpus, *(f"XLA_CPU:{n}" for n in range(_MAX_XLA_CPUS))}
    if not chosen or not {*chosen} <= {*cpus, *on_xla}:
        present = ", ".join([*cpus, *gpus, "XLA_CPU:0"])
        raise UserError(f"devices must name some of {present}; found {devices!r}.")
    if {*chosen} & on_xla and ({*chosen} - on_xla or len({*chosen}) < len(chosen)):
        raise UserError(
            f"devices {', '.join(chosen)} name a device twice, or mix CPU with others. Name each "
            f"once; the cores do the host's work in any case."
        )
    return chosen


def start(chosen: Sequence[str], **options: Any) -> list[Device]:
    """Starts a worker for each of some XLA devices, side by side."""
    with concurrent.futures.ThreadPoolExecutor(max(1, len(chosen))) as pool:
        return list(pool.map(lambda name: Device(name, **options), chosen))


def start_every_gpu(**options: Any) -> list[Device]:
    """Starts a worker for each GPU; or none, with one line that says why, if that fails."""
    try:
        return start([f"GPU:{n}" for n in range(len(environment.visible_gpus()))], **options)
    except UserError as error:
        _log.warning("Using the CPU. %s", error)
        return []
