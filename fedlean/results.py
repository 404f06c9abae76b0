"""The folder of a run, of a comparison and of a search, as DataFrames."""

import dataclasses
import functools
import html
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd

from experiments.config import fields
from experiments.config.command_options import FILE_FORMAT, Question
from experiments.config.settings import OPTIONS
from experiments.folders import run_folder
from experiments.reporting import comparable, report_tables, results
from fed_core.errors import UserError
from fedlean import keywords

if TYPE_CHECKING:
    import keras

CustomObjects: TypeAlias = Mapping[str, Callable]


@dataclasses.dataclass(frozen=True)
class _Folder:
    folder: Path

    def _repr_html_(self) -> str | None:
        """Shows the report in a notebook. A frame keeps its style from the notebook's."""
        if not (page := self.folder / run_folder.PAGE).exists():
            return None
        style = "width: 100%; height: 40rem; border: 0; background: white"
        content = html.escape(page.read_text("utf-8"))
        return f'<iframe sandbox style="{style}" srcdoc="{content}"></iframe>'


@dataclasses.dataclass(frozen=True)
class Run(_Folder):
    """A finished run, in its `folder`. A notebook shows it as its report."""

    custom_objects: CustomObjects = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The final scores and the bytes in all: summary.json."""
        return run_folder.read(self.folder / run_folder.SUMMARY) or {}

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """A row for each round, from round 0: metrics.csv."""
        return pd.read_csv(self.folder / run_folder.METRICS, float_precision="round_trip")

    @functools.cached_property
    def clients(self) -> pd.DataFrame:
        """A row for each client of each round: clients.csv."""
        path = self.folder / run_folder.CLIENTS
        ids = pd.read_csv(path, usecols=["id"], dtype=str, keep_default_na=False)["id"]
        rows = pd.read_csv(path, dtype={"id": str}, float_precision="round_trip")
        return rows.assign(id=ids.str.removeprefix("'"))  # They are escaped for spreadsheets.

    @functools.cached_property
    def model(self) -> "keras.Model":
        """The exported model, which takes raw features: model.keras."""
        from experiments.runs import predictions

        if not (path := self.folder / run_folder.MODEL).exists():
            raise UserError(
                f"{self.folder} has no {run_folder.MODEL}: its run trained no one model."
            )
        with keywords.spoken():
            return predictions.load(path, self.custom_objects)

    def predict(
        self, rows: pd.DataFrame | np.ndarray | str | os.PathLike, **file_format: object
    ) -> pd.DataFrame:
        """Returns each row's `prediction`, and for classes their probabilities.

        Args:
            rows: New rows, which are read as the run's own data was. They need no label.
            file_format: The keywords of `train` that say how a file is written, such as `decimal`.
        """
        from experiments.runs import predictions

        with keywords.spoken():
            given = fields.taken({name: OPTIONS[name] for name in FILE_FORMAT}, file_format)
            for name in file_format:
                raise UserError(f"predict takes {fields.one_of(FILE_FORMAT)}, and not {name}.")
            is_path = isinstance(rows, str | os.PathLike)
            source = Path(rows).expanduser() if is_path else rows
            source = source if is_path or isinstance(rows, pd.DataFrame) else np.asarray(rows)
            flags = (run_folder.read_manifest(self.folder) or {})["flags"]
            read = predictions.read(self.model, source, flags, given)
            found = pd.DataFrame(predictions.predict(self.model, read)).apply(_as_numbers)
        if isinstance(rows, pd.DataFrame):  # A row that is all empty has no prediction.
            filled = rows.index if len(found) == len(rows) else rows.dropna(how="all").index
            found.index = filled
        return found


@dataclasses.dataclass(frozen=True)
class Study(_Folder):
    """A comparison, in its `folder`. A notebook shows it as its report."""

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each variant: its final scores, and what it spent to reach the target."""
        saved = run_folder.read(self.folder / run_folder.COMPARISON) or {}
        question, rows = Question(**saved.get("question", {})), []
        for group in comparable.groups(self._runs):
            to_target = report_tables.to_target(group, question)
            rows += [final | spent for final, spent in zip(report_tables.final(group), to_target)]
        return pd.DataFrame(rows).set_index("variant").dropna(axis=1, how="all")

    @functools.cached_property
    def curves(self) -> pd.DataFrame:
        """A row for each evaluation of each variant and seed: its score, and the bytes so far."""
        return pd.DataFrame(report_tables.curves(self._runs)).dropna(axis=1, how="all")

    @functools.cached_property
    def runs(self) -> dict[str, list[Run]]:
        """Each variant's runs, by seed; of a grid, those of the point that was chosen."""
        return {v.name: [Run(run.folder, {}) for run in v.runs] for v in self._runs.variants}

    @functools.cached_property
    def _runs(self) -> results.Study:
        with keywords.spoken():
            return results.load([self.folder])


@dataclasses.dataclass(frozen=True)
class Frontier(_Folder):
    """A finished search, in its `folder`. A notebook shows it as its report."""

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """The bytes and test scores of the answer and of the conventional choice: summary.json."""
        return run_folder.read(self.folder / run_folder.SUMMARY) or {}

    @property
    def best(self) -> dict[str, Any]:
        """The answer: the keywords of `train` that the search adds to those that you gave it."""
        return dict(self.summary["keywords"])

    @property
    def conventional(self) -> dict[str, Any] | None:
        """The best conventional keywords; None if not one such round fits in the budget."""
        return self.summary["conventional_keywords"]

    @functools.cached_property
    def points(self) -> pd.DataFrame:
        """A row for each evaluation of each trial: frontier.csv."""
        points = pd.read_csv(self.folder / run_folder.POINTS, float_precision="round_trip")
        return points.assign(flags=points["flags"].str.removeprefix("'"))

    @property
    def runs(self) -> dict[str, list[Run]]:
        """The finished runs of `best`, `conventional` and `reference`, one for each fresh seed."""
        folders = self.summary["runs"].items()
        return {name: [Run(self.folder / each, {}) for each in own] for name, own in folders}


def _as_numbers(column: pd.Series) -> pd.Series:
    """Returns classes such as "3" as numbers, so that they equal the labels. "03" stays text."""
    if column.dtype.kind == "f":
        return column
    column = column.mask(column == "")
    numbers = pd.to_numeric(column, errors="coerce")
    is_code = column.astype(str).str.match(r"[-+]?0\d|\+").any()
    return column if is_code or numbers.count() < column.count() else numbers
