"""Writes one report from finished runs: a page, figures as PDF and PNG, tables as CSV and LaTeX.

Usage: fedlean-report [FLAGS] DIR...

Each DIR is a run folder, a comparison's folder, or a folder of those. Runs that differ only in
their seed are shown as one.
"""

from pathlib import Path
from typing import NoReturn

from experiments import cli
from experiments.config import fields
from experiments.config.command_options import COSTS, Question, ReportOptions
from experiments.folders import run_folder
from fed_core.errors import UserError

FLAGS = [*(fields.declared(Question) | fields.declared(ReportOptions)).values()]


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    cli.exit_if_help(FLAGS, args, __doc__)
    keywords, names = cli.parse(FLAGS, args, takes_paths=True)
    question = Question(**fields.taken(fields.declared(Question), keywords))
    options = ReportOptions(**fields.taken(fields.declared(ReportOptions), keywords))
    if not (folders := list(map(Path, names))):
        raise UserError("Name the runs to report on: fedlean-report DIR...")

    from experiments.folders import judging  # --help need not wait.
    from experiments.reporting import report_page, report_text, results

    study = results.load(folders, options.metric)
    judging.check_target(question.target, study.score)
    federated = [variant for variant in study.variants if variant.federated] or study.variants
    without_clock = [each.name for each in federated if not each.logs(COSTS["seconds"].column)]
    question.check([variant.name for variant in study.variants], without_clock)
    page = report_page.write(study, _destination(folders, options), question)
    print(report_text.ending(study, question, page))


def _destination(folders: list[Path], options: ReportOptions) -> Path:
    markers, output_dir = (run_folder.RUN, run_folder.COMPARISON), options.output_dir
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
