"""Refuses platforms that fedlean cannot run on. The Makefile runs this with any Python 3."""

import platform
import sys


def unsupported() -> str:
    """Returns why fedlean cannot run on this interpreter, or an empty string if it can."""
    system = (platform.system(), platform.machine())
    if system != ("Linux", "x86_64"):
        return (
            f"fedlean needs Linux on x86-64, the only platform of TensorFlow Federated 0.87; this "
            f"is {system[0]} on {system[1]}. Use WSL 2, a container or a virtual machine."
        )
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        return (
            f"fedlean needs Python 3.11, 3.12 or 3.13; this is {platform.python_version()}. Run "
            f"make with PYTHON=python3.13."
        )
    return ""


if __name__ == "__main__":
    sys.exit(unsupported() or 0)
