"""Lays a study out as one HTML page that loads nothing and runs nothing."""

import io
import re
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from experiments.folders import run_folder
from experiments.reporting import comparable, report_figures, report_tables, report_text
from experiments.reporting.report_figures import Drawing
from experiments.reporting.results import Row, Study
from fed_core import files, tables
from fed_core.metrics import METRICS

_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_OF_A_GROUP = re.compile(r"(to_target|final|totals|score_by_(bytes|round))_\d+\.(csv|pdf|png)")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2024; background: #fff; max-width: 72rem;
       margin: 0 auto; padding: 1rem 1rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.6rem; margin: .5rem 0; }
h2 { font-size: 1.2rem; margin: 2rem 0 .5rem; border-bottom: 1px solid #d8dce0; }
h2.group { font-size: 1.4rem; border-bottom: 2px solid #1c2024; }
h3 { font-size: 1rem; margin: .5rem 0 0; }
p, figcaption { color: #50575e; margin: .4rem 0; }
figcaption, table { font-size: .875rem; }
.warning { color: #1c2024; background: #fff4d6; border-left: 4px solid #e69f00; padding: .5rem; }
.figures { display: grid; gap: 1rem 2rem;
           grid-template-columns: repeat(auto-fill, minmax(min(26rem, 100%), 1fr)); }
figure { margin: 0; }
svg { width: 100%; height: auto; }
.scroll { overflow-x: auto; /* The shadow shows that a table goes on to the right. */
          background: linear-gradient(to left, #fff 50%, #fff0) right / 3rem no-repeat local,
                      linear-gradient(to left, #0003, #0000) right / 1rem no-repeat scroll; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: .3rem .6rem; border-bottom: 1px solid #e6e8eb; text-align: right; }
th { vertical-align: bottom; }
td { white-space: nowrap; }
.text { text-align: left; white-space: normal; min-width: 7rem; }
</style>
"""


def write(study: Study, folder: Path, target: float | None, *, for_papers: bool = True) -> Path:
    """Writes report.html and returns its path; `for_papers` adds figures/ and tables/."""
    sheets = {
        "grid": study.grid,
        "dropped": report_tables.dropped(study),
        "failures": study.failures,
    }
    with report_figures.style():
        blocks, clients = list(report_figures.blocks(study)), list(report_figures.clients(study))
        if for_papers:
            _clear(folder)
            _save(folder, blocks + clients, sheets | {"curves": report_tables.curves(study)})
        title = escape(f"fedlean report: {folder.resolve().name}")
        table = lambda name: _table(sheets[name], study.score)
        parts = [
            _HEAD,
            f"<title>{title}</title>\n<h1>{title}</h1>",
            *(f'<p class="warning">{escape(text)}</p>' for text in report_text.warnings(study)),
        ]
        for number, group in enumerate(comparable.groups(study), 1):
            suffix = f"_{number}" if number > 1 else ""
            parts += _ranking(group, target, folder if for_papers else None, suffix)
        parts += [
            _section("Grid", table("grid"), "Each variant's point is chosen on validation data."),
            _section("Failed runs", table("failures")),
            _section("Blocks", _figures(blocks)),
            _section("Clients", _figures(clients)),
            _section("Clients dropped", table("dropped") or _paragraph("No client was dropped.")),
            _section("Flags", _table(_flags(study), study.score)),
        ]
    files.write_text(folder / run_folder.PAGE, "\n".join(filter(None, parts)) + "\n</html>\n")
    return folder / run_folder.PAGE


def _ranking(group: Study, target: float | None, folder: Path | None, suffix: str) -> list[str]:
    """Returns the parts that rank variants whose scores compare, and saves them in any `folder`."""
    goal = report_tables.target(group, target)
    sheets = {
        "to_target": report_tables.to_target(group, goal),
        "final": report_tables.final(group),
        "totals": report_tables.totals(group),
    }
    scores = list(report_figures.scores(group, goal))
    if folder:
        _save(folder, scores, sheets, suffix)
    table = lambda name: _table(sheets[name], group.score)
    shown = report_text.value_text("target", goal, group.score)
    reaching = (
        f"The target is a test {METRICS[group.score].title} of {shown}, as the mean of three "
        f"evaluations in a row. Rounds and bytes are means over the seeds that reached it. The "
        f"saving is against the first row, on the same seeds; a variant that missed the target in "
        f"a seed where the first row met it has none."
    )
    return [
        group.title and f'<h2 class="group">{escape(group.title)}</h2>',
        _paragraph(group.first.manifest["description"]),
        _figures(scores),
        _section("Bytes and rounds to the target", table("to_target"), reaching),
        _section("Scores after the last round", table("final"), "Means over seeds."),
        _section("The whole run", table("totals"), "Means over seeds."),
    ]


def _clear(folder: Path) -> None:
    """Removes the files of an earlier report's further groups, which this one may not have."""
    for path in (*folder.glob("figures/*"), *folder.glob("tables/*")):
        if _OF_A_GROUP.fullmatch(path.name):
            path.unlink()


def _save(
    folder: Path, drawings: Iterable[Drawing], sheets: dict[str, list[Row]], suffix: str = ""
) -> None:
    for part in ("figures", "tables"):
        (folder / part).mkdir(exist_ok=True)
    for drawing in drawings:
        drawing.figure.savefig(folder / "figures" / f"{drawing.name}{suffix}.pdf")
        drawing.figure.set_layout_engine("none")  # The layout that was just found serves the rest.
        drawing.figure.savefig(folder / "figures" / f"{drawing.name}{suffix}.png")
    for name, rows in sheets.items():
        path = folder / "tables" / f"{name}{suffix}.csv"
        tables.write_csv(path, rows) if rows else path.unlink(missing_ok=True)


def _flags(study: Study) -> list[Row]:
    """Returns the flags that all variants share, and then each one's own."""
    every = [variant.runs[0].flags | {"random_seed": None} for variant in study.variants]
    shared = {name for name in every[0] if all(f.get(name) == every[0][name] for f in every)}
    text = lambda flags: ", ".join(f"{k}={v}" for k, v in flags.items() if v is not None)
    rows = [{"variant": "all", "flags": text({k: v for k, v in every[0].items() if k in shared})}]
    for variant, flags in zip(study.variants, every):
        if own := text({name: value for name, value in flags.items() if name not in shared}):
            rows.append({"variant": variant.name, "flags": own})
    return rows


def _section(title: str, body: str, note: str = "") -> str:
    return body and f"<h2>{title}</h2>\n{note and _paragraph(note)}{body}"


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>\n"


def _figures(drawings: Sequence[Drawing]) -> str:
    def one(drawing: Drawing) -> str:
        drawing.figure.savefig(buffer := io.StringIO(), format="svg", metadata=_NO_METADATA)
        svg, title = buffer.getvalue().partition("<svg")[2], escape(drawing.title)
        return (
            f'<figure><h3>{title}</h3><svg role="img" aria-label="{title}"{svg}'
            f"<figcaption>{escape(drawing.caption)}</figcaption></figure>"
        )

    return f'<div class="figures">{"".join(map(one, drawings))}</div>' if drawings else ""


def _table(rows: Sequence[Row], score: str) -> str:
    if not rows:
        return ""
    keys, cells = report_text.cells(rows, score)
    looks = [' class="text"' if isinstance(rows[0][key], str) else "" for key in keys]

    def line(tag: str, texts: Iterable[str]) -> str:
        items = (f"<{tag}{look}>{escape(text)}</{tag}>" for look, text in zip(looks, texts))
        return f"<tr>{''.join(items)}</tr>\n"

    body = line("th", map(report_text.heading, keys))
    body += "".join(line("td", texts) for texts in cells)
    return f'<div class="scroll" tabindex="0"><table>\n{body}</table></div>'
