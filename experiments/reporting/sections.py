"""What a report shows, in order.

To add a part, add a `Section` to one of these lists. Its table goes to the page, to CSV and to
LaTeX, and its figures to the page, to PDF and to PNG. A section with nothing in it is left out.
"""

from collections.abc import Sequence
from typing import NamedTuple

from experiments.config.command_options import COSTS, Question
from experiments.folders import judging
from experiments.reporting import (
    classes,
    client_scores,
    envelopes,
    paired,
    personal,
    privacy_notes,
    report_figures,
    report_tables,
    table_text,
)
from experiments.reporting.report_figures import Drawing
from experiments.reporting.study import Study
from experiments.reporting.table_text import Table
from fed_core.metrics import METRICS

_INTERVALS = f"Brackets hold {paired.CONFIDENCE:.0%} confidence intervals, given two seeds or more."
_EACH_CLIENT = (
    f"Test scores in the first seed's run, worst first, of up to {personal.SHOWN_CLIENTS:,} "
    f"clients for each variant. Each run's client_test.csv has all."
)
_WHOLE_RUN = (
    "Means over seeds. Seconds per round are the simulator's own, on a machine that other runs may "
    "have shared."
)
_CLASSES = "Each class against the rest, on the test rows, in the first seed's run."
_CONFUSION = "The test rows of each true class, by the class predicted, in the first seed's run."


class Section(NamedTuple):
    """A heading, with a note, a table and figures under it. `if_empty` stands in for those."""

    title: str
    note: str = ""
    table: Table | None = None
    drawings: Sequence[Drawing] = ()
    if_empty: str = ""

    @property
    def is_empty(self) -> bool:
        """Whether it has no row and no figure."""
        return not (self.drawings or (self.table and self.table.rows))


def of_group(group: Study, question: Question) -> list[Section]:
    """Returns the sections about variants whose scores compare."""
    goal, score = report_tables.target(group, question), group.score
    curves = report_figures.scores(group, goal, COSTS[question.cost])
    final = Table("final", report_tables.final(group), score)
    totals = Table("totals", report_tables.totals(group), score)
    return [
        Section("", drawings=[*curves, *envelopes.of_study(group, goal)]),
        to_target(group, question),
        against_reference(group, question),
        Section("Final scores", _final_note(group), final),
        personal_models(group)._replace(drawings=list(personal.drawings(group))),
        Section("The whole run", _WHOLE_RUN + _setup_note(totals), totals),
    ]


def of_study(study: Study) -> list[Section]:
    """Returns the sections about all the variants, which follow those of the groups."""
    grid = Table("grid", study.grid, study.score)
    dropped = Table("dropped", report_tables.dropped(study), study.score)
    private = Table("privacy", privacy_notes.guarantees(study), study.score)
    own = Table("personal_clients", personal.by_client(study), study.score)
    each = Table("client_scores", client_scores.rows(study), study.score)
    by_class = Table("classes", classes.scores(study), study.score)
    counts = Table("confusion", classes.confusion(study), study.score, (), classes.PREDICTED)
    return [
        Section("Privacy", privacy_notes.NOTE, private),
        Section("Grid", "Each variant's point is chosen on validation data.", grid),
        Section("Failed runs", table=Table("failures", study.failures, study.score)),
        Section("Blocks", drawings=list(report_figures.blocks(study))),
        Section("Classes", _CLASSES, by_class),
        Section("Confusion matrix", _CONFUSION, counts, list(classes.drawings(study))),
        Section("Clients", drawings=list(report_figures.clients(study))),
        Section("Each client's scores", _EACH_CLIENT, each),
        Section("Each client's own model", _EACH_CLIENT, own),
        Section("Clients dropped", table=dropped, if_empty="No client was dropped."),
        Section("Flags", table=Table("flags", report_tables.flags(study), study.score)),
    ]


def to_target(group: Study, question: Question) -> Section:
    """Returns the ranking: what each variant spent to reach the target."""
    rows, cost = report_tables.to_target(group, question), COSTS[question.cost]
    first = ["rank", cost.key, f"{question.cost}_saving"] if len(rows) > 1 else [cost.key]
    shown = dict.fromkeys(["variant", *first, *report_tables.SPENT, "rounds", "seeds_reached"])
    table = Table("to_target", rows, group.score, list(shown))
    goal = table_text.value_text("target", rows[0]["target"], group.score)
    note = (
        f"The target is a test {METRICS[group.score].title} of {goal}, as the mean of three "
        f"evaluations in a row. Costs and rounds are means over the seeds that reached it."
        f"{group.personal_note}"
    )
    if len(rows) > 1:
        note += (
            f" Variants that reached it in every seed are ranked by {cost.title}. The saving is "
            f"how many times fewer a variant needed than {rows[0]['against']}. {_INTERVALS}"
        )
        against = next(row for row in rows if row["variant"] == row["against"])
        if missed := against["seeds"] - against["seeds_reached"]:
            note += (
                f" {against['variant']} missed the target in {missed} of its seeds, which no "
                f"saving includes. For a lower target, run fedlean-report with --target."
            )
    return Section(f"{cost.title.capitalize()} to the target", note + _setup_note(table), table)


def against_reference(group: Study, question: Question) -> Section:
    """Returns the paired comparisons with the reference. One variant alone has none."""
    rows = report_tables.against_reference(group, question) if group.variants[1:] else []
    name, score = report_tables.reference(group, question).name, f"test_{group.score}"
    ratios = [f"{question.cost}_saving", "rounds_ratio", "seeds_paired"]
    shown = ["variant", *ratios, score, f"{score}_difference", "after_rounds"]
    note = (
        f"Ratios are to the target, in the paired seeds, where {name} reached it; a variant that "
        f"missed it in one of those has none. Scores are the final ones, in every seed."
        f"{group.personal_note} {_INTERVALS}"
    )
    return Section(f"Against {name}, seed by seed", note, Table("paired", rows, group.score, shown))


def personal_models(group: Study) -> Section:
    """Returns the scores of the clients' own models, beside those of the global ones."""
    note = (
        "A personal score is that of each client's own model on its own test rows, over all "
        "clients. Targets, savings and curves go by it. The values are means over seeds of the "
        "final scores."
    )
    return Section(
        "Personal models", note, Table("personal", personal.by_variant(group), group.score)
    )


def _final_note(group: Study) -> str:
    whose = " of the global model's scores" if group.personal_note else ""
    note = f"Means over seeds{whose}, after the last round"
    if any("exported_round" in run.summary for each in group.variants for run in each.runs):
        note += ", or with --export=best after the exported one, which validation data chose"
    if not (names := group.first.manifest["classes"]):
        return f"{note}."
    default = len(names) == 2 and names[judging.default_positive(names)]
    positive = group.first.manifest["flags"]["positive_class"] or default
    whose = f"those of the class {positive!r}" if positive else "means over the classes"
    return f"{note}. Precision, recall, F1 and PR-AUC are {whose}."


def _setup_note(table: Table) -> str:
    note = (
        " Set-up bytes, such as pretrained weights and vocabularies, go once to each client. The "
        "total has them, and no other cost does."
    )
    return note if any(row["setup_bytes"] for row in table.rows) else ""
