"""The names of this machine's devices."""

from collections.abc import Sequence
from typing import Any

from fed_core.errors import UserError
from fed_core.imports import tf


def resolve(devices: Sequence[Any] | str | None) -> list[str]:
    """Returns the devices' short names."""
    short = lambda name: ":".join(name.upper().replace("/", ":").split(":")[-2:])
    present = [short(device.name) for device in tf.config.list_logical_devices("CPU")]
    if devices is None:
        return present[:1]
    names = [
        short(getattr(d, "name", d)) for d in ([devices] if isinstance(devices, str) else devices)
    ]
    if not names or set(names) - set(present):
        raise UserError(f"devices must name some of {present}; found {devices!r}.")
    return names
