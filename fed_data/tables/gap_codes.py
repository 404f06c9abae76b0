"""Finds a number that stands for a missing value, such as -200 or 999."""

import re

import numpy as np

from fed_data.phrases import as_text
from fed_data.tables.columns import Numbers, TableColumn
from fed_data.tables.domain_entries import Domain, Range

_FAR = 2  # A code lies this many times the other values' range away from them.
_ANY_CODE = re.compile(r"-\d+|99+")
_NEGATIVE_CODE = re.compile(r"-9+|-\d00+")  # This needs no distance, if no other value is negative.


def check(column: TableColumn, numbers: Numbers, domain: Domain | None) -> None:
    """Refuses a column whose lowest or highest value repeats, looks like a code and lies apart."""
    options = column.options
    if options.outliers == "keep" or options.legacy_reading or isinstance(domain, list):
        return
    known = numbers.values[~np.isnan(numbers.values)]
    if not len(known) or numbers.unit == "%":
        return
    for code in map(float, (known.min(), known.max())):
        is_declared = isinstance(domain, Range) and domain.low <= code <= domain.high
        if not is_declared and _is_code(code, known):
            rows, rest = numbers.values == code, known[known != code]
            otherwise = "widen its range in `domains`" if domain else "give `outliers='keep'`"
            raise column.ambiguity_error(
                rows,
                f"looks like a code for a missing value: {rows.sum():,} rows have it, and the "
                f"others lie from {rest.min():g} to {rest.max():g}. Name it in `missing`, or if it "
                f"is an amount {otherwise}.",
                missing=[f"{column.name}={as_text(code)}"],
            )


def _is_code(code: float, known: np.ndarray) -> bool:
    if not _ANY_CODE.fullmatch(as_text(code)):
        return False
    rest = known[known != code]
    if len(known) - len(rest) < 2 or len(np.unique(rest)) < 3:
        return False
    low, high = rest.min(), rest.max()
    is_far = max(low - code, code - high) > _FAR * (high - low)
    return bool(is_far or (low >= 0 and _NEGATIVE_CODE.fullmatch(as_text(code))))
