"""Parses `domains`, in which the user declares what each column holds.

An entry is `NAME=LOW:HIGH` for numbers or `NAME=A|B|C` for categories. `*` names all the other
features, and `label` the label.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from fed_core.errors import UserError
from fed_data.options import Options
from fed_data.tables.column_keys import LABEL_NAMES, ColumnKeys

FORMS = "NAME=LOW:HIGH for numbers, or NAME=A|B|C for categories"
NONE_LEFT_OUT = "With `domains` no row is left out for what it holds; correct or remove this one."


class Range(NamedTuple):
    """The usual values of a column of numbers."""

    low: float
    high: float


Domain = Range | list[float] | list[str]  # Categories are sorted.


class Domains:
    """The entries of `domains`, for a source with these features."""

    def __init__(self, options: Options, features: Sequence[str] = ()) -> None:
        label = options.label_column or "label"
        self._key = ColumnKeys([*features, label])
        self._entries: dict[str, Domain] = {}
        for entry in options.domains:
            name = entry.partition("=")[0]
            if self._key(name) in self._entries:
                raise UserError(f"`domains` names {name!r} twice; remove one.")
            self._entries[self._key(name)] = _parsed(entry)
        unread = (options.client_column, options.grouped_by, *options.drop_columns)
        self._features = {*map(self._key, features)} - {*map(self._key, filter(None, unread))}
        self._labels = {self._key(label), *LABEL_NAMES} - self._features

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._entries

    @property
    def unknown(self) -> set[str]:
        """The names that are neither a feature's nor the label's."""
        return self._entries.keys() - {"*", *self._labels, *self._features}

    @property
    def of_label(self) -> Domain | None:
        """The label's domain, if it has one."""
        found = [self._entries[name] for name in self._labels if name in self._entries]
        if len(found) > 1:
            raise UserError("`domains` names the label twice; remove one.")
        return found[0] if found else None

    def of(self, feature: str) -> Domain | None:
        """Returns a feature's own domain, or else that of `*`."""
        return self._entries.get(self._key(feature), self._entries.get("*"))


def is_text(domain: Domain | None) -> bool:
    """Whether these are categories that are matched by their spelling, and not as numbers."""
    return isinstance(domain, list) and isinstance(domain[0], str)


def _parsed(entry: str) -> Domain:
    text = entry.partition("=")[2]
    values = [value.strip() for value in text.split("|" if "|" in text else ":")]
    numbers = pd.to_numeric(values, errors="coerce").astype(float).tolist()
    numeric = all(map(math.isfinite, numbers))
    if "|" in text and all(values) and len(set(numbers if numeric else values)) == len(values):
        return sorted(numbers) if numeric else sorted(values)
    if "|" not in text and numeric and len(numbers) == 2 and numbers[0] < numbers[1]:
        return Range(*numbers)
    raise UserError(
        f"`domains` has {entry!r}. Give {FORMS}, with LOW below HIGH and no category empty or "
        "repeated."
    )
