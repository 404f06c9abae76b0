"""The tables of a report, as rows of plain values."""

import collections
from collections.abc import Iterable

import numpy as np

from experiments.results import WINDOW, Result, Row, Study, Variant, sign

_SHARE_OF_BEST = 0.97
_SCORES = ("test_accuracy", "test_auc", "test_rmse", "test_mae", "test_r2", "test_loss")
_SHOWN_CLIENTS = 100


def target(study: Study, given: float | None) -> float:
    """Returns `given`, or the score that is 97% of the way from chance to the best variant's."""
    if given is not None:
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
        uplink = _mean(end["total_uplink_bytes"] for end in ends)
        first = rows[0]["uplink_bytes"] if rows else uplink
        rows.append(
            {
                "variant": variant.name,
                "uplink_bytes": uplink,
                "uplink_saving": first / uplink if first and uplink else None,
                "downlink_bytes": _mean(end["total_downlink_bytes"] for end in ends),
                "rounds": _mean(end.name for end in ends),
                "seeds_reached": len(ends),
                "seeds": len(rounds),
                "target": goal,
            }
        )
    return rows


def final(study: Study) -> list[Row]:
    """Returns each variant's last scores: means over seeds, and the main score's spread."""
    name = study.score
    extras = (f"{kind}_{name}" for kind in ("last_cycle_test", "worst_block"))
    clients = (f"{kind}_client_{name}" for kind in ("mean", "worst"))
    keys = (*_SCORES, *extras, "forgetting", *clients)
    rows = []
    for variant in study.variants:
        scores = [run.summary[f"test_{name}"] for run in variant.runs]
        spread = np.std(scores, ddof=1) if len(scores) > 1 else None
        first = _means(variant, [f"test_{name}"]) | {f"std_test_{name}": spread}
        rows.append(first | _means(variant, keys))
    return rows


def totals(study: Study) -> list[Row]:
    """Returns what each variant's whole run took: means over seeds."""
    keys = ("uplink_bytes", "downlink_bytes", "rounds", "seconds_per_round", "clients_dropped")
    return [_means(variant, keys) for variant in study.variants]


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


def _means(variant: Variant, keys: Iterable[str]) -> Row:
    means = {key: _mean(run.summary.get(key) for run in variant.runs) for key in keys}
    return {"variant": variant.name} | means


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and not np.isnan(value)]
    return float(np.mean(known)) if known else None
