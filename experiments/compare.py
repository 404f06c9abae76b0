"""Trains several variants with several seeds, and reports which wins. The same command resumes.

Usage: fedlean-compare [FLAGS] --variant='NAME: FLAGS' ...

The flags of fedlean-train are the base that each variant adds to. With no variants it compares the
main methods.
"""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tqdm import tqdm

from experiments import cli, compare_plan, report
from experiments.compare_plan import Entry
from experiments.config import recorded_flags, train_flags
from experiments.config.contradictions import CLOCK_FLAGS
from experiments.folders import run_folder
from experiments.jobs import dispatch, fork_server
from experiments.reporting.options import Options
from fed_core import files
from fed_core.errors import UserError

_log = logging.getLogger("experiments.compare")


def main(args: list[str], *, default_jobs: int | None = 1) -> None:
    """Runs the command with these arguments.

    Args:
        args: Its flags.
        default_jobs: Stands for `--jobs` on this machine, and None for as many as fit. Workers
            import the program's main module, so that must be safe to import. The default of 1
            starts no worker, and its convolutions may round differently from a worker's.
    """
    cli.exit_if_help(compare_plan.define(), args, __doc__)
    entries = compare_plan.plan(args)
    base = entries[0].flags
    jobs = base.jobs or (default_jobs if base.runtime == "local" else None)
    several = min(len(entries), len(os.sched_getaffinity(0))) > 1
    if base.runtime == "local" and jobs != 1 and several:
        fork_server.start()  # It imports TensorFlow while this process does.
    settings = []
    for entry in entries:
        with cli.about(f"Variant {entry.variant!r}"):
            settings.append(train_flags.settings(entry.flags))
    folder = _folder(entries, settings)
    options = Options(base.target, base.cost, base.against)
    earlier = (run_folder.check(folder, run_folder.COMPARISON) or {}).get("runs", [])
    kept = _kept(folder, earlier, entries)
    settings = _with_earlier_defaults(folder, earlier, entries, settings)
    _check_options(options, folder, kept, entries, settings)

    from experiments.folders import judging
    from experiments.jobs import sharing, team
    from experiments.reporting import report_page, report_text, results
    from experiments.runs import methods, run, thread_pool

    thread_pool.fit(settings[0])
    reuse = run.Reuse()
    settings = [
        own.with_values({"output_dir": str(folder / entry.folder)})
        for entry, own in zip(entries, settings)
    ]

    def prepare(index: int) -> run.Run:
        return run.Run(settings[index], reuse, folder)

    for entry, own in zip(entries, settings):
        with cli.about(f"Variant {entry.variant!r}"):
            methods.check(own)
    left = len(entries)
    for index, entry in enumerate(entries):
        if (folder / entry.folder / run_folder.RUN).exists():
            begun = _resumed(prepare, index, entry.variant, folder / _top(entry.folder))
            left -= bool(begun.finished())
    first = _first_sound(prepare, len(entries))
    judging.check_target(options.target, str(first.settings.metric))
    bytes_each = sharing.bytes_for_largest(settings, prepare)
    share = sharing.share(sharing.this_machine(), settings[0], len(entries), bytes_each, jobs)
    print(f"{first.data.description}\nRuns: {len(entries)}{share}, in {folder}", flush=True)
    if kept:
        names = ", ".join(dict.fromkeys(repr(run["variant"]) for run in kept))
        print(f"The report keeps {names} from before; delete a variant's folder to drop it.")
    tasks = team.tasks([entry.folder for entry in entries], settings, share)
    with files.locked(folder):
        may_fork = bool(base.jobs) or default_jobs != 1
        with team.workers(
            tasks[0].settings, share, folder, reuse, left, may_fork=may_fork
        ) as workers:
            bar = base.progress and sys.stderr.isatty() and share.jobs > 1
            _train_all(entries, folder, kept, tasks, workers, bar=bar)
        study = results.load([folder], settings[0].metric)
        page = report_page.write(study, folder, options)
    print(report_text.ending(study, options, page))
    if study.missing:
        others = "; the other failures are grid points that were not chosen"
        raise UserError(
            f"The report lacks {study.missing} of its runs, which failed"
            f"{others if len(study.failures) > study.missing else ''}. It lists the errors."
        )


