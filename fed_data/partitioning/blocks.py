"""Puts each row in a block of a cycle: by its label, or by its value in a column."""

import re

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.options import Options
from fed_data.phrases import as_text, listing
from fed_data.raw_examples import Examples

MAX_BLOCKS = 1000
_NUMBER = r"\s*(-?\d+(?:\.\d+)?)\s*"


def assign(
    examples: Examples, labels: np.ndarray, class_names: tuple[str, ...], options: Options
) -> tuple[np.ndarray, list[str]]:
    """Returns each row's block and the blocks' names; no names if there are to be no blocks."""
    if examples.block_values is None:
        return _by_label(labels, class_names, options.num_blocks or 1)
    codes, values = pd.factorize(examples.block_values, sort=True)
    values = np.asarray(values)
    if options.blocks:
        groups, names = _grouped(values, options.blocks)
        codes = groups[codes]
    else:
        names = [as_text(value) for value in values]
    if not 2 <= len(names) <= MAX_BLOCKS:
        raise UserError(
            f"Column {options.block_column!r} gives {len(names):,} blocks, and 2 to "
            f"{MAX_BLOCKS:,} are possible; choose another column, or group values with `blocks`."
        )
    if options.num_blocks not in (None, len(names)):
        raise UserError(
            f"`num_blocks` is {options.num_blocks}, but column {options.block_column!r} gives "
            f"{len(names)} blocks; remove `num_blocks`, or group the values with `blocks`."
        )
    return codes, names


def _by_label(
    labels: np.ndarray, class_names: tuple[str, ...], count: int
) -> tuple[np.ndarray, list[str]]:
    if count == 1:
        return np.zeros(len(labels), np.int64), []
    if not class_names or labels.ndim > 1:
        raise UserError("`num_blocks` needs one class for each row; use `block_column` instead.")
    classes, labels = np.unique(labels, return_inverse=True)
    if count > len(classes):
        raise UserError(f"`num_blocks={count}` is more than the {len(classes)} labels to split.")
    groups = np.array_split(classes, count)
    names = [" to ".join(dict.fromkeys(class_names[c] for c in group[[0, -1]])) for group in groups]
    return np.repeat(np.arange(count), [len(group) for group in groups])[labels], names


def _grouped(values: np.ndarray, spec: str) -> tuple[np.ndarray, list[str]]:
    """Returns each value's block under a spec such as `day:6-17,night:18-5` or `rest:Sat|Sun`."""
    members: dict[str, np.ndarray] = {}
    for entry in spec.split(","):
        name, _, items = (part.strip() for part in entry.partition(":"))
        if not name or not items or name in members:
            raise UserError(
                f"`blocks` needs distinct entries NAME:VALUES, as in 'day:6-17,night:18-5' or "
                f"'rest:Sat|Sun', not {entry!r}."
            )
        members[name] = np.any([_matches(values, item) for item in items.split("|")], axis=0)
    table = np.array(list(members.values()))
    for wrong, where in ((table.sum(0) == 0, "no block"), (table.sum(0) > 1, "several blocks")):
        if wrong.any():
            found = listing(map(as_text, values[wrong]))
            raise UserError(f"`blocks` puts {found} in {where}; each value must be in one.")
    return table.argmax(0), list(members)


def _matches(values: np.ndarray, item: str) -> np.ndarray:
    """Marks the values that an item names. A range includes both ends, and may wrap around."""
    bounds = re.fullmatch(f"{_NUMBER}(?:-{_NUMBER})?", item)
    numbers = pd.to_numeric(values, errors="coerce")  # Codes such as "06" may have stayed text.
    if not bounds or np.isnan(numbers).any() or len(set(numbers)) < len(values):
        return values.astype(str) == item.strip()
    low, high = float(bounds[1]), float(bounds[2] or bounds[1])
    above, below = numbers >= low, numbers <= high
    return above & below if low <= high else above | below
