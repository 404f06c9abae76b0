"""Chooses a variant's best point of a grid, on validation data."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from experiments.reporting.study import Result, Row
from fed_core.metrics import sign


def best_point(finished: dict[str, list[Result]]) -> str:
    """Returns the point that finished the most seeds, and then has the best validation score."""

    def merit(point: str) -> tuple[int, float]:
        if not (runs := finished[point]):
            return 0, 0
        signed = sign(runs[0].manifest["score"]) * _validation(runs)
        return len(runs), np.nan_to_num(signed, nan=-np.inf)

    return max(finished, key=merit)


def rows(name: str, finished: dict[str, list[Result]], best: str) -> list[Row]:
    """Returns a row of the report's table for each point of the variant `name`."""
    return [
        {
            "variant": name,
            "flags": point,
            "seeds": len(runs),
            "validation": _validation(runs) if runs else None,
            "chosen": "yes" if point == best and runs else "",
        }
        for point, runs in finished.items()
    ]


def edge_warnings(name: str, best: dict[str, str], grid: list[dict[str, str]]) -> Iterator[str]:
    """Yields a warning for each flag whose best value is the smallest or the largest tried."""
    for flag, value in best.items():
        axis = pd.to_numeric(pd.Series([point[flag] for point in grid]), errors="coerce")
        if axis.notna().all() and axis.nunique() > 1 and float(value) in (axis.min(), axis.max()):
            side = "larger" if float(value) == axis.max() else "smaller"
            yield f"{name}: the best --{flag}, {value}, is at the grid's edge; try {side} values."


def _validation(runs: list[Result]) -> float:
    return float(np.mean([run.settled("validation") for run in runs]))
