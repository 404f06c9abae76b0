"""Values as people write them, for ids, labels and messages."""

from typing import Any


def listing(items: Any, limit: int = 8) -> str:
    """Returns the first few items, for a message."""
    items = [str(item) for item in items]
    rest = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def counted(count: Any, noun: str) -> str:
    """Returns "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_text(value: Any) -> str:
    """Returns a label or an id as people write it: 3.0 is "3"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
