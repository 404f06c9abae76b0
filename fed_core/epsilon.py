"""Formats a differential privacy guarantee. An ε is always rounded up."""

import decimal
from collections.abc import Mapping
from typing import Any

COLUMNS = ("epsilon", "delta", "privacy_unit")


def statement(row: Mapping[str, Any]) -> str:
    """Returns the guarantee in words, from a row or a summary that has `COLUMNS`."""
    epsilon, delta, unit = (row[name] for name in COLUMNS)
    return f"ε = {rounded_up(epsilon):g} for each {unit} at δ = {delta:g}"


def rounded_up(value: float, digits: int = 3) -> float:
    """Returns `value` rounded up to this many significant digits."""
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(repr(float(value))))
