"""Formats and normalizes text, for ids, labels and messages."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

_WHOLE = re.compile(r"^([-+]?\d+)[.,]0+$")


def listing(items: Any, limit: int = 8) -> str:
    """Returns the first few items, for a message."""
    items = [str(item) for item in items]
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def are_quotable(values: Iterable[Any]) -> bool:
    """Whether all are as short as the names of categories. No summary may quote free text."""
    texts = map(str, values)
    return all(len(text.split()) <= 4 and len(text.encode()) <= 40 for text in texts)


def counted(count: Any, noun: str) -> str:
    """Returns "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_text(value: Any) -> str:
    """Returns a label or an id as people write it: 3.0 is "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@functools.lru_cache(16_384, typed=True)
def key(name: Any) -> str:
    """Normalizes a name or a category for comparison: drops case, spacing and a last period."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split()).rstrip(".")


def id_key(name: str) -> str:
    """Like `key`, for ids. 7.0 becomes 7, as a missing value makes ids floats; 007 stays 007."""
    return _WHOLE.sub(r"\1", key(name))


def sentences(facts: Mapping[str, Iterable[Any]]) -> list[str]:
    """Returns a sentence for each heading that has any items."""
    distinct = {what: dict.fromkeys(items) for what, items in facts.items()}
    return [f"{what}: {listing(items, 20)}." for what, items in distinct.items() if items]
