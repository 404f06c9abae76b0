"""Finds finished runs and comparisons in folders, and reads them as a study."""

import collections
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments.folders import history, run_folder
from experiments.reporting import common_metric, grids
from experiments.reporting.study import Result, Row, Study, Variant
from fed_core.errors import UserError

_UNFINISHED = "It has not finished."


def load(folders: Sequence[Path], metric: str | None = None) -> Study:
    """Returns the study of run folders, comparisons, and folders that hold such folders.

    Args:
        folders: Where they are.
        metric: The score to judge by, in place of the one that the runs were started with.
    """
    study = Study()
    found = {path.resolve(): path for folder in folders for path in _find(folder)}
    comparisons = {path: run_folder.read(path / run_folder.COMPARISON) for path in found.values()}
    runs: dict[Path, Result | None] = {}
    for path, comparison in comparisons.items():
        runs |= _read_comparison(path, comparison) if comparison else {path: _read(path)}
    if done := {path: run for path, run in runs.items() if run}:
        metric = common_metric.choose(study, list(done.values()), metric)
        runs |= {path: common_metric.judged_by(run, metric) for path, run in done.items()}
    single: list[Result] = []
    stopped: list[Row] = []
    for path, comparison in comparisons.items():
        if comparison:
            prefix = f"{path.name}/" if len(found) > 1 else ""
            _add_comparison(study, path, comparison, prefix, runs)
        elif result := runs[path]:
            single.append(result)
        else:
            study.failures.append({"run": str(path), "error": _UNFINISHED})
            stopped += filter(None, [run_folder.read_manifest(path)])
    study.variants += _grouped(single, stopped)
    if not study.variants:
        raise UserError("No run has finished. {run}: {error}".format(**study.failures[0]))
    return study


def _find(folder: Path) -> Iterator[Path]:
    found = False
    for parent, children, names in os.walk(folder):
        children.sort()
        markers = {run_folder.RUN, run_folder.COMPARISON}.intersection(names)
        if any(run_folder.read(Path(parent, marker)) for marker in markers):
            children.clear()
            found = True
            yield Path(parent)
    if not found:
        raise UserError(
            f"There is no run in {folder}. Give the --output_dir of a run or comparison."
        )


def _read(folder: Path) -> Result | None:
    manifest = run_folder.read_manifest(folder)
    if not manifest or not (summary := run_folder.finished(folder, manifest)):
        return None
    return Result(folder, manifest, summary, history.finished(folder, manifest, summary))


def _read_comparison(folder: Path, comparison: Row) -> dict[Path, Result | None]:
    """Returns its runs, with None for one that failed or is short of the comparison's rounds."""
    runs: dict[Path, Result | None] = {}
    for entry in comparison["runs"]:
        path = folder / entry["folder"]
        run = None if entry["error"] else _read(path)
        # Release 0.1.0 did not list the rounds, but asked the same of all a point's seeds.
        seeds = (run_folder.read(each) for each in path.parent.glob(f"seed_*/{run_folder.RUN}"))
        rounds = entry.get("rounds") or max(
            (manifest["flags"]["total_rounds"] for manifest in seeds if manifest), default=0
        )
        runs[path] = run if run and run_folder.has_ended(run.summary, rounds) else None
    return runs


def _group_key(manifest: Row, rounds: int) -> str:
    key = {"data": manifest["flags"]["data"], **run_folder.identity(manifest)}
    return json.dumps(
        key | {"total_rounds": rounds, "random_seed": None, "metric": None}, sort_keys=True
    )


def _grouped(runs: Sequence[Result], stopped: Sequence[Row]) -> list[Variant]:
    """Names a group by the flags in which the groups differ, and a single run by its folder."""
    groups: dict[str, list[Result]] = {}
    for run in runs:
        groups.setdefault(_group_key(run.manifest, run.planned_rounds), []).append(run)
    failed = collections.defaultdict(list)
    for manifest in stopped:
        flags = manifest["flags"]
        failed[_group_key(manifest, flags["total_rounds"])].append(flags["random_seed"])
    keys = [json.loads(key) | _stood_for(group[0].manifest) for key, group in groups.items()]
    variants = []
    for key, (text, group) in zip(keys, groups.items()):
        label = _label(key, [other for other in keys if other.get("name") == key.get("name")])
        if len(group) == 1 and "name" not in key:
            root = os.path.commonpath([run.folder.resolve().parent for run in runs])
            label = os.path.relpath(group[0].folder.resolve(), root)
        variants.append(Variant(label or "base", group, failed_seeds=tuple(failed[text])))
    return variants


def _stood_for(manifest: Row) -> Row:
    """Maps the flags that `--lean` filled in to `...`, so that labels leave them out."""
    return dict.fromkeys(manifest["derived"] if manifest["flags"]["lean"] else (), ...)


def _label(flags: Row, rivals: Sequence[Row]) -> str:
    """Returns a Python run's name, if it has one, and the flags that differ among `rivals`."""
    # A flag that overrides a part of --lean sets its run apart from those that keep that part.
    alike = () if flags.get("lean") else (...,)
    differs = lambda name: any(other.get(name) not in (flags[name], *alike) for other in rivals)
    varied = (name for name in flags if flags[name] is not ... and differs(name))
    words = [flags["name"]] if "name" in flags else []
    for name in varied:
        if name == "option":
            words += flags[name] or []
        elif flags[name] is not None:
            words.append(f"{name}={flags[name]}")
    return " ".join(words)


def _add_comparison(
    study: Study, folder: Path, comparison: Row, prefix: str, runs: dict[Path, Result | None]
) -> None:
    by_variant: dict[str, dict[str, list[Row]]] = {}
    for entry in comparison["runs"]:
        points = by_variant.setdefault(prefix + entry["variant"], {})
        point = " ".join(f"--{flag}={value}" for flag, value in entry["point"].items())
        points.setdefault(point, []).append(entry)
    for name, points in by_variant.items():
        done: dict[str, list[Result]] = {point: [] for point in points}
        for point, entries in points.items():
            for entry in entries:
                if result := runs[folder / entry["folder"]]:
                    done[point].append(result)
                else:
                    error = entry["error"] or _UNFINISHED
                    study.failures.append({"run": prefix + entry["folder"], "error": error})
        best = next(iter(points))
        if len(points) > 1:
            best = grids.best_point(done)
            study.grid += grids.rows(name, done, best)
        study.missing += len(points[best]) - len(done[best])
        if done[best]:
            failed = tuple(e["seed"] for e in points[best] if not runs[folder / e["folder"]])
            study.variants.append(Variant(name, done[best], failed))
            grid = [entries[0]["point"] for entries in points.values()]
            study.warnings += grids.edge_warnings(name, points[best][0]["point"], grid)
