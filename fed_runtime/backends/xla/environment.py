"""Finds this machine's GPUs, and finds or installs the environment that the XLA worker runs in."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from fed_core import lifetime
from fed_core.errors import UserError

INSTALL_COMMAND = "fedlean-install-xla"
JAX_VERSION = "0.10.2"  # The newest for Python 3.11.


def folder() -> Path:
    """Returns the worker's virtual environment, which need not exist."""
    return Path(os.environ.get("FEDLEAN_XLA_ENV") or Path(sys.prefix, "fedlean-xla"))


def has_package(pattern: str) -> bool:
    """Tells whether the worker's environment has a package whose name fits a pattern."""
    return any(folder().glob(f"lib/python*/site-packages/{pattern}-*.dist-info"))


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


def worker_for(name: str) -> tuple[Path, str | None]:
    """Returns the interpreter for a device, and a GPU's entry for CUDA_VISIBLE_DEVICES."""
    kind, _, index = name.partition(":")
    if kind == "GPU" and not has_package("jax_cuda*_plugin"):
        raise UserError(f"{name} needs the XLA worker. Run {INSTALL_COMMAND}, or make gpu.")
    if not has_package("jax"):
        raise UserError(f"{name} needs the XLA worker. Run {INSTALL_COMMAND} --cpu, or make xla.")
    if kind == "GPU" and int(index) >= len(gpus := visible_gpus()):
        raise UserError(f"nvidia-smi shows no {name} that CUDA_VISIBLE_DEVICES allows.")
    return folder() / "bin" / "python", gpus[int(index)] if kind == "GPU" else None


def install() -> None:
    """Installs the XLA worker's JAX, in a virtual environment of its own."""
    lifetime.outlive_readers()
    parser = argparse.ArgumentParser(prog=INSTALL_COMMAND, description=install.__doc__)
    parser.add_argument("--cpu", action="store_true", help="without CUDA, for XLA_CPU:0 only")
    requirement = f"jax{'' if parser.parse_args().cpu else '[cuda12]'}=={JAX_VERSION}"
    python = str(folder() / "bin" / "python")
    steps = [] if os.path.exists(python) else [[sys.executable, "-m", "venv", str(folder())]]
    for command in [*steps, [python, "-I", "-m", "pip", "install", "--quiet", requirement]]:
        if subprocess.run(command).returncode:
            sys.exit(
                f"Could not install {requirement} in {folder()}. For another folder, set "
                f"FEDLEAN_XLA_ENV, now and whenever you train."
            )
    print(f"Installed {requirement} in {folder()}.")
