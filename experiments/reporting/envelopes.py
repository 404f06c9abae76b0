"""The figure of score against total bytes, with the best that each family reached at each size."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from experiments.config.command_options import COSTS, Cost
from experiments.reporting import report_figures
from experiments.reporting.report_figures import Drawing
from experiments.reporting.study import Study, Variant
from fed_core import metrics

CONVENTIONAL, OURS = "Conventional FedAvg", "With fedlean's methods"
_COLOURS = {CONVENTIONAL: "#444444", OURS: "#0072b2"}
_SHOWN_POINTS = 6  # Below the best score, at least.


class Mark(NamedTuple):
    """A final result, which the figure names."""

    name: str
    total_bytes: float
    score: float


def envelope(scores: pd.Series, metric: str) -> pd.Series:
    """Returns those of the scores, indexed by bytes, that no cheaper one matches."""
    signed = (metrics.sign(metric) * scores.dropna()).groupby(level=0).max()
    return metrics.sign(metric) * signed[~(signed <= signed.cummax().shift())]


def figure(
    families: Mapping[str, pd.Series],
    marks: Sequence[Mark],
    metric: str,
    part: str,
    target: float | None = None,
    cost: Cost = COSTS["total"],
) -> Figure:
    """Draws each family's scores by their bytes, its envelope and the marks, near the best."""
    axes = report_figures.score_axes(metric, cost.axis)
    axes.set_ylabel(f"{part.capitalize()} {metrics.METRICS[metric].title}")
    every, sign = pd.concat(families.values()), metrics.sign(metric)
    best = sign * max(sign * score for score in (*every, *(mark.score for mark in marks)))
    depth = max(_SHOWN_POINTS, 2 * metrics.shortfall(metric, target or best, best))
    low, high = (metrics.worse_by(metric, best, points) for points in (depth, -0.08 * depth))
    sizes = [*every.index[sign * every >= sign * low], *(mark.total_bytes for mark in marks)]
    handles, last = [], max(sizes) * 1.3
    for name, scores in families.items():
        look, steps = {"color": _COLOURS[name]}, envelope(scores, metric)
        axes.scatter(scores.index, scores, 4, alpha=0.25, lw=0, rasterized=True, **look)
        x, y = [*steps.index, last], [*steps, steps.iloc[-1]]
        dashes = "--" if name == CONVENTIONAL else "-"
        handles += axes.step(x, y, where="post", lw=1.5, linestyle=dashes, **look)
    for index, mark in enumerate(marks, 1):
        handles.append(report_figures.scatter(axes, index, [mark.total_bytes], [mark.score]))
        handles[-1].set(sizes=[50], linewidth=1.5, zorder=4)
    if target is not None:
        axes.axhline(target, color="#777777", lw=0.7, zorder=1)
    axes.set(xlim=(min(sizes) / 1.5, last), ylim=sorted((low, high)))
    report_figures.log_x(axes, ticker.EngFormatter(unit="B"))
    return report_figures.with_legend(axes, handles, [*families, *(mark.name for mark in marks)])


def of_study(study: Study, target: float) -> list[Drawing]:
    """Returns the figure of the variants that count their bytes, if there are several."""
    variants = [each for each in study.variants if each.federated and each.logs("total_bytes")]
    curves: dict[str, list[pd.Series]] = {}
    marks = []
    for variant in variants:
        scores = (
            report_figures.by_seed(variant, variant.runs[0].score_column()).loc[1:].mean(axis=1)
        )
        spent = report_figures.by_seed(variant, "total_bytes").mean(axis=1)[scores.index]
        ends = [(run.at("total_bytes"), run.summary[run.score_column()]) for run in variant.runs]
        marks.append(Mark(variant.name, *np.mean(np.array(ends, float), 0)))
        curve = pd.Series([*scores, marks[-1].score], [*spent, marks[-1].total_bytes])
        curves.setdefault(CONVENTIONAL if _is_conventional(variant) else OURS, []).append(curve)
    if len(variants) < 2:
        return []
    families = {name: pd.concat(own).loc[lambda s: s.index > 0] for name, own in curves.items()}
    caption = (
        "Markers are final scores, dots earlier ones, as means over seeds. A line is the best "
        "score for at most so many bytes; conventional variants send all the weights, at 8 bits or "
        "more. Scores far from the best are cut off."
    )
    drawn = figure(families, marks, study.score, "test", target)
    return [Drawing("frontier", "Final score against total bytes", caption, drawn)]


def _is_conventional(variant: Variant) -> bool:
    flags = variant.runs[0].flags
    is_fine = flags["compression"] == "uniform" and (flags["num_levels"] or 0) >= 256
    is_plain = is_fine or flags["compression"] in (None, "none", "float16")
    others = flags["subspace"], flags["expected_clients_per_round"], flags["downlink_codec"]
    return is_plain and not any(others) and (flags["downlink_bits"] or 8) >= 8
