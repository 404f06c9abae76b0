"""Writes a report: one HTML page that loads nothing and runs nothing, and its parts as files."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from experiments.config.command_options import Question
from experiments.folders import run_folder
from experiments.reporting import (
    comparable,
    latex,
    privacy_notes,
    report_figures,
    report_tables,
    report_text,
    sections,
    table_text,
)
from experiments.reporting.sections import Section
from experiments.reporting.study import Study
from fed_core import files, tables

_NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
_OCCASIONAL_FIGURES = (
    "score_by_bytes",
    "score_by_seconds",
    "frontier",
    "blocks",
    "confusion",
    "sampling",
    "personal_by_client",
)


def write(
    study: Study, folder: Path, question: Question | None = None, *, for_papers: bool = True
) -> Path:
    """Writes report.html and returns its path; `for_papers` adds figures/ and tables/."""
    question = question or Question()
    with report_figures.style():
        groups = [(group, sections.of_group(group, question)) for group in comparable.groups(study)]
        rest = sections.of_study(study)
        if for_papers:
            mark = privacy_notes.column(study)
            _remove_earlier(folder, [*groups[0][1], *rest])
            for number, (_, own) in enumerate(groups, 1):
                save_parts(folder, own, f"_{number}" if number > 1 else "", mark)
            save_parts(folder, rest, "", mark)
            curves = [row | mark for row in report_tables.curves(study)]
            tables.write_csv(folder / "tables" / "curves.csv", curves)
        shown = [(each.title, each.first.manifest["description"], own) for each, own in groups]
        return write_page(folder, report_text.warnings(study, question), shown, rest)


def write_page(
    folder: Path,
    warnings: Sequence[str],
    groups: Sequence[tuple[str, str, Sequence[Section]]],
    rest: Sequence[Section],
) -> Path:
    """Writes report.html. Each group has a title, its data's description and its sections."""
    template, name = _TEMPLATES.get_template("report.html"), folder.resolve().name
    page = template.render(name=name, warnings=warnings, groups=groups, rest=rest)
    files.write_text(folder / run_folder.PAGE, page)
    return folder / run_folder.PAGE


def _remove_earlier(folder: Path, parts: Sequence[Section]) -> None:
    """Removes an earlier report's files, which may be for another cost or for more groups."""
    names = [part.table.name for part in parts if part.table]
    names += [drawing.name for part in parts for drawing in part.drawings]
    ours = rf"({'|'.join([*names, *_OCCASIONAL_FIGURES])})(_\d+)?\.(csv|tex|pdf|png)"
    for path in (*folder.glob("figures/*"), *folder.glob("tables/*")):
        if re.fullmatch(ours, path.name):
            path.unlink()


def save_parts(
    folder: Path, parts: Sequence[Section], suffix: str = "", mark: dict[str, str] | None = None
) -> None:
    """Saves the figures and tables. `mark` is the cell that says, if so, that none is private."""
    for name in ("figures", "tables"):
        (folder / name).mkdir(exist_ok=True)
    for part in parts:
        for drawing in part.drawings:
            path = folder / "figures" / f"{drawing.name}{suffix}"
            if mark:
                privacy_notes.stamp(drawing.figure)
            report_figures.laid_out(drawing.figure).savefig(path.with_suffix(".pdf"))
            drawing.figure.savefig(path.with_suffix(".png"))
        if part.table and part.table.rows:
            path = folder / "tables" / f"{part.table.name}{suffix}"
            tables.write_csv(
                path.with_suffix(".csv"), [row | (mark or {}) for row in part.table.rows]
            )
            note = f"{'Not private. ' if mark else ''}{part.title}. {part.note}"
            files.write_text(path.with_suffix(".tex"), latex.tabular(part.table, note))


def _svg_after_its_tag(drawing: report_figures.Drawing) -> str:
    """Returns what follows `<svg` in the figure's SVG. Matplotlib has escaped its text."""
    figure = report_figures.laid_out(drawing.figure)
    figure.savefig(buffer := io.StringIO(), format="svg", metadata=_NO_METADATA)
    return buffer.getvalue().partition("<svg")[2]


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("experiments.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(svg_after_its_tag=_svg_after_its_tag, readable=table_text.readable)
