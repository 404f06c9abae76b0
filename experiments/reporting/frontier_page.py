"""The report of a search."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.config import settings
from experiments.config.command_options import COSTS
from experiments.reporting import envelopes, report_figures, report_page
from experiments.reporting.report_figures import Drawing
from experiments.reporting.sections import Section
from experiments.reporting.table_text import Table
from fed_core import metrics

_CHOICES = {"": "Answer", "conventional_": "Conventional choice", "reference_": "Reference"}
_FAMILIES = {"conventional": envelopes.CONVENTIONAL, "lean": envelopes.OURS}
_ENVELOPES = "A line is a family's best score for at most so many bytes. Low scores are cut off."
_CONFIRMED = (
    "Dots are the finalists' evaluations, as means over the fresh seeds, and markers the choices. "
    f"The thin grey line is the target. {_ENVELOPES}"
)
_SEARCHED = f"Dots are the evaluations of every trial, on the search's own seed. {_ENVELOPES}"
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
    metric, points = summary["metric"], points.dropna(subset="round")
    validation, cost = f"validation_{metric}", COSTS[summary["cost"]]
    scores = points[[cost.key, validation]].astype(float).assign(family=points["family"])
    is_confirmed = points["stage"] == "confirmation"
    same = [points[name] for name in ("family", "flags", "round")]
    by_point = scores[is_confirmed].drop(columns="family").groupby(same)
    means = by_point.mean()[by_point.size() == len(summary["seeds"])].reset_index()
    rows: list[dict[str, Any]] = [
        {"choice": name}
        | {key: summary[prefix + key] for key in (cost.key, f"test_{metric}", validation, "rounds")}
        | {"flags": " ".join(settings.flag(*each) for each in summary[f"{prefix}keywords"].items())}
        for prefix, name in _CHOICES.items()
        if summary[f"{prefix}keywords"]
    ]
    marks = [envelopes.Mark(row["choice"], row[cost.key], row[validation]) for row in rows]
    target = summary[validation]
    if summary["within"] is not None:
        target = metrics.worse_by(metric, summary[f"reference_{validation}"], summary["within"])
    with report_figures.style():
        confirmed = envelopes.figure(
            _by_family(means, cost.key, validation), marks, metric, "validation", target, cost
        )
        searched = _by_family(scores[~is_confirmed], cost.key, validation)
        drawings = [
            Drawing("frontier", f"Score against {cost.title}", _CONFIRMED, confirmed),
            Drawing(
                "search",
                "The search",
                _SEARCHED,
                envelopes.figure(searched, [], metric, "validation", cost=cost),
            ),
        ]
        parts = [
            Section("The answer", " ".join(lines), drawings=drawings),
            Section("The choices", _NOTE, Table("choices", rows, metric)),
        ]
        report_page.save_parts(folder, parts)
        return report_page.write_page(folder, [], [("", description, parts)], [])


def _by_family(points: pd.DataFrame, size: str, score: str) -> dict[str, pd.Series]:
    groups = points.set_index(size).groupby("family")[score]
    return {_FAMILIES[str(name)]: own for name, own in groups}
