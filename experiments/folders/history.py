"""Reads a run's metrics.csv and clients.csv back, and refuses files that were cut or edited."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.folders import run_folder
from fed_core.errors import UserError

_SAME = 1e-4  # A spreadsheet saves fewer digits.
_SUMS = {  # What summary.json has the last of, and the column that sums it over the rounds.
    "uplink_bytes": "total_uplink_bytes",
    "downlink_bytes": "total_downlink_bytes",
    "simulated_seconds": "simulated_seconds",
}


def so_far(folder: Path, manifest: dict[str, Any], rounds: int) -> pd.DataFrame:
    """Returns the rows of metrics.csv up to round `rounds`, indexed by round. Any may be missing.

    `training_bytes` is added: those up and down, or NaN if either is. `total_bytes` is those and
    the set-up. It is summed anew, as earlier releases did not write it, or left the set-up out.
    """
    path = folder / run_folder.METRICS
    needed = ["round", f"test_{manifest['score']}", "total_uplink_bytes", "total_downlink_bytes"]
    rows: dict[int, tuple[int, dict[str, str]]] = {}
    for line, cells in _rows(path, needed):
        number = _number(path, line, "round", cells.pop("round"))
        if not (number >= 0 and number.is_integer()) or number in rows:
            raise _damaged(path, f"line {line} has no round of its own")
        if number <= rounds:
            rows[int(number)] = line, cells
        if len(rows) > rounds:  # Whatever follows is from a later attempt to extend the run.
            break
    # A column that holds words and no number is the user's own.
    filled = [(n, text) for _, cells in rows.values() for n, text in cells.items() if text.strip()]
    remarks = {n for n, _ in filled} - {n for n, text in filled if is_number(text)} - {*needed}
    found = {
        number: {n: _number(path, line, n, text) for n, text in cells.items() if n not in remarks}
        for number, (line, cells) in rows.items()
    }
    history = pd.DataFrame.from_dict(found, "index", float).sort_index().rename_axis("round")
    if found:
        history["training_bytes"] = history["total_uplink_bytes"] + history["total_downlink_bytes"]
        setup = history["setup_bytes"].fillna(0) if "setup_bytes" in history else 0
        history["total_bytes"] = history["training_bytes"] + setup
        # An extended run was also evaluated where it first ended, and other runs were not.
        between = history.index % manifest["flags"]["rounds_per_eval"] > 0
        scores = history.columns.str.match("test_|personal_|validation_")
        history.loc[between & (history.index < rounds), scores] = np.nan
    return history


def to_the_end(folder: Path, manifest: dict[str, Any], rounds: int) -> pd.DataFrame:
    """Like `so_far`, but refuses a file that lacks the last round."""
    history = so_far(folder, manifest, rounds)
    if rounds not in history.index:
        end = f"ends at round {history.index[-1]} of {rounds}" if len(history) else "has no rounds"
        raise _damaged(folder / run_folder.METRICS, f"it {end}")
    return history


def finished(folder: Path, manifest: dict[str, Any], summary: dict[str, Any]) -> pd.DataFrame:
    """Returns the history of a finished run, after checking it against the run's summary."""
    path, rounds = folder / run_folder.METRICS, summary["rounds"]
    history = to_the_end(folder, manifest, rounds)
    lacking = sorted(set(range(rounds + 1)).difference(history.index))
    if len(lacking) > summary.get("rounds_not_logged", 0):
        raise _damaged(
            path,
            f"it lacks {len(lacking):,} of rounds 0 to {rounds:,}, the first being {lacking[0]}",
        )
    due = history.index % manifest["flags"]["rounds_per_eval"] == 0
    name = f"test_{manifest['score']}"
    if (blank := history[name][due].isna()).any():
        raise _damaged(path, f"round {blank.idxmax()} has no {name}")
    exported = summary.get("exported_round", rounds)
    which = "last" if exported == rounds else f"round {exported}'s"
    scored = history.filter(regex="^(test_|personal_|validation_|block_|worst_|forgetting)")
    for name, value in scored.loc[exported].items() if exported in scored.index else ():
        if summary.get(name) is not None and not math.isclose(value, summary[name], rel_tol=_SAME):
            raise _damaged(path, f"its {which} {name} is {value:g}, not {summary[name]:g}")
    for key, name in _SUMS.items():
        if summary.get(key) and not (
            name in history and history[name].loc[1:].is_monotonic_increasing
        ):
            raise _damaged(path, f"{name} has an empty cell, or falls")
    return history


