"""Checks of arguments that several packages take."""

import numbers
from typing import Any

from fed_core.errors import UserError


def check_whole(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Returns `value`, which must be a whole number from `low`, and up to any `high`."""
    whole = isinstance(value, (int, numbers.Integral))  # The first is far quicker to test.
    if not (whole and low <= value and (high is None or value <= high)):
        limit = "" if high is None else f" to {high:,}"
        raise UserError(f"{name} must be a whole number from {low}{limit}, not {value!r}.")
    return int(value)
