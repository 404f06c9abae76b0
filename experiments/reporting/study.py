"""What a report is about: finished runs, grouped by seed into the variants of a study."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import pandas as pd

from experiments.folders import history, run_folder
from fed_core.metrics import sign

WINDOW = 3  # A score is judged by the mean of this many evaluations in a row.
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
        return run_folder.identity(self.manifest) | {"total_rounds": self.planned_rounds}

    @property
    def planned_rounds(self) -> int:
        """Its rounds, or those that it would have had without `--patience`."""
        stopped = self.summary.get("stopped_early")
        return self.manifest["flags"]["total_rounds"] if stopped else self.summary["rounds"]

    @property
    def seed(self) -> int:
        """Its `--random_seed`."""
        return self.manifest["flags"]["random_seed"]

    def at(self, column: str, number: int | None = None) -> float | None:
        """Returns a cell of metrics.csv, by default in the last round; None if it is unknown."""
        if column not in self.history:
            return None
        value = self.history.at[self.summary["rounds"] if number is None else number, column]
        return None if math.isnan(value) else float(value)

    def score_column(self, part: str = "test") -> str:
        """Returns the column of metrics.csv that the run is judged by, on "test" or "validation".

        Where the clients have personal models, that is their score and not the global model's.
        """
        column = f"{part}_{self.manifest['score']}"
        return f"personal_{column}" if f"personal_{column}" in self.history else column

    def curve(self, part: str = "test") -> pd.Series:
        """Returns the score that the run is judged by, at each evaluation."""
        return self.history[self.score_column(part)].dropna()

    def settled(self, part: str = "test") -> float:
        """Returns the final score: the mean of the last three evaluations, or of the last cycle.

        A run that exports its best round has that round's score.
        """
        if (exported := self.summary.get("exported_round")) in self.curve(part).index:
            return self.curve(part)[exported]
        curve = self.curve(part).loc[1:]
        cycle = len(self.manifest["blocks"]) * (self.flags["rounds_per_block"] or 0)
        return curve.tail(max(WINDOW, (curve.index > self.summary["rounds"] - cycle).sum())).mean()

    def reached(self, target: float) -> int | None:
        """Returns the first round where the mean of the last three evaluations meets `target`."""
        if self.summary.get("rounds_not_logged"):
            return None
        means = self.curve().rolling(WINDOW).mean()
        meets = sign(self.manifest["score"]) * (means - target) >= -1e-12
        return int(meets.idxmax()) if meets.any() else None

    def clients(self, *columns: str) -> pd.DataFrame:
        """Returns `id` and these columns of clients.csv."""
        return history.clients(self.folder, self.summary["rounds"], columns)


@dataclasses.dataclass(frozen=True)
class Variant:
    """Runs that differ only in their seed."""

    name: str
    runs: list[Result]
    failed_seeds: tuple[int, ...] = ()  # Of the runs that failed, or have not finished.

    @property
    def federated(self) -> bool:
        """False for a `--baseline`, which has no server and sends nothing."""
        return not self.runs[0].flags["baseline"]

    def logs(self, column: str) -> bool:
        """Returns whether every run ends with a value in this column of metrics.csv."""
        return all(run.at(column) is not None for run in self.runs)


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
        """The first run, whose description of the data is used for all."""
        return self.variants[0].runs[0]

    @property
    def score(self) -> str:
        """The name of the score that the runs are judged by."""
        return self.first.manifest["score"]

    @property
    def personal_note(self) -> str:
        """A sentence to append that names the variants judged by their personal models, if any."""
        names = [v.name for v in self.variants if v.runs[0].score_column().startswith("personal_")]
        return f" The score is the personal one for: {', '.join(names)}." if names else ""
