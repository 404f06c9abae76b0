"""Trains a search's choices as whole runs, which read the test rows, and writes what it found."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.config import settings
from experiments.config.command_options import COSTS
from experiments.config.settings import Config
from experiments.folders import run_folder
from experiments.reporting import envelopes
from experiments.search.confirming import Choice, Choices
from experiments.search.request import Request
from experiments.search.running import Runner
from experiments.search.space import Space
from experiments.search.trials import Log
from fed_core import files, metrics
from fed_core.tables import format_bytes

_NO_ROWS: list[Any] = [(None, None, None)]


def train(choices: Choices, request: Request, runner: Runner) -> dict[str, list[str]]:
    """Trains each choice on the fresh seeds, and returns its runs' folders within the search's."""
    runs, folders = {}, {}
    for name, choice in choices._asdict().items():
        if choice:
            own = run_folder.default(choice.family, choice.keywords)
            folders[name] = [f"{own}/seed_{seed}" for seed in request.seeds]
            for folder, seed in zip(folders[name], request.seeds):
                runs[folder] = folder, choice.family, choice.keywords, seed
    runner.train(runs.values())
    return folders


def summary(
    folder: Path, request: Request, choices: Choices, runs: dict[str, list[str]], metric: str
) -> dict[str, Any]:
    """Returns summary.json. Its figures are means over the fresh seeds."""
    found: dict[str, Any] = {"metric": metric, "within": request.within, "seeds": request.seeds}
    found["cost"], size = request.cost, COSTS[request.cost].key
    split = {"validation_fraction": request.fixed["validation_fraction"]}
    for name, choice in choices._asdict().items():
        prefix = "" if name == "best" else f"{name}_"
        ends = [
            run_folder.read(folder / run / run_folder.SUMMARY) or {} for run in runs.get(name, ())
        ]
        ends = [
            end | {"training_bytes": end["uplink_bytes"] + end["downlink_bytes"]} for end in ends
        ]
        for key in (
            "total_bytes",
            "training_bytes",
            f"test_{metric}",
            f"validation_{metric}",
            "rounds",
        ):
            found[prefix + key] = float(np.mean([end[key] for end in ends])) if ends else None
        found[f"{prefix}keywords"] = choice and choice.keywords | split
    usual = found[f"conventional_{size}"]
    saving = usual and usual / found[size]
    return found | {"saving": saving, "reached": choices.best.verdict.reached, "runs": runs}


def write_flagfiles(folder: Path, choices: Choices, request: Request, space: Space) -> None:
    """Writes the flags of the answer and of the conventional choice, with the first fresh seed."""
    for name in ("best", "conventional"):
        path, choice = folder / f"{name}.flags", getattr(choices, name)
        if choice is None:
            path.unlink(missing_ok=True)
        else:
            config = _config(choice, request, space)
            files.write_text(path, settings.flagfile(config, config.set_by_user))


def _config(choice: Choice, request: Request, space: Space) -> Config:
    return Config.of(space.held(choice.family), choice.keywords, {"random_seed": request.seeds[0]})


def points(log: Log, request: Request, metric: str) -> pd.DataFrame:
    """Returns frontier.csv: a row for each evaluation of each trial, or one for a trial's error."""
    size = COSTS[request.cost].key
    rows = [
        {
            "trial": number,
            "family": "lean" if trial.family == "lean" else "conventional",
            "stage": "confirmation" if trial.confirms else "search",
            "seed": trial.seed,
            "round": evaluation[0],
            size: evaluation[1],
            f"validation_{metric}": evaluation[2],
            "flags": " ".join(settings.flag(*each) for each in trial.keywords.items()),
            "error": trial.error,
        }
        for number, trial in enumerate(log.trials, 1)
        if not trial.confirms or trial.seed in request.seeds
        for evaluation in [*trial.rows] or _NO_ROWS
    ]
    table = pd.DataFrame(rows).astype({"round": "Int64", size: "Int64"})
    table.insert(7, "on_envelope", False)
    for _, own in table[table["stage"] == "search"].dropna(subset="round").groupby("family"):
        best = envelopes.envelope(own.set_index(size)[f"validation_{metric}"], metric)
        pairs = pd.MultiIndex.from_frame(own[[size, f"validation_{metric}"]])
        table.loc[own.index, "on_envelope"] = pairs.isin(list(best.items()))
    return table


def lines(found: dict[str, Any], folder: Path) -> list[str]:
    """Returns the answer in plain words."""
    metric, within = found["metric"], found["within"]
    title, form = metrics.METRICS[metric].title, metrics.METRICS[metric].form

    def result(prefix: str) -> str:
        size, score = found[prefix + COSTS[found["cost"]].key], found[f"{prefix}test_{metric}"]
        without = "" if found["cost"] == "total" else " without set-up"
        return f"{format_bytes(size)}{without}, at a test {title} of {score:{form}}"

    reference = found[f"reference_test_{metric}"]
    said = [f"The best conventional run takes {result('reference_')}."]
    if within is None:
        said.append(f"Within the budget: {result('')}.")
        fits = found["conventional_total_bytes"]
        said.append(f"Conventionally: {result('conventional_') if fits else 'not one round fits'}.")
    else:
        margin = metrics.points_text(metric, within)
        head = (
            f"Within {margin}" if found["reached"] else f"Nothing came within {margin}. The nearest"
        )
        said.append(f"{head}: {result('')}.")
        saving = f"{result('conventional_')}, {found['saving']:.3g} times as much"
        said.append(
            f"Conventionally: {saving}."
            if found["keywords"].get("lean")
            else "That is conventional FedAvg: nothing did better. A larger --minutes searches on."
        )
        short = metrics.shortfall(metric, found[f"test_{metric}"], reference)
        if found["reached"] and short > within:
            said.append(
                f"That held on validation rows. On the test rows it is "
                f"{metrics.points_text(metric, short)} short: for a firmer answer, raise "
                f"--validation_fraction or give more --seeds."
            )
    return [
        *said,
        f"To train it: fedlean-train --flagfile={shlex.quote(str(folder / 'best.flags'))}",
    ]
