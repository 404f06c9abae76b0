"""The figures of a report."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.config.command_options import Cost
from experiments.reporting.study import Study, Variant
from fed_core.metrics import METRICS

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#7f3c8d"]
# The three lengths share no factor, so that 45 lines in a row differ even without their colours.
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.3, 1, 1.3)), (0, (2.2, 2.2))]
_MARKERS = "os^DvP<X>"
_MARKER_GAP = 0.16  # Along a line, as a share of the diagonal of the axes.
_FEW_POINTS = 6  # A line with no more has a marker on each.
_WIDTH, _HEIGHT, _LEGEND_LINE = 5.0, 3.3, 0.21  # Inches.
_MOST_NAMED = len(_DASHES) * len(_MARKERS)
_MOST_LINES = 80  # More switches than this are marked by the coloured strip alone.
_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.autolayout": False,  # With this and the next, `laid_out` leaves a figure no engine.
    "figure.constrained_layout.use": False,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Helvetica", "Arial"],
    "font.size": 10,
    "grid.color": "#e6e6e6",
    "pdf.fonttype": 42,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedlean",
    "text.parse_math": False,  # Users' names are text.
}


class Drawing(NamedTuple):
    """A figure, with its file name and what a reader needs to know of it."""

    name: str
    title: str
    caption: str
    figure: Figure


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Figures are drawn and saved inside this block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser has more fonts.
        yield


def laid_out(figure: Figure) -> Figure:
    """Fixes the figure's layout. While it has an engine, each save draws it twice."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)
    return figure


def scores(study: Study, target: float, cost: Cost) -> Iterator[Drawing]:
    """Yields the main score against the cost, if any variant has that, and against rounds."""
    caption = "Lines are means over seeds; bands span the lowest and highest. " * any(
        len(variant.runs) > 1 for variant in study.variants
    )
    caption += "The thin grey line is the target." + study.personal_note
    score = _axis_name(study.score)
    if any(variant.logs(cost.column) for variant in study.variants):
        unknown = [v.name for v in study.variants if v.federated and not v.logs(cost.column)]
        left_out = f" Not shown, as the cost is unknown: {', '.join(unknown)}." * bool(unknown)
        name = f"score_by_{cost.key.rpartition('_')[2]}"
        figure = _score_figure(study, target, cost)
        yield Drawing(name, f"{score} against {cost.title}", caption + left_out, figure)
    figure = _score_figure(study, target, None)
    yield Drawing("score_by_round", f"{score} against rounds", caption, figure)


def line(axes: Axes, index: int, x: Any, y: Any, **more: Any) -> tuple[Line2D, Line2D]:
    """Draws a figure's line number `index`, and returns its handle for the legend.

    Lines that coincide all stay visible: the markers are hollow, lie above every line, and start
    at different places.
    """
    colour, first = _colour(index), _MARKER_GAP * (index * 0.382 % 1)
    dashes = _DASHES[index % len(_DASHES)]
    (stroke,) = axes.plot(x, y, color=colour, linestyle=dashes, lw=1.3, **more)
    look = {"marker": _marker(index), "ms": 5, "mew": 0.9, "mfc": "none", "zorder": 3}
    spacing = (float(first), _MARKER_GAP) if len(x) > _FEW_POINTS else None
    (markers,) = axes.plot(x, y, color=colour, linestyle="none", markevery=spacing, **look, **more)
    return stroke, markers


def scatter(axes: Axes, index: int, x: Any, y: Any) -> Any:
    """Draws a figure's points number `index`, and returns their handle for the legend."""
    look = {"marker": _marker(index), "ec": _colour(index), "fc": "none", "lw": 0.7}
    return axes.scatter(x, y, s=16, rasterized=len(x) > 1000, **look)


def blocks(study: Study) -> Iterator[Drawing]:
    """Yields each block's score against rounds, for each variant that has blocks."""
    caption = "The strip at the bottom has the active block's colour, and changes at each switch."
    for number, variant in enumerate(study.variants, 1):
        run = variant.runs[0]
        if not run.manifest["blocks"]:
            continue
        score = run.manifest["block_score"]
        axes = score_axes(score, "Round")
        lines, names = [], []
        for index, name in enumerate(run.manifest["blocks"]):
            if (column := f"block_{index}_{score}") in run.history:
                means = by_seed(variant, column).mean(axis=1)
                lines.append(line(axes, index, means.index, means))
                names.append(name)
        active = run.history["block"].dropna().astype(int)
        starts = active[active.diff() != 0]
        edges = [*(starts.index - 1), active.index[-1]]
        bottom = axes.get_xaxis_transform()
        colours = [_colour(index) for index in starts]
        spans = list(zip(edges, np.diff(edges)))
        axes.broken_barh(spans, (0, 0.035), facecolors=colours, transform=bottom)
        if len(edges) <= _MOST_LINES:
            axes.vlines(edges[1:-1], 0, 1, "#cccccc", lw=0.6, transform=bottom, zorder=0)
        axes.grid(False, axis="x")
        axes.margins(x=0, y=0.08)
        figure = with_legend(axes, lines, names)
        yield Drawing(f"blocks_{number}", f"By block: {variant.name}", caption, figure)


def clients(study: Study) -> Iterator[Drawing]:
    """Yields sampling probability against client size, if there is sampling; and the labels."""
    axes = new_axes("Examples that the client trains on in a round", "Probability of uploading")
    points, names = [], []
    for index, variant in enumerate(study.variants):
        if variant.runs[0].flags["expected_clients_per_round"]:
            means = variant.runs[0].clients("examples", "probability").groupby("id").mean()
            points.append(scatter(axes, index, *means.to_numpy().T))
            names.append(variant.name)
    if points:
        log_x(axes, ticker.EngFormatter(sep=""))
        axes.set_ylim(0, 1.03)
        caption = "A point is one client's mean over its rounds, in the first seed's run."
        title = "Sampling probability against client size"
        yield Drawing("sampling", title, caption, with_legend(axes, points, names))
    yield _partition(study)


