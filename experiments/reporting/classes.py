"""The tables and figures about each class: its scores, and the confusion matrix."""

from collections.abc import Iterator

import numpy as np

from experiments.reporting import report_figures
from experiments.reporting.report_figures import Drawing
from experiments.reporting.study import Row, Study, Variant

_MOST_COLUMNS = 12  # A matrix of more classes is drawn.
PREDICTED = "as "  # Starts a column that is named for a class.


def scores(study: Study) -> list[Row]:
    """Returns each class's precision, recall and F1, in each variant's first run."""
    rows = []
    for variant, names, counts in _matrices(study):
        hits, true, predicted = np.diag(counts), counts.sum(1), counts.sum(0)
        ratio = lambda part, whole: float(part / whole) if whole else None
        rows += [
            {
                "variant": variant.name,
                "class": name,
                "examples": float(true[i]),
                "precision": ratio(hits[i], predicted[i]),
                "recall": ratio(hits[i], true[i]),
                "f1": ratio(2 * hits[i], true[i] + predicted[i]),
            }
            for i, name in enumerate(names)
        ]
    return rows


def confusion(study: Study) -> list[Row]:
    """Returns a row for each true class, with a column for each predicted one, if they are few."""
    matrices = [each for each in _matrices(study) if len(each[1]) <= _MOST_COLUMNS]
    columns = dict.fromkeys(PREDICTED + name for _, names, _ in matrices for name in names)
    return [
        {"variant": variant.name, "class": name}
        | columns
        | {PREDICTED + other: count for other, count in zip(names, row)}
        for variant, names, counts in matrices
        for name, row in zip(names, counts.tolist())
    ]


def drawings(study: Study) -> Iterator[Drawing]:
    """Yields the matrices that have too many classes for a table."""
    caption = "Shares of each true class's test rows. The run's summary.json has the counts."
    for variant, names, counts in _matrices(study):
        if len(names) > _MOST_COLUMNS:
            number = [each.name for each in study.variants].index(variant.name) + 1
            figure = report_figures.confusion(names, counts)
            yield Drawing(f"confusion_{number}", f"Confusion: {variant.name}", caption, figure)


def _matrices(study: Study) -> Iterator[tuple[Variant, list[str], np.ndarray]]:
    for variant in study.variants:
        run = variant.runs[0]
        if counts := run.summary.get("confusion"):
            yield variant, run.manifest["classes"], np.array(counts)
