"""The tables and figures about the clients' own models, beside the global model."""

from collections.abc import Iterator

import pandas as pd
from matplotlib import ticker

from experiments.folders import history
from experiments.reporting import report_figures, report_tables
from experiments.reporting.report_figures import Drawing
from experiments.reporting.study import Row, Study, Variant
from fed_core.metrics import METRICS, sign

SHOWN_CLIENTS = 1000


def by_variant(study: Study) -> list[Row]:
    """Returns each variant's global and personal scores, if any variant has personal ones."""
    if not _variants(study):
        return []
    name = study.score
    clients = [f"{kind}_client_personal_{name}" for kind in ("mean", "worst")]
    rows = []
    for variant in study.variants:
        means = report_tables.means(variant, [f"test_{name}", f"personal_test_{name}", *clients])
        shared = means.pop(f"test_{name}")
        first = {
            "variant": variant.name,
            f"global_test_{name}": shared if _has_global(variant) else None,
        }
        rows.append(first | means | report_tables.means(variant, ["total_bytes"]))
    return rows


def by_client(study: Study) -> list[Row]:
    """Returns the clients of each variant's first run, with the worst personal score first."""
    rows: list[Row] = []
    for variant in _variants(study):
        table = _clients(variant, study.score).head(SHOWN_CLIENTS).astype(object)
        records = table.where(table.notna(), None).to_dict("records")
        rows += ({"variant": variant.name} | record for record in records)
    return rows


def drawings(study: Study) -> Iterator[Drawing]:
    """Yields a scatter plot of each client's personal score against its global one."""
    name, title = study.score, METRICS[study.score].title
    if not (variants := _variants(study)):
        return
    axes = report_figures.new_axes(f"The global model's {title}", f"Its own model's {title}")
    points, names = [], []
    for index, variant in enumerate(study.variants):
        if variant in variants and _has_global(variant):
            table = _clients(variant, name)
            x, y = table[f"global_{name}"], table[f"personal_{name}"]
            points.append(report_figures.scatter(axes, index, x, y))
            names.append(variant.name)
    if points:
        low = min(*axes.get_xlim(), *axes.get_ylim())
        axes.axline((low, low), slope=1, color="#777777", lw=0.7, zorder=0)
        for axis in (axes.xaxis, axes.yaxis) if METRICS[name].form.endswith("%") else ():
            axis.set_major_formatter(ticker.PercentFormatter(1, 0))
        caption = "A point is one client, in the first seed's run. On the grey line, the two agree."
        figure = report_figures.with_legend(axes, points, names)
        yield Drawing("personal_by_client", f"Each client's test {title}", caption, figure)


def _variants(study: Study) -> list[Variant]:
    return [variant for variant in study.variants if variant.logs(f"personal_test_{study.score}")]


def _has_global(variant: Variant) -> bool:
    return variant.runs[0].flags["baseline"] != "local_only"


def _clients(variant: Variant, name: str) -> pd.DataFrame:
    own = f"personal_{name}"
    table = history.client_tests(variant.runs[0].folder, ["examples", name, own])
    table[name] = table[name] if _has_global(variant) else float("nan")
    table = table.rename(columns={name: f"global_{name}"})
    return table.sort_values(own, ascending=sign(name) > 0, kind="stable")
