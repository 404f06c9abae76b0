"""The keys by which columns are matched with options, and with the columns of other files."""

import collections
from collections.abc import Iterable

from fed_data.phrases import key

LABEL_NAMES = ("label", "labels", "target", "y")


class ColumnKeys:
    """Ignores case and spacing, except in names that differ only so in one header, as b and B."""

    def __init__(self, *headers: Iterable[object]) -> None:
        self._twins: set[str] = set()
        for header in headers:
            counts = collections.Counter(map(key, {str(name).strip() for name in header}))
            self._twins |= {name for name, count in counts.items() if name and count > 1}

    def __call__(self, name: object) -> str:
        return str(name).strip() if key(name) in self._twins else key(name)
