"""Lays a study out as one HTML page that loads nothing and runs nothing."""

import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from experiments import report_figures, report_tables, report_text, run_folder
from experiments.report_figures import Drawing
from experiments.results import Row, Study
from fed_core import files, tables

_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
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
    goal = report_tables.target(study, target)
    sheets = {
        "to_target": report_tables.to_target(study, goal),
        "final": report_tables.final(study),
        "totals": report_tables.totals(study),
        "grid": study.grid,
        "dropped": report_tables.dropped(study),
        "failures": study.failures,
    }
    with report_figures.style():
        scores = list(report_figures.scores(study, goal))
        blocks, clients = list(report_figures.blocks(study)), list(report_figures.clients(study))
        if for_papers:
            curves = {"curves": report_tables.curves(study)}
            _save(folder, scores + blocks + clients, sheets | curves)
        title = escape(f"fedlean report: {folder.resolve().name}")
        table = lambda name: _table(sheets[name], study.score)
        shown = report_text.value_text("target", goal, study.score)
        reaching = (
            f"The target is a test {study.score} of {shown}, as the mean of three evaluations in a "
            f"row. Rounds and bytes are means over the seeds that reached it, and the saving is "
            f"against the first row."
        )
        parts = [
            _HEAD,
            f"<title>{title}</title>\n<h1>{title}</h1>",
            _paragraph(study.first.manifest["description"]),
            *(f'<p class="warning">{escape(text)}</p>' for text in report_text.warnings(study)),
            _figures(scores),
            _section("Bytes and rounds to the target", table("to_target"), reaching),
            _section("Scores after the last round", table("final"), "Means over seeds."),
            _section("The whole run", table("totals"), "Means over seeds."),
            _section("Grid", table("grid"), "Each variant's point is chosen on validation data."),
            _section("Failed runs", table("failures")),
            _section("Blocks", _figures(blocks)),
            _section("Clients", _figures(clients)),
            _section("Clients dropped", table("dropped") or _paragraph("No client was dropped.")),
            _section("Flags", _table(_flags(study), study.score)),
        ]
    files.write_text(folder / run_folder.PAGE, "\n".join(filter(None, parts)) + "\n</html>\n")
    return folder / run_folder.PAGE


def _save(folder: Path, drawings: Iterable[Drawing], sheets: dict[str, list[Row]]) -> None:
    for part in ("figures", "tables"):
        (folder / part).mkdir(exist_ok=True)
    for drawing in drawings:
        drawing.figure.savefig(folder / "figures" / f"{drawing.name}.pdf")
        drawing.figure.set_layout_engine("none")  # The layout that was just found serves the rest.
        drawing.figure.savefig(folder / "figures" / f"{drawing.name}.png")
    for name, rows in sheets.items():
        path = folder / "tables" / f"{name}.csv"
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
