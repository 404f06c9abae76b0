"""Reads finished runs, groups their seeds, and picks each variant's best point of a grid."""

import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments import run_folder
from fed_core.errors import UserError

WINDOW = 3  # A score is judged by the mean of this many evaluations in a row.
_TASK = ("dataset", "data", "test_data", "label_column", "label_threshold")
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

    def curve(self, part: str = "test") -> pd.Series:
        """Returns the main score at each evaluation."""
        return self.history[f"{part}_{self.manifest['score']}"].dropna()

    def settled(self, part: str = "test") -> float:
        """Returns the mean of the last three evaluations, or of all in the last cycle of blocks."""
        curve = self.curve(part).loc[1:]
        cycle = len(self.manifest["blocks"]) * (self.flags["rounds_per_block"] or 0)
        return curve.tail(max(WINDOW, (curve.index > self.summary["rounds"] - cycle).sum())).mean()

    def clients(self) -> pd.DataFrame:
        """Returns clients.csv, with the ids as they were."""
        table = pd.read_csv(self.folder / run_folder.CLIENTS, converters={"id": str})
        return table.assign(id=table["id"].str.removeprefix("'"))


@dataclasses.dataclass(frozen=True)
class Variant:
    """Runs that differ in their seed alone. `chosen` is the point of the grid, if there was one."""

    name: str
    runs: list[Result]
    chosen: str = ""


@dataclasses.dataclass
class Study:
    """What a report shows. `missing` counts the failed runs that a variant's result lacks."""

    variants: list[Variant] = dataclasses.field(default_factory=list)
    grid: list[Row] = dataclasses.field(default_factory=list)
    failures: list[Row] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    missing: int = 0

    @property
    def first(self) -> Result:
        """The run that stands for the data."""
        return self.variants[0].runs[0]

    @property
    def score(self) -> str:
        """`accuracy` or `rmse`."""
        return self.first.manifest["score"]


def sign(score: str) -> int:
    """Returns what to multiply a main score by, so that more is better."""
    return -1 if score == "rmse" else 1


def check_accuracy(target: float | None) -> None:
    """Refuses a target that was meant as a percentage."""
    if target is not None and target > 1:
        raise UserError(f"--target is an accuracy from 0 to 1, such as 0.9, not {target:g}.")


def load(folders: Sequence[Path]) -> Study:
    """Returns the study of run folders, comparisons, and folders that hold such folders."""
    study, single = Study(), []
    found = {path.resolve(): path for folder in folders for path in _find(folder)}
    comparisons = {path: run_folder.read(path / run_folder.COMPARISON) for path in found.values()}
    for path, comparison in comparisons.items():
        if comparison:
            _add_comparison(study, path, comparison, f"{path.name}/" if len(found) > 1 else "")
        elif result := _read(path):
            single.append(result)
        else:
            study.failures.append({"run": str(path), "error": "It has not finished."})
    study.variants += _grouped(single)
    if not study.variants:
        raise UserError("No run has finished. {run}: {error}".format(**study.failures[0]))
    manifests = [run.manifest for variant in study.variants for run in variant.runs]
    if len({manifest["score"] for manifest in manifests}) > 1:
        raise UserError("These runs mix classification and regression; report on them separately.")
    if len({tuple(m["flags"].get(name) for name in _TASK) for m in manifests}) > 1:
        study.warnings.append(
            "These runs are on different data or labels, so their scores do not compare."
        )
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
    manifest, summary = (
        run_folder.read_manifest(folder),
        run_folder.read(folder / run_folder.SUMMARY),
    )
    if not manifest or not summary:
        return None
    return Result(folder, manifest, summary, read_history(folder, manifest, summary["rounds"]))


def read_history(folder: Path, manifest: Row, rounds: int) -> pd.DataFrame:
    """Returns metrics.csv by round, with the evaluations of a run that was never extended."""
    path = folder / run_folder.METRICS
    try:
        history = pd.read_csv(path, index_col="round", nrows=rounds + 1).astype(float)
        history[f"test_{manifest['score']}"]
    except (ValueError, KeyError) as error:
        raise UserError(f"{path} is not as the run wrote it: {error}.") from None
    extra = (history.index % manifest["flags"]["rounds_per_eval"] > 0) & (history.index < rounds)
    history.loc[extra, history.columns.str.match("test_|validation_")] = np.nan
    return history


def _grouped(runs: Sequence[Result]) -> list[Variant]:
    """Names a group by the flags in which the groups differ, and a single run by its folder."""
    groups: dict[str, list[Result]] = {}
    for run in runs:
        key = {"data": run.manifest["flags"]["data"], **run.flags, "random_seed": None}
        groups.setdefault(json.dumps(key, sort_keys=True), []).append(run)
    keys = [json.loads(key) for key in groups]
    names = dict.fromkeys(itertools.chain(*keys))
    varied = [name for name in names if any(key.get(name) != keys[0].get(name) for key in keys)]
    variants = []
    for key, group in zip(keys, groups.values()):
        label = " ".join(f"{name}={key[name]}" for name in varied if key.get(name) is not None)
        if len(group) == 1:
            root = os.path.commonpath([run.folder.resolve().parent for run in runs])
            label = os.path.relpath(group[0].folder.resolve(), root)
        variants.append(Variant(label or "base", group))
    return variants


def _add_comparison(study: Study, folder: Path, comparison: Row, prefix: str) -> None:
    by_variant: dict[str, dict[str, list[Row]]] = {}
    for entry in comparison["runs"]:
        points = by_variant.setdefault(prefix + entry["variant"], {})
        point = " ".join(f"--{flag}={value}" for flag, value in entry["point"].items())
        points.setdefault(point, []).append(entry)
    for name, points in by_variant.items():
        done: dict[str, list[Result]] = {point: [] for point in points}
        for point, entries in points.items():
            for entry in entries:
                if not entry["error"] and (result := _read(folder / entry["folder"])):
                    done[point].append(result)
                else:
                    error = entry["error"] or "It has not finished."
                    study.failures.append({"run": prefix + entry["folder"], "error": error})
        best = _choose(study, name, done) if len(points) > 1 else next(iter(points))
        study.missing += len(points[best]) - len(done[best])
        if done[best]:
            study.variants.append(Variant(name, done[best], best))
            grid = [entries[0]["point"] for entries in points.values()]
            study.warnings += _edges(name, points[best][0]["point"], grid)


def _choose(study: Study, name: str, done: dict[str, list[Result]]) -> str:
    """The best point finished the most seeds, and then has the best validation score."""
    settled = lambda runs: np.mean([run.settled("validation") for run in runs]) if runs else np.nan
    scores = {point: settled(runs) for point, runs in done.items()}
    merit = lambda p: done[p] and (len(done[p]), sign(done[p][0].manifest["score"]) * scores[p])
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