def clients(folder: Path, rounds: int, columns: Sequence[str]) -> pd.DataFrame:
    """Returns `id` and these columns of clients.csv up to round `rounds`, with ids unescaped."""
    path, table, last = folder / run_folder.CLIENTS, [], 0.0
    for line, cells in _rows(path, ["id", *columns]):
        number = _number(path, line, "round", cells.get("round", str(rounds)))
        if number > rounds:
            continue
        last = max(last, number)
        values = (_number(path, line, name, cells[name]) for name in columns)
        table.append((cells["id"].removeprefix("'"), *values))
    if last < rounds and _had_clients(folder, last, rounds):
        raise _damaged(path, f"it ends at round {last:g} of {rounds}")
    return pd.DataFrame(table, columns=["id", *columns])


def _had_clients(folder: Path, after: float, until: int) -> bool:
    """Tells whether metrics.csv shows a client in these rounds. A Poisson cohort may have none."""
    path = folder / run_folder.METRICS
    for line, cells in _rows(path, ["round"]):
        number, loss, dropped, absent = (
            _number(path, line, name, cells.get(name, ""))
            for name in ("round", "train_loss", "clients_dropped", "clients_absent")
        )
        if after < number <= until and (not math.isnan(loss) or dropped > 0 or absent > 0):
            return True
    return False


def client_tests(folder: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Returns `id` and these columns of client_test.csv, with ids unescaped."""
    path = folder / run_folder.CLIENT_TEST
    table = [
        (cells["id"].removeprefix("'"), *(_number(path, line, n, cells[n]) for n in columns))
        for line, cells in _rows(path, ["id", *columns])
    ]
    return pd.DataFrame(table, columns=["id", *columns])


def is_number(cell: Any) -> bool:
    """Returns whether a cell holds a number."""
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _rows(path: Path, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with its line number. A last row that a crash cut short is skipped."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except FileNotFoundError:
        raise _damaged(path, "it is missing") from None
    except UnicodeDecodeError:
        raise _damaged(path, "it is not UTF-8 text", "Save it as UTF-8") from None
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True)
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        header = [name.strip().lower() for name in next(rows, [])]
        if header and (lacking := [name for name in needed if name not in header]):
            fix = "Save it with commas, under the header that it had"
            raise _damaged(path, f"its first row names no column {lacking[0]}", fix)
        if not header:
            raise _damaged(path, "it is empty")
        for row in rows:
            line = reader.line_num
            if any("\0" in cell for cell in row):
                raise _damaged(path, f"line {line} has NUL bytes, as a crash leaves")
            if len(row) < len(header) and not text.endswith("\n") and line > text.count("\n"):
                return
            if any(map(str.strip, row[len(header) :])):
                raise _damaged(path, f"line {line} has more cells than the header")
            row += [""] * (len(header) - len(row))
            yield line, {name: cell for name, cell in zip(header, row) if name}
    except csv.Error as error:
        raise _damaged(path, f"line {reader.line_num} cannot be read ({error})") from None


def _number(path: Path, line: int, column: str, text: str) -> float:
    text = text.strip()
    try:
        return float({"": "nan", "true": "1", "false": "0"}.get(text.lower(), text))
    except ValueError:
        problem = f"line {line}, column {column!r}, has {text[:40]!r} where a number belongs"
        raise _damaged(path, problem, "Correct that") from None


def _damaged(path: Path, problem: str, fix: str = "Restore it") -> UserError:
    return UserError(
        f"{path} is not as the run wrote it: {problem}. {fix}, or remove the run's folder and "
        f"train it again."
    )
