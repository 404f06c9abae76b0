"""Checks a comparison against its folder, trains its runs, and writes its report."""

import dataclasses
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tqdm import tqdm

from experiments import fingerprints, messages
from experiments.comparisons.plan import Comparison, Entry
from experiments.config import objects
from experiments.config.method_options import CLOCK
from experiments.config.settings import OPTIONS
from experiments.folders import judging, run_folder
from experiments.jobs import dispatch, sharing, team
from experiments.methods import assembly
from experiments.migrations import old_flags
from experiments.reporting import report_page, report_text, results
from experiments.runs import runtimes
from experiments.runs.run import Run
from fed_core import files
from fed_core.errors import UserError

_log = logging.getLogger(__name__)


def train(comparison: Comparison, say: Callable[[str], None]) -> Path:
    """Does what `comparison.train` says. If the command is at fault, it writes nothing."""
    entries, question, jobs = comparison
    folder, cache = _folder(entries), fingerprints.Cache()
    earlier = (run_folder.check(folder, run_folder.COMPARISON) or {}).get("runs", [])
    kept, entries = _kept(folder, earlier, entries), _in_folder(folder, earlier, entries)
    _check(comparison._replace(entries=entries), folder, kept)
    runtimes.fit_thread_pool(entries[0].config)

    def prepare(entry: Entry) -> Run:
        return Run(entry.config, cache, folder)

    left = sum(not _is_finished(prepare, entry, folder) for entry in entries)
    description, bytes_each = _survey(prepare, entries, question.target)
    share = sharing.share(sharing.this_machine(), entries[0].config, len(entries), bytes_each, jobs)
    say(f"{description}\nRuns: {len(entries)}{share}, in {folder}")
    if kept:
        names = ", ".join(dict.fromkeys(repr(run["variant"]) for run in kept))
        say(f"The report keeps {names} from before; delete a variant's folder to drop it.")
    tasks = [team.task(entry.folder, entry.config, share) for entry in entries]
    listed = {entry.folder: _listed(entry) for entry in entries}

    def save() -> None:
        content = {"runs": [*kept, *listed.values()], "question": dataclasses.asdict(question)}
        run_folder.write(folder / run_folder.COMPARISON, content)

    bar = entries[0].config.progress and sys.stderr.isatty() and share.jobs > 1
    with files.locked(folder):
        with team.workers(tasks[0].config, share, folder, cache, left) as workers:
            save()
            with dispatch.endings(tasks, workers) as endings:
                ended = tqdm(endings, "Runs", len(tasks), False, unit="run", disable=not bar)
                for count, (task, ending) in enumerate(ended, 1):
                    for level, message in ending.log:
                        _log.log(level, "%s: %s", task.name, message)
                    if ending.failed:  # The others go on.
                        listed[task.name]["error"] = ending.text
                        save()
                    label = f"[{count}/{len(tasks)}] {task.name} ({ending.seconds:.0f} s)"
                    say(f"{label}: {'Failed. ' * ending.failed}{ending.text}")
        study = results.load([folder], entries[0].config.metric)
        page = report_page.write(study, folder, question)
    say(report_text.ending(study, question, page))
    if study.missing:
        others = "; the other failures are grid points that were not chosen"
        raise UserError(
            f"The report lacks {study.missing} of its runs, which failed"
            f"{others if len(study.failures) > study.missing else ''}. {page} lists the errors."
        )
    return folder


def _listed(entry: Entry) -> dict[str, object]:
    """Returns a run's entry in comparison.json."""
    named = {key: value for key, value in entry._asdict().items() if key != "config"}
    return named | {"rounds": entry.config.total_rounds, "error": None}