def _folder(entries: list[Entry], settings: list[train_flags.Settings]) -> Path:
    if settings[0].output_dir:
        return Path(settings[0].output_dir)
    same_for_all_seeds = {"random_seed": 0, "progress": True, "checkpoint_seconds": None}
    key = {
        entry.folder.rpartition("/")[0]: recorded_flags.command(own) | same_for_all_seeds
        for entry, own in zip(entries, settings)
    }
    return run_folder.default("compare", key)


def _top(run: str) -> str:
    """Returns the folder of a run's variant."""
    return run.partition("/")[0]


def _kept(folder: Path, earlier: list[dict], entries: list[Entry]) -> list[dict]:
    """Returns the runs of the variants that earlier commands trained here, and this one omits."""
    summaries = (run_folder.SUMMARY, run_folder.EARLIER_SUMMARY)
    done = (run for run in earlier if any((folder / run["folder"] / n).exists() for n in summaries))
    others = {_top(run["folder"]) for run in done} - {_top(entry.folder) for entry in entries}
    return [run for run in earlier if _top(run["folder"]) in others]


def _check_options(
    options: Options,
    folder: Path,
    kept: list[dict],
    entries: list[Entry],
    settings: list[train_flags.Settings],
) -> None:
    """Refuses now what the report could not answer once all has been trained."""
    saved = ((run["variant"], run_folder.read_manifest(folder / run["folder"])) for run in kept)
    runs = [(name, manifest["flags"]) for name, manifest in saved if manifest]
    runs += [(entry.variant, own.values()) for entry, own in zip(entries, settings)]
    federated = [(name, flags) for name, flags in runs if not flags["baseline"]] or runs
    without_clock = [name for name, flags in federated if not any(map(flags.get, CLOCK_FLAGS))]
    report.check_options(options, [name for name, _ in runs], without_clock)


def _with_earlier_defaults(
    folder: Path, earlier: list[dict], entries: list[Entry], settings: list[train_flags.Settings]
) -> list[train_flags.Settings]:
    """Gives each new run the defaults of its variant's earlier runs, or else of the first."""
    begun: dict[str, dict] = {}
    for run in earlier:
        if run["variant"] not in begun and (
            saved := run_folder.read_manifest(folder / run["folder"])
        ):
            begun[run["variant"]] = saved
    first = next(iter(begun.values()), None)
    return [
        recorded_flags.joining(own, begun.get(entry.variant, first))
        if first and not (folder / entry.folder / run_folder.RUN).exists()
        else own
        for entry, own in zip(entries, settings)
    ]


def _resumed(prepare: Callable[[int], Any], index: int, variant: str, folder: Path) -> Any:
    """A run that has started is refused at once, or the report would lose it as a failure."""
    try:
        return prepare(index)
    except UserError as error:
        raise UserError(
            f"Variant {variant!r}: {error} To train it anew, delete {folder}."
        ) from None


def _first_sound(prepare: Callable[[int], Any], count: int) -> Any:
    """Returns a run that can start. If none can, the fault is the command's: nothing is written."""
    errors = []
    for index in range(count):
        try:
            return prepare(index)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _train_all(
    entries: list[Entry],
    folder: Path,
    kept: list[dict],
    tasks: list[dispatch.Task],
    workers: Sequence[dispatch.Worker],
    *,
    bar: bool,
) -> None:
    """Goes on past a run that fails, and keeps its error in comparison.json."""
    keys = ("variant", "point", "seed", "folder")
    listed = {
        entry.folder: {key: getattr(entry, key) for key in keys}
        | {"rounds": entry.flags.total_rounds, "error": None}
        for entry in entries
    }

    def save() -> None:
        run_folder.write(folder / run_folder.COMPARISON, {"runs": [*kept, *listed.values()]})

    save()
    with dispatch.outcomes(tasks, workers) as outcomes:
        ended = tqdm(outcomes, "Runs", len(tasks), leave=False, unit="run", disable=not bar)
        for count, (task, outcome) in enumerate(ended, 1):
            for level, message in outcome.log:
                _log.log(level, "%s: %s", task.name, message)
            if outcome.failed:
                listed[task.name]["error"] = outcome.text
                save()
            label = f"[{count}/{len(tasks)}] {task.name} ({outcome.seconds:.0f} s)"
            tqdm.write(f"{label}: {'Failed. ' * outcome.failed}{outcome.text}")
            sys.stdout.flush()


def run() -> NoReturn:
    """The console script."""
    cli.run(lambda args: main(args, default_jobs=None))


if __name__ == "__main__":
    run()
