"""A table's headings and values as text, for the page, for LaTeX and for a terminal."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from experiments.reporting.study import Row
from fed_core import tables
from fed_core.metrics import METRICS

_WORDS = {name: metric.title for name, metric in METRICS.items()} | {
    "std": "Std. dev. of",
    "setup": "set-up",
}


class Table(NamedTuple):
    """Rows of plain values. Its CSV file has them all, and `readable` picks what people see.

    Attributes:
        name: The name of its files.
        rows: A column `KEY` has a confidence interval if there are `KEY_low` and `KEY_high`.
        score: The main score, which gives the unit of columns such as `target`.
        shown: The columns that people see, in order. By default, all.
        named_prefix: Starts the keys of any columns of counts that are named by the user's text.
    """

    name: str
    rows: Sequence[Row]
    score: str
    shown: Sequence[str] = ()
    named_prefix: str | None = None


class Cell(NamedTuple):
    """A value as text, and its confidence interval if it has one."""

    text: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.text} ({self.interval})" if self.interval else self.text


class Column(NamedTuple):
    """A column as people see it. Text is aligned to the left, and numbers to the right."""

    heading: str
    is_text: bool
    cells: list[Cell]


def readable(table: Table) -> list[Column]:
    """Returns the columns to show: those that have a value, and set-up only if there was some."""
    columns, keys = [], list(table.shown or (table.rows[0] if table.rows else ()))
    if not any(row.get("setup_bytes") for row in table.rows):
        repeated = [key for key in keys if key in ("total_bytes", "training_bytes")][1:]
        keys = [key for key in keys if key not in ("setup_bytes", *repeated)]
    for key in keys:
        values = [row.get(key) for row in table.rows]
        if table.named_prefix and key.startswith(table.named_prefix):
            cells = [Cell(value_text("count", value, table.score)) for value in values]
            columns.append(Column(key, False, cells))
        elif any(value is not None for value in values):
            cells = [_cell(key, row, table.score) for row in table.rows]
            columns.append(Column(heading(key), isinstance(values[0], str), cells))
    return columns


def heading(key: str) -> str:
    """Returns a column's title."""
    text = " ".join(_WORDS.get(word, word) for word in re.findall(r"(?<![^_])pr_auc|[^_]+", key))
    return text[0].upper() + text[1:]


def value_text(key: str, value: Any, score: str) -> str:
    """Returns a value in the unit that its column's name implies."""
    if isinstance(value, str):
        return value
    if value is None or math.isnan(value):
        return "–"
    last = key.rpartition("_")[2]
    if last == "bytes":
        return tables.format_bytes(value)
    if last == "difference":
        return f"{value:+z{METRICS[score].form}}".replace("%", " pt").replace("-", "−")
    metric = METRICS.get(score if last in ("target", "forgetting", "validation") else last)
    if metric and metric.perfect:  # Errors are in any unit, and are shown as other numbers are.
        return f"{value:{metric.form}}"
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}×" if last in ("saving", "ratio") else number


def _cell(key: str, row: Row, score: str) -> Cell:
    text = value_text(key, row.get(key), score)
    if key == "seeds_reached":
        return Cell(f"{text} of {row['seeds']}")
    if row.get(f"{key}_low") is None:
        return Cell(text)
    ends = (value_text(key, row[f"{key}_{end}"], score) for end in ("low", "high"))
    return Cell(text, " to ".join(end.removesuffix("×").removesuffix(" pt") for end in ends))
