"""Reads finished runs, groups their seeds, and picks each variant's best point of a grid."""

import collections
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.folders import history, judging, run_folder
from fed_core.errors import UserError
from fed_core.metrics import METRICS, sign

WINDOW = 3  # A score is judged by the mean of this many evaluations in a row.
_UNFINISHED = "It has not finished."
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run: its run.json, its summary.json and its metrics.csv, indexed by round."""

    folder: Path
    manifest: Row
    summary: Row
    history: pd.DataFrame

    @property
    def flags(self) -> Row:
        """The flags that decided the result."""
        return run_folder.identity(self.manifest) | {"total_rounds": self.summary["rounds"]}

    @property
    def seed(self) -> int:
        """Its `--random_seed`."""
        return self.manifest["flags"]["random_seed"]

    def curve(self, part: str = "test") -> pd.Series:
        """Returns the main score at each evaluation."""
        return self.history[f"{part}_{self.manifest['score']}"].dropna()

    def settled(self, part: str = "test") -> float:
        """Returns the mean of the last three evaluations, or of all in the last cycle of blocks."""
        curve = self.curve(part).loc[1:]
        cycle = len(self.manifest["blocks"]) * (self.flags["rounds_per_block"] or 0)
        return curve.tail(max(WINDOW, (curve.index > self.summary["rounds"] - cycle).sum())).mean()

    def clients(self, *columns: str) -> pd.DataFrame:
        """Returns `id` and these columns of clients.csv; by default `round` and `examples`."""
        return history.clients(
            self.folder, self.summary["rounds"], columns or ("round", "examples")
        )


@dataclasses.dataclass(frozen=True)
class Variant:
    """Runs that differ in their seed alone. `chosen` is the point of the grid, if there was one."""

    name: str
    runs: list[Result]
    chosen: str = ""
    failed_seeds: tuple[int, ...] = ()  # Of the runs that failed, or have not finished.


@dataclasses.dataclass
class Study:
    """What a report shows. `missing` counts the failed runs that a variant's result lacks."""

    variants: list[Variant] = dataclasses.field(default_factory=list)
    grid: list[Row] = dataclasses.field(default_factory=list)
    failures: list[Row] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    missing: int = 0
    title: str = ""  # Where this is one of several groups of variants that do not compare.

    @property
    def first(self) -> Result:
        """The run that stands for the data."""
        return self.variants[0].runs[0]

    @property
    def score(self) -> str:
        """The name of the score that the runs are judged by."""
        return self.first.manifest["score"]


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
        metric = _common_metric(study, list(done.values()), metric)
        runs |= {path: _judged_by(run, metric) for path, run in done.items()}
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


def _common_metric(study: Study, runs: Sequence[Result], asked: str | None) -> str:
    if len({bool(run.manifest["classes"]) for run in runs}) > 1:
        raise UserError("These runs mix classification and regression; report on them separately.")
    known = lambda run, name: name in _chances(run) and run.summary.get(f"test_{name}") is not None
    shared = [name for name in METRICS if all(known(run, name) for run in runs)]
    if asked and asked not in shared:
        raise UserError(
            f"--metric={asked} is not known for all these runs; use {', '.join(shared)}."
        )
    own = list(dict.fromkeys(run.manifest["score"] for run in runs))
    if asked or len(own) == 1:
        return asked or own[0]
    # Where a run was not judged by accuracy, that was for a reason.
    chosen = min(shared, key=lambda name: (name not in own, name == "accuracy"))
    study.warnings.append(
        f"These runs were judged by {' and '.join(own)}, and here all are by {chosen}. "
        f"fedlean-report --metric chooses another."
    )
    return chosen


def _chances(run: Result) -> dict[str, float]:
    """Release 0.1.0 recorded the chance of the main score alone."""
    manifest = run.manifest
    return {"auc": 0.5, "r2": 0.0, manifest["score"]: manifest["chance"]} | manifest.get(
        "chances", {}
    )