def _folder(entries: Sequence[Entry]) -> Path:
    if output_dir := entries[0].config.output_dir:
        return Path(output_dir)
    key = {}
    for point, config in {e.folder.rpartition("/")[0]: e.config for e in entries}.items():
        values = {name: getattr(config, name) for name in OPTIONS}
        in_memory = {
            n: fingerprints.fingerprint(v) for n, v in values.items() if objects.is_object(v)
        }
        for_all_seeds = {"random_seed": 0, "progress": True, "checkpoint_seconds": None}
        key[point] = old_flags.command(config) | for_all_seeds | in_memory
    return run_folder.default("compare", key)


def _variant_folder(run: str) -> str:
    return run.partition("/")[0]


def _kept(folder: Path, earlier: list[dict], entries: Sequence[Entry]) -> list[dict]:
    """Returns the runs of the variants that earlier commands trained here, and this one omits."""
    summaries = (run_folder.SUMMARY, run_folder.EARLIER_SUMMARY)
    done = (run for run in earlier if any((folder / run["folder"] / n).exists() for n in summaries))
    others = {_variant_folder(run["folder"]) for run in done}
    others -= {_variant_folder(entry.folder) for entry in entries}
    return [run for run in earlier if _variant_folder(run["folder"]) in others]


def _in_folder(folder: Path, earlier: list[dict], entries: Sequence[Entry]) -> list[Entry]:
    """Gives each run its folder, and a new one the defaults of its variant, or of the first."""
    begun: dict[str, dict] = {}
    for run in earlier:
        if run["variant"] not in begun and (
            saved := run_folder.read_manifest(folder / run["folder"])
        ):
            begun[run["variant"]] = saved
    placed = []
    for entry in entries:
        config = entry.config.with_values({"output_dir": str(folder / entry.folder)})
        if begun and not (folder / entry.folder / run_folder.RUN).exists():
            config = old_flags.joining(
                config, begun.get(entry.variant) or next(iter(begun.values()))
            )
        placed.append(entry._replace(config=config))
    return placed


def _check(comparison: Comparison, folder: Path, kept: list[dict]) -> None:
    """Refuses what the report could not answer, and methods that do not go together."""
    saved = ((run["variant"], run_folder.read_manifest(folder / run["folder"])) for run in kept)
    runs = [(name, manifest["flags"]) for name, manifest in saved if manifest]
    runs += [(entry.variant, entry.config.values()) for entry in comparison.entries]
    federated = [(name, flags) for name, flags in runs if not flags["baseline"]] or runs
    without_clock = [name for name, flags in federated if not any(map(flags.get, CLOCK))]
    comparison.question.check([name for name, _ in runs], without_clock)
    for entry in comparison.entries:
        if entry.seed == comparison.entries[0].seed:
            with messages.about(f"Variant {entry.variant!r}"):
                assembly.check(entry.config)


def _is_finished(prepare: Callable[[Entry], Run], entry: Entry, folder: Path) -> bool:
    """A run that has started is refused at once, or the report would lose it as a failure."""
    try:
        return (folder / entry.folder / run_folder.RUN).exists() and bool(prepare(entry).finished())
    except UserError as error:
        own = folder / _variant_folder(entry.folder)
        raise UserError(
            f"Variant {entry.variant!r}: {error} To train it anew, delete {own}."
        ) from None


def _survey(
    prepare: Callable[[Entry], Run], entries: Sequence[Entry], target: float | None
) -> tuple[str, int]:
    """Returns the data's description, and the most memory that any run should need.

    It prepares one run of each source and model. If none can start, that is the command's fault.
    """
    found: dict[str, tuple[str, int]] = {}
    errors = []
    for entry in entries:
        flags = entry.config.values()
        if (key := repr([flags[n] for n in ("dataset", "data", "model", "option")])) not in found:
            try:
                run = prepare(entry)
                found[key] = run.data.description, sharing.bytes_for(run)
            except Exception as error:  # It fails again in its turn, and is reported then.
                errors.append(error)
                continue
            judging.check_target(target, run.plan.metric)
    if not found:
        raise errors[0]
    descriptions, sizes = zip(*found.values())
    return descriptions[0], max(sizes)
