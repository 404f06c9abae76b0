"""Rounds decimal numbers as pandas 2 did, which the data's digest in an older run folder reflects.

pandas 2 summed a number's first 17 digits in float64, and then scaled the sum. For a number of
over 15 digits that often misses the nearest float64, which pandas now gives.
"""

import re
from collections.abc import Iterable

import numpy as np

_DECIMAL = re.compile(r"\s*([-+]?)(?=[.,]?\d)(\d*)[.,]?(\d*)(?:[eE]([-+]?\d+))?\s*")
_EXACT_DIGITS, _READ_DIGITS, _MAX_POWER = 15, 17, 308


def applied(numbers: np.ndarray, words: Iterable[object]) -> np.ndarray:
    """Returns what pandas 2 made of the `words` that pandas now parses as these `numbers`."""
    if numbers.dtype.kind != "f":
        return numbers
    pairs = zip(numbers.tolist(), words, strict=True)
    return np.array([_rounded(number, str(word)) for number, word in pairs], np.float64)


def _rounded(number: float, word: str) -> float:
    if not (0 < abs(number) < np.inf and (found := _DECIMAL.fullmatch(word))):
        return number
    sign, whole, fraction, exponent = found.groups("0")
    digits = (whole + fraction)[:_READ_DIGITS]
    total = float(digits[:_EXACT_DIGITS])
    for digit in digits[_EXACT_DIGITS:]:
        total = total * 10 + int(digit)
    power = int(exponent) + len(whole) - len(digits)
    if power < -_MAX_POWER:
        total, power = total / float(f"1e{-_MAX_POWER - power}"), -_MAX_POWER
    scale = float(f"1e{abs(power)}")
    return (total * scale if power > 0 else total / scale) * (-1 if sign == "-" else 1)
