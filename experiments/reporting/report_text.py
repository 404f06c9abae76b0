"""A study's values and warnings as text, for the page and for a terminal."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.reporting import comparable, report_tables
from experiments.reporting.results import Row, Study
from fed_core import tables
from fed_core.metrics import METRICS

_BIASED = ("topk", "scaled_sign")


def warnings(study: Study) -> list[str]:
    """Returns what a reader must know before comparing."""
    found = list(study.warnings)
    if (count := len(comparable.groups(study))) > 1:
        found.append(
            f"These runs are on different data or labels, splits or columns, so their scores do "
            f"not compare. They are shown in {count} groups."
        )
    if study.failures:
        found.append(f"Runs that failed or did not finish: {len(study.failures)}.")
    for variant in study.variants:
        if stuck := sum(run.summary["at_chance"] for run in variant.runs):
            found.append(
                f"{variant.name} is stuck at chance in {stuck} of {len(variant.runs)} seeds."
            )
        run = variant.runs[0]
        turns = math.ceil(run.summary["rounds"] / (run.flags["rounds_per_block"] or 1))
        if idle := run.manifest["blocks"][turns:]:
            found.append(f"{variant.name} ended before {len(idle)} of its blocks had trained.")
        if any(run.summary.get("rounds_not_logged") for run in variant.runs):
            found.append(
                f"{variant.name} has a run whose metrics.csv lost rounds before it resumed, so it "
                f"is not known when that met the target."
            )
        if "name" in run.flags and run.summary["uplink_bytes"] is None:
            found.append(f"{variant.name} does not count its bytes, so they are unknown, not zero.")
        if run.flags["compression"] in _BIASED and run.flags["error_feedback"] == "none":
            found.append(
                f"{variant.name} has a biased codec that is usually run with error feedback. "
                f"It runs without; add --error_feedback=classic."
            )
    return found


def ending(study: Study, target: float | None, page: Path) -> str:
    """Returns what a command prints once it has written `page`."""
    notes = (f"Warning: {text}" for text in warnings(study))
    shown = (f"{_table(group, target)}\n" for group in comparable.groups(study))
    return "\n".join(["", *shown, *notes, f"Report: {page}"])


def _table(study: Study, target: float | None) -> str:
    goal, name = report_tables.target(study, target), f"test_{study.score}"
    rows = [
        {
            "variant": row.pop("variant"),
            name: last[name],
            "after_rounds": last.get("after_rounds"),
            **row,
        }
        for row, last in zip(report_tables.to_target(study, goal), report_tables.final(study))
    ]
    keys, texts = cells(rows, study.score)
    lines = [list(map(heading, keys)), *texts]
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    padded = lambda line: [line[0].ljust(first), *map(str.rjust, line[1:], widths)]
    caption = "The score is after the last round; bytes and rounds are to the target."
    return "\n".join(
        [*filter(None, [study.title]), caption, *("  ".join(padded(line)) for line in lines)]
    )


def cells(rows: Sequence[Row], score: str) -> tuple[list[str], list[list[str]]]:
    """Returns the columns that have any value, and the rows as text."""
    keys = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    return keys, [[value_text(key, row[key], score) for key in keys] for row in rows]


def heading(key: str) -> str:
    """Returns a column's title."""
    words = {name: metric.title for name, metric in METRICS.items()} | {"std": "Std. dev. of"}
    text = " ".join(words.get(word, word) for word in key.split("_"))
    return text[0].upper() + text[1:]


def value_text(key: str, value: Any, score: str) -> str:
    """Returns a value in the unit that its column's name implies."""
    if isinstance(value, str):
        return value
    if value is None or math.isnan(value):
        return "–"
    if key.endswith("bytes"):
        return tables.format_bytes(value)
    last = key.rpartition("_")[2]
    metric = METRICS.get(score if last in ("target", "forgetting", "validation") else last)
    if metric and metric.perfect:  # Errors are in any unit, and are shown as other numbers are.
        return f"{value:{metric.form}}"
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}×" if key.endswith("saving") else number
