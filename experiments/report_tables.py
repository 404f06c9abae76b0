"""The tables of a report, as rows of plain values."""

import collections
from collections.abc import Iterable

import numpy as np

from experiments.results import WINDOW, Result, Row, Study, Variant, check_accuracy, sign

_SHARE_OF_BEST = 0.97
_SCORES = ("test_accuracy", "test_auc", "test_rmse", "test_mae", "test_r2", "test_loss")
_SHOWN_CLIENTS = 100


def target(study: Study, given: float | None) -> float:
    """Returns `given`, or the score that is 97% of the way from chance to the best variant's."""
    if given is not None:
        if study.score == "accuracy":
            check_accuracy(given)
        return given
    direction, chance = sign(study.score), study.first.manifest["chance"]
    settled = (np.mean([run.settled() for run in variant.runs]) for variant in study.variants)
    best = max(direction * chance, *(direction * score for score in settled)) * direction
    return float(f"{chance + _SHARE_OF_BEST * (best - chance):.3g}")


def reached(run: Result, goal: float) -> int | None:
    """Returns the round of the last of the first three evaluations whose mean meets `goal`."""
    means = run.curve().rolling(WINDOW).mean()
    meets = sign(run.manifest["score"]) * (means - goal) >= -1e-12
    return int(meets.idxmax()) if meets.any() else None


def to_target(study: Study, goal: float) -> list[Row]:
    """Returns each variant's rounds and bytes to the target: means over the seeds that met it."""
    rows: list[Row] = []
    for variant in study.variants:
        rounds = [(run, reached(run, goal)) for run in variant.runs]
        ends = [run.history.loc[number] for run, number in rounds if number is not None]
        row: Row = {"variant": variant.name, "target": goal, "reached": len(ends)}
        row |= {"seeds": len(rounds), "rounds": _mean(end.name for end in ends)}
        for way in ("uplink", "downlink"):
            row[f"{way}_bytes"] = _mean(end[f"total_{way}_bytes"] for end in ends)
        first, own = (rows or [row])[0]["uplink_bytes"], row["uplink_bytes"]
        rows.append(row | {"uplink_saving": first / own if first and own else None})
    return rows


def final(study: Study) -> list[Row]:
    """Returns each variant's last scores and totals: means over seeds, and the score's spread."""
    name = study.score
    extras = (f"{kind}_{name}" for kind in ("last_cycle_test", "worst_block"))
    clients = (f"{kind}_client_{name}" for kind in ("mean", "worst"))
    totals = ("rounds", "uplink_bytes", "downlink_bytes", "clients_dropped", "seconds_per_round")
    keys = (*_SCORES, *extras, "forgetting", *clients, *totals)
    rows = []
    for variant in study.variants:
        values = lambda key, runs=variant.runs: [run.summary.get(key) for run in runs]
        spread = np.std(values(f"test_{name}"), ddof=1) if len(variant.runs) > 1 else None
        row = {"variant": variant.name, "seeds": len(variant.runs), f"test_{name}": None}
        rows.append(row | {f"std_test_{name}": spread} | {key: _mean(values(key)) for key in keys})
    return rows


def dropped(study: Study) -> list[Row]:
    """Returns the clients that were left out most often, with the rounds in which they were."""
    return [
        {"variant": variant.name, "id": name, "times_dropped": count}
        for variant in study.variants
        for name, count in _dropped(variant).most_common(_SHOWN_CLIENTS)
    ]


def curves(study: Study) -> list[Row]:
    """Returns every evaluation of every run: what the first figures are drawn from."""
    return [
        {
            "variant": variant.name,
            "seed": run.flags["random_seed"],
            "round": number,
            "total_uplink_bytes": _mean([run.history.at[number, "total_uplink_bytes"]]),
            f"test_{study.score}": score,
        }
        for variant in study.variants
        for run in variant.runs
        for number, score in run.curve().items()
    ]


def _dropped(variant: Variant) -> collections.Counter:
    tables = (run.clients() for run in variant.runs if run.summary["clients_dropped"])
    return collections.Counter(name for table in tables for name in table["id"][~table["valid"]])


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and not np.isnan(value)]
    return float(np.mean(known)) if known else None
