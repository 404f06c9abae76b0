"""Checks of numeric arguments. Each raises a `UserError` that names the argument."""

import numbers
from typing import Any

import numpy as np

from fed_core.errors import UserError


def check_whole(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Returns `value` as an int, if it is a whole number from `low` to `high` (None: no limit)."""
    whole = type(value) is int or isinstance(value, np.integer)
    if not (whole and low <= value and (high is None or value <= high)):
        limit = "" if high is None else f" to {high:,}"
        raise UserError(f"{name} must be a whole number from {low}{limit}, not {value!r}.")
    return int(value)


def check_range(name: str, value: Any, low: float, high: float) -> None:
    """Refuses a value that is not a number from `low` to `high`."""
    if not (_is_number(value) and low <= value <= high):
        raise UserError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def check_positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    """Returns `value` as a float. It must be finite and above 0, or with `or_zero` at least 0."""
    if not (_is_number(value) and 0 <= value < float("inf") and (value or or_zero)):
        rule = "0 or more" if or_zero else "a number above 0"
        raise UserError(f"{name} must be {rule}, not {value!r}.")
    return float(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
