"""Writes one report from finished runs: a page, figures as PDF and PNG, tables as CSV and LaTeX.

Usage: fedlean-report [FLAGS] DIR...

Each DIR is a run folder, a comparison's folder, or a folder of those. Runs that differ only in
their seed are shown as one.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from absl import flags

from experiments import cli
from experiments.config.contradictions import CLOCK_FLAGS
from experiments.folders import run_folder
from experiments.reporting.options import COSTS, Options
from fed_core.errors import UserError
from fed_core.metrics import METRICS


def define_options(values: flags.FlagValues) -> None:
    """Adds `--target`, `--cost` and `--against`, which `fedlean-compare` has too."""
    where = {"flag_values": values, "module_name": __name__}
    text = (
        "The test score, in --metric, to count bytes and rounds to; an accuracy is from 0 to 1. "
        "Unset, 97% of the way from chance to the best variant's score."
    )
    flags.DEFINE_float("target", None, text, **where)
    holds = lambda value: value is None or 0 < value < math.inf
    flags.register_validator("target", holds, "it must be above 0.", flag_values=values)
    text = (
        "What variants are ranked by and drawn against: all bytes; those of training, without the "
        "set-up that each client is sent once; those of training one way; or simulated seconds. "
        "The CSV files have them all."
    )
    flags.DEFINE_enum("cost", "total", list(COSTS), text, **where)
    text = "The variant that savings and differences are against. Unset, the first."
    flags.DEFINE_string("against", None, text, **where)


def check_options(options: Options, names: Sequence[str], without_clock: Sequence[str]) -> None:
    """Refuses options that the variants with these names cannot answer."""
    if options.against is not None and options.against not in names:
        raise UserError(
            f"--against={options.against} names no variant; use one of {_listed(names)}."
        )
    if options.cost == "seconds" and without_clock:
        raise UserError(
            f"--cost=seconds needs simulated seconds, and there is no clock in "
            f"{_listed(without_clock)}. Train with one of --{', --'.join(CLOCK_FLAGS)}, or "
            f"choose another --cost."
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    values = flags.FlagValues()
    define_options(values)
    text = (
        "Where the report goes. Unset, into DIR if that is one run or comparison, or under runs/."
    )
    flags.DEFINE_string("output_dir", None, text, flag_values=values, module_name=__name__)
    text = "The score to judge by. Unset, the one that the runs were started with."
    flags.DEFINE_enum("metric", None, list(METRICS), text, flag_values=values, module_name=__name__)
    cli.exit_if_help(values, args, __doc__)
    folders = [Path(name) for name in cli.parse(values, args, paths=True)]
    if not folders:
        raise UserError("Name the runs to report on: fedlean-report DIR...")

    from experiments.folders import judging  # --help need not wait.
    from experiments.reporting import report_page, report_text, results

    study = results.load(folders, values.metric)
    options = Options(values.target, values.cost, values.against)
    judging.check_target(options.target, study.score)
    federated = [variant for variant in study.variants if variant.federated] or study.variants
    without_clock = [each.name for each in federated if not each.logs(COSTS["seconds"].column)]
    check_options(options, [variant.name for variant in study.variants], without_clock)
    page = report_page.write(study, _destination(folders, values.output_dir), options)
    print(report_text.ending(study, options, page))


def _destination(folders: list[Path], output_dir: str | None) -> Path:
    markers = (run_folder.RUN, run_folder.COMPARISON)
    own = len(folders) == 1 and any(run_folder.read(folders[0] / name) for name in markers)
    if own and Path(output_dir or folders[0]).resolve() == folders[0].resolve():
        return folders[0]
    sources = [str(folder.resolve()) for folder in folders]
    folder = Path(output_dir).expanduser() if output_dir else run_folder.default("report", sources)
    run_folder.check(folder, run_folder.REPORT)
    folder.mkdir(parents=True, exist_ok=True)
    run_folder.write(folder / run_folder.REPORT, {"sources": sources})
    return folder


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