def _judged_by(run: Result, metric: str) -> Result:
    manifest = {"block_score": run.manifest["score"]} | run.manifest
    if metric == manifest["score"]:
        return dataclasses.replace(run, manifest=manifest)
    manifest |= {"score": metric, "chance": _chances(run)[metric]}
    summary = run.summary | {"at_chance": judging.at_chance(manifest, run.summary)}
    return dataclasses.replace(run, manifest=manifest, summary=summary)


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
    """A run that has yet to be extended to the comparison's rounds has not finished."""
    runs: dict[Path, Result | None] = {}
    for entry in comparison["runs"]:
        path = folder / entry["folder"]
        run = None if entry["error"] else _read(path)
        # Release 0.1.0 did not list the rounds, but asked the same of all a point's seeds.
        seeds = (run_folder.read(each) for each in path.parent.glob(f"seed_*/{run_folder.RUN}"))
        rounds = entry.get("rounds") or max(
            (manifest["flags"]["total_rounds"] for manifest in seeds if manifest), default=0
        )
        runs[path] = run if run and run.summary["rounds"] >= rounds else None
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
        groups.setdefault(_group_key(run.manifest, run.summary["rounds"]), []).append(run)
    failed = collections.defaultdict(list)
    for manifest in stopped:
        flags = manifest["flags"]
        failed[_group_key(manifest, flags["total_rounds"])].append(flags["random_seed"])
    keys = [json.loads(key) for key in groups]
    variants = []
    for key, (text, group) in zip(keys, groups.items()):
        label = _label(key, [other for other in keys if other.get("name") == key.get("name")])
        if len(group) == 1 and "name" not in key:
            root = os.path.commonpath([run.folder.resolve().parent for run in runs])
            label = os.path.relpath(group[0].folder.resolve(), root)
        variants.append(Variant(label or "base", group, failed_seeds=tuple(failed[text])))
    return variants


def _label(flags: Row, rivals: Sequence[Row]) -> str:
    """Returns a Python run's name, if it has one, and the flags in which its rivals differ."""
    varied = (name for name in flags if any(other.get(name) != flags[name] for other in rivals))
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
        best = _choose(study, name, done) if len(points) > 1 else next(iter(points))
        study.missing += len(points[best]) - len(done[best])
        if done[best]:
            failed = tuple(e["seed"] for e in points[best] if not runs[folder / e["folder"]])
            study.variants.append(Variant(name, done[best], best, failed))
            grid = [entries[0]["point"] for entries in points.values()]
            study.warnings += _edges(name, points[best][0]["point"], grid)


def _choose(study: Study, name: str, done: dict[str, list[Result]]) -> str:
    """The best point finished the most seeds, and then has the best validation score."""
    settled = lambda runs: np.mean([run.settled("validation") for run in runs]) if runs else np.nan
    scores = {point: settled(runs) for point, runs in done.items()}
    signed = lambda p: np.nan_to_num(sign(done[p][0].manifest["score"]) * scores[p], nan=-np.inf)
    merit = lambda p: done[p] and (len(done[p]), signed(p))
    best = max(done, key=lambda point: merit(point) or (0, 0))
    study.grid += [
        {
            "variant": name,
            "flags": point,
            "seeds": len(runs),
            "validation": scores[point] if runs else None,
            "chosen": "yes" if point == best and runs else "",
        }
        for point, runs in done.items()
    ]
    return best


def _edges(name: str, best: dict[str, str], grid: list[dict[str, str]]) -> Iterator[str]:
    for flag, value in best.items():
        axis = pd.to_numeric(pd.Series([point[flag] for point in grid]), errors="coerce")
        if axis.notna().all() and axis.nunique() > 1 and float(value) in (axis.min(), axis.max()):
            side = "larger" if float(value) == axis.max() else "smaller"
            yield f"{name}: the best --{flag}, {value}, is at the grid's edge; try {side} values."
