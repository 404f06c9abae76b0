"""A report's notes on private runs: their guarantees, and that the report itself is not private."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from experiments.folders import private_files
from experiments.reporting.study import Row, Study, Variant
from fed_core import epsilon

NOTE = (
    "Each ε is that of one run's model.keras, the largest over seeds. Models that are trained on "
    "the same data and all released add up their ε."
)


def guarantees(study: Study) -> list[Row]:
    """Returns each private variant's guarantee, and the noise and the clip behind it."""
    rows = []
    for variant in _private(study):
        worst = max(variant.runs, key=lambda run: run.summary["epsilon"])
        row = {"variant": variant.name, **{name: worst.summary[name] for name in epsilon.COLUMNS}}
        row["epsilon"] = epsilon.rounded_up(row["epsilon"])
        rows.append(row | {name: worst.flags[name] for name in ("noise_multiplier", "clip_norm")})
    return rows


def warnings(study: Study) -> Iterator[str]:
    """Yields the notice, if any run is private."""
    if rows := guarantees(study):
        which = f", with {epsilon.statement(rows[0])}" if len(study.variants) == 1 else ""
        yield f"This report is not private: its numbers have no noise. Only model.keras is{which}."
        if {row["variant"] for row in study.grid} & {row["variant"] for row in rows}:
            yield "No ε covers the choice of a grid's point."


def column(study: Study) -> dict[str, str]:
    """Returns the cell that marks each row of a saved table; nothing if no run is private."""
    return next((private_files.column(variant.runs[0].flags) for variant in _private(study)), {})


def stamp(figure: Figure) -> None:
    """Marks a figure that is saved apart from the page."""
    figure.text(0.995, 0.005, "Not private", ha="right", va="bottom", size="x-small", color="gray")


def _private(study: Study) -> list[Variant]:
    return [each for each in study.variants if private_files.is_private(each.runs[0].flags)]
