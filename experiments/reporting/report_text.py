"""What a reader must be warned of, and what a command prints when its report is written."""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path

from experiments.config.command_options import Question
from experiments.reporting import comparable, privacy_notes, sections, table_text
from experiments.reporting.study import Study, Variant
from experiments.reporting.table_text import Column

_BIASED = ("topk", "scaled_sign")
_WIDTH = 100


def warnings(study: Study, question: Question | None = None) -> list[str]:
    """Returns what a reader must know before comparing."""
    found = [*privacy_notes.warnings(study), *study.warnings]
    if (count := len(comparable.groups(study))) > 1:
        found.append(
            f"These runs are on different data or labels, splits or columns, so their scores do "
            f"not compare. They are shown in {count} groups."
        )
    if study.failures:
        found.append(f"Runs that failed or did not finish: {len(study.failures)}.")
    if question and question.against not in (None, *(variant.name for variant in study.variants)):
        found.append(f"{question.against} has no finished run, so savings are against another.")
    return found + [text for variant in study.variants for text in _variant_warnings(variant)]


def ending(study: Study, question: Question, page: Path) -> str:
    """Returns what a command prints once it has written `page`."""
    lines = [""]
    for group in comparable.groups(study):
        lines += filter(None, [group.title])
        parts = sections.to_target(group, question), sections.against_reference(group, question)
        for part in *parts, sections.personal_models(group):
            if part.table and part.table.rows:
                lines += textwrap.wrap(f"{part.title}. {part.note}", _WIDTH)
                lines += map("  ".join, zip(*map(_padded, table_text.readable(part.table))))
                lines.append("")
    lines += (f"Warning: {text}" for text in warnings(study, question))
    return "\n".join([*lines, f"Report: {page}"])


def _variant_warnings(variant: Variant) -> Iterator[str]:
    if stuck := sum(run.summary["at_chance"] for run in variant.runs):
        yield f"{variant.name} is stuck at chance in {stuck} of {len(variant.runs)} seeds."
    run = variant.runs[0]
    turns = math.ceil(run.summary["rounds"] / (run.flags["rounds_per_block"] or 1))
    if idle := run.manifest["blocks"][turns:]:
        yield f"{variant.name} ended before {len(idle)} of its blocks had trained."
    if any(run.summary.get("rounds_not_logged") for run in variant.runs):
        yield (
            f"{variant.name} has a run whose metrics.csv lost rounds before it resumed, so it is "
            f"not known when that met the target."
        )
    unknown = [way for way in ("uplink", "downlink") if not variant.logs(f"total_{way}_bytes")]
    if variant.federated and unknown:
        which = "bytes" if len(unknown) > 1 else f"{unknown[0]} bytes"
        yield f"{variant.name} does not count its {which}, so its total is unknown, not zero."
    if run.flags["compression"] in _BIASED and run.flags["error_feedback"] == "none":
        yield (
            f"{variant.name} has a biased codec that is usually run with error feedback. "
            f"It runs without; add --error_feedback=classic."
        )


def _padded(column: Column) -> list[str]:
    texts = [column.heading, *map(str, column.cells)]
    pad, width = str.ljust if column.is_text else str.rjust, max(map(len, texts))
    return [pad(text, width) for text in texts]
