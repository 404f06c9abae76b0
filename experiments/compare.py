"""Trains several variants with several seeds, and reports which wins. The same command resumes.

Usage: fedlean-compare [FLAGS] --variant='NAME: FLAGS' ...

The flags of fedlean-train are the base that each variant adds to. With no variants it compares the
main methods.
"""

import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from experiments import cli, compare_plan, run_folder, train, train_flags
from experiments.compare_plan import Entry
from fed_core import files
from fed_core.errors import UserError


def main(args: list[str]) -> None:
    """Runs the command with these arguments."""
    cli.exit_if_help(compare_plan.define(), args, __doc__)
    entries = compare_plan.plan(args)
    settings = []
    for entry in entries:
        with cli.about(f"Variant {entry.variant!r}"):
            settings.append(train_flags.settings(entry.flags))
    folder, target = _folder(entries, settings), entries[0].flags.target
    run_folder.check(folder, run_folder.COMPARISON)

    from experiments import methods, report_page, report_text, results, run  # They take seconds.

    reuse = run.Reuse()

    def prepare(index: int) -> run.Run:
        given, path = settings[index], str(folder / entries[index].folder)
        watched = given.progress and sys.stderr.isatty()
        return run.Run(dataclasses.replace(given, output_dir=path, progress=watched), reuse)

    for entry, own in zip(entries, settings):
        with cli.about(f"Variant {entry.variant!r}"):
            methods.check(own)
    data = _first_sound(prepare, len(entries)).data
    if data.task == "classification":
        results.check_accuracy(target)
    print(f"{data.description}\n{len(entries)} runs in {folder}", flush=True)
    with files.locked(folder), methods.context(settings[0]):
        _train_all(entries, folder, lambda index: prepare(index).train(for_papers=False))
        study = results.load([folder])
        page = report_page.write(study, folder, target)
    print(report_text.ending(study, target, page))
    if study.missing:
        raise UserError(
            f"The report lacks {study.missing} of its runs, which failed; it lists them."
        )


def _folder(entries: list[Entry], settings: list[train_flags.Settings]) -> Path:
    if settings[0].output_dir:
        return Path(settings[0].output_dir)
    same_for_all_seeds = {"random_seed": 0, "progress": True, "checkpoint_seconds": None}
    key = {
        entry.folder.rpartition("/")[0]: own.values() | same_for_all_seeds
        for entry, own in zip(entries, settings)
    }
    return run_folder.default("compare", key)


def _first_sound(prepare: Callable[[int], Any], count: int) -> Any:
    """Returns a run that can start. If none can, the fault is the command's: nothing is written."""
    errors = []
    for index in range(count):
        try:
            return prepare(index)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _train_all(entries: list[Entry], folder: Path, train_one: Callable[[int], dict]) -> None:
    """Goes on past a run that fails, and keeps its error in comparison.json."""
    keys = ("variant", "point", "seed", "folder")
    listed = [{key: getattr(entry, key) for key in keys} | {"error": None} for entry in entries]
    save = lambda: run_folder.write(folder / run_folder.COMPARISON, {"runs": listed})
    save()
    for index, entry in enumerate(entries):
        began, label = time.monotonic(), f"[{index + 1}/{len(entries)}] {entry.folder}"
        try:
            outcome = train.outcome(train_one(index))
        except Exception as error:
            kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            listed[index]["error"] = kind + cli.one_line(error)
            outcome = f"Failed. {listed[index]['error']}"
            save()
        print(f"{label} ({time.monotonic() - began:.0f} s): {outcome}", flush=True)


def run() -> NoReturn:
    """The console script."""
    cli.run(main)


if __name__ == "__main__":
    run()
