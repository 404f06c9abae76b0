"""Finds this machine's GPUs, and whether JAX can use them."""

import importlib.util
import os
import shutil
import subprocess

from fed_core.errors import UserError

INSTALL_HINT = "Install fedlean with its extra [gpu]; in a checkout, run make gpu"


def visible_gpus() -> list[str]:
    """Returns each GPU that this process may use, as an entry for CUDA_VISIBLE_DEVICES."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen == "" or not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    present = [str(n) for n in range(sum(line.startswith("GPU ") for line in listed.splitlines()))]
    if chosen is None:
        return present
    entries = []
    for entry in map(str.strip, chosen.split(",")):
        if entry not in present and not (entry.startswith(("GPU-", "MIG-")) and entry in listed):
            break  # As CUDA does, at the first entry that names no device.
        entries.append(entry)
    return entries


def gpu_for(name: str) -> str | None:
    """Returns a device's entry for CUDA_VISIBLE_DEVICES, or None if it is the processor."""
    kind, _, index = name.partition(":")
    if kind != "GPU":
        return None
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        raise UserError(f"{name} needs JAX's CUDA libraries. {INSTALL_HINT}.")
    if int(index) >= len(gpus := visible_gpus()):
        raise UserError(f"nvidia-smi shows no {name} that CUDA_VISIBLE_DEVICES allows.")
    return gpus[int(index)]