def _score_figure(study: Study, target: float, cost: Cost | None) -> Figure:
    """Draws the main score against a cost, or against rounds for None."""
    axes = score_axes(study.score, cost.axis if cost else "Round")
    lines, names = [], []
    band = 0.18 if len(study.variants) <= len(_COLOURS) else 0.08
    for index, variant in enumerate(study.variants):
        table = by_seed(variant, variant.runs[0].score_column())
        if cost and not variant.federated:  # It spends nothing, so it is a level line.
            x = np.linspace(0, 1, 100)
            level = np.full_like(x, table.iloc[-1].mean())
            lines.append(line(axes, index, x, level, transform=axes.get_yaxis_transform()))
        elif cost and not variant.logs(cost.column):
            continue
        else:
            table = table.loc[1:] if cost else table
            x = by_seed(variant, cost.column).mean(axis=1)[table.index] if cost else table.index
            lines.append(line(axes, index, x, table.mean(axis=1)))
            axes.fill_between(
                x, table.min(axis=1), table.max(axis=1), fc=_colour(index), alpha=band
            )
        names.append(variant.name)
    axes.axhline(target, color="#777777", lw=0.7, zorder=1)
    if cost and cost.key.endswith("bytes"):
        log_x(axes, ticker.EngFormatter(unit="B"))
    elif cost:
        log_x(axes, ticker.StrMethodFormatter("{x:,.10g}"))
    return with_legend(axes, lines, names)


def _partition(study: Study) -> Drawing:
    partition = study.first.manifest["partition"]
    counts, labels = np.array(partition["counts"], float), partition["labels"]
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes = new_axes(
        "Clients, largest first", "Label" if study.first.manifest["classes"] else "Target"
    )
    image = axes.imshow(shares.T, "Blues", vmin=0, aspect="auto", interpolation="none")
    shown = range(0, len(labels), -(-len(labels) // 12))
    axes.set_yticks(shown, [_short(labels[i], 14) for i in shown])
    few = partition["ids"] if len(counts) <= 10 else []
    axes.set_xticks(range(len(few)), [_short(name, 14) for name in few], rotation=30, ha="right")
    axes.grid(False)
    figure = axes.get_figure()
    figure.colorbar(image, label="Share of the client's rows", format=ticker.PercentFormatter(1, 0))
    caption = (
        f"{len(counts)} of {partition['population']:,} clients, from {counts[0].sum():,.0f} "
        f"training labels down to {counts[-1].sum():,.0f}, in the first run."
    )
    return Drawing("partition", "The partition's labels", caption, figure)


def confusion(names: Sequence[str], counts: np.ndarray) -> Figure:
    """Draws the share of each true class that is predicted as each class."""
    axes = new_axes("Predicted class", "True class")
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = axes.imshow(shares, "Blues", vmin=0, vmax=1, interpolation="none")
    shown = range(0, len(names), -(-len(names) // 16))
    labels = [_short(names[i], 14) for i in shown]
    axes.set_xticks(shown, labels, rotation=90)
    axes.set_yticks(shown, labels)
    axes.grid(False)
    axes.get_figure().colorbar(image, format=ticker.PercentFormatter(1, 0))
    return axes.get_figure()


def by_seed(variant: Variant, column: str) -> pd.DataFrame:
    """Returns a column for each seed, in the rounds for which all have a value."""
    columns = [run.history[column] for run in variant.runs if column in run.history]
    return pd.concat(columns, axis=1).dropna()


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def new_axes(x_label: str, y_label: str) -> Axes:
    """Returns the axes of a new figure."""
    axes = Figure((_WIDTH, _HEIGHT), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.grid(True)
    return axes


def _axis_name(score: str) -> str:
    return f"Test {METRICS[score].title}"


def score_axes(score: str, x_label: str) -> Axes:
    """Returns the axes of a new figure of a test score."""
    axes = new_axes(x_label, _axis_name(score))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    if METRICS[score].form.endswith("%"):
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return axes


def log_x(axes: Axes, formatter: ticker.Formatter) -> None:
    """Makes the x axis logarithmic, with few and round ticks."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks: ticker.Locator = ticker.MaxNLocator(5)  # A short axis may hold no round power of ten.
    if high > 5 * low:
        steps = (1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5)
        ticks = ticker.LogLocator(subs=steps, numticks=7)
    axes.xaxis.set(major_locator=ticks, major_formatter=formatter)
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def with_legend(axes: Axes, handles: Sequence[Any], names: Sequence[str]) -> Figure:
    """Returns the figure, made taller to hold a legend below the axes, where it hides no curve."""
    figure = axes.get_figure()
    if 0 < len(names) <= _MOST_NAMED:
        labels = [textwrap.fill(_short(name, 150), 48) for name in names]
        columns = max(1, min(4, 58 // (max(map(len, labels)) + 9)))
        lines = sum(label.count("\n") + 1 for label in labels)
        figure.set_figheight(_HEIGHT + _LEGEND_LINE * -(-lines // columns))
        look = {"frameon": False, "handlelength": 3.4, "columnspacing": 1.2}
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, **look)
    return figure


def _short(text: str, length: int) -> str:
    text = text if text.isprintable() and text.strip() else repr(text)
    return text if len(text) <= length else f"{text[: length - 1]}…"
