"""The report of a search."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.config import settings
from experiments.reporting import envelopes, report_figures, report_page
from experiments.reporting.report_figures import Drawing
from experiments.reporting.sections import Section
from experiments.reporting.table_text import Table
from fed_core import metrics

_CHOICES = {"": "Answer", "conventional_": "Conventional choice", "reference_": "Reference"}
_FAMILIES = {"conventional": envelopes.CONVENTIONAL, "lean": envelopes.OURS}
_CAPTION = (
    "Dots are the evaluations of every trial on the search's seed, and a line is their best score "
    "for at most so many bytes. Markers are means over the fresh seeds, which split the data anew. "
    "The thin grey line is their target. Scores far from the best are cut off."
)
_NOTE = (
    "Means over the fresh seeds. The reference is conventional FedAvg, tuned for its score alone. "
    "All three were chosen on validation rows, before any test row was read."
)


def write(
    folder: Path,
    description: str,
    lines: Sequence[str],
    summary: Mapping[str, Any],
    points: pd.DataFrame,
) -> Path:
    """Writes the page, its figure and its table, from summary.json and frontier.csv."""
    metric, searched = summary["metric"], points[points["stage"] == "search"].dropna(subset="round")
    validation = f"validation_{metric}"
    families = {
        _FAMILIES[str(name)]: pd.Series(
            own[validation].to_numpy(), own["total_bytes"].astype(float)
        )
        for name, own in searched.groupby("family")
    }
    rows: list[dict[str, Any]] = [
        {"choice": name}
        | {
            key: summary[prefix + key]
            for key in ("total_bytes", f"test_{metric}", validation, "rounds")
        }
        | {"flags": " ".join(settings.flag(*each) for each in summary[f"{prefix}keywords"].items())}
        for prefix, name in _CHOICES.items()
        if summary[f"{prefix}keywords"]
    ]
    marks = [envelopes.Mark(row["choice"], row["total_bytes"], row[validation]) for row in rows]
    target = summary[validation]
    if summary["within"] is not None:
        target = metrics.worse_by(metric, summary[f"reference_{validation}"], summary["within"])
    with report_figures.style():
        figure = envelopes.figure(families, marks, metric, "validation", target)
        drawing = Drawing("frontier", "Score against total bytes", _CAPTION, figure)
        parts = [
            Section("The answer", " ".join(lines), drawings=[drawing]),
            Section("The choices", _NOTE, Table("choices", rows, metric)),
        ]
        report_page.save_parts(folder, parts)
        return report_page.write_page(folder, [], [("", description, parts)], [])
