"""The tables of a report, as rows of plain values."""

import collections
from collections.abc import Iterable

import numpy as np

from experiments.reporting.results import WINDOW, Result, Row, Study, Variant
from fed_core.metrics import METRICS, sign

_SHARE_OF_BEST = 0.97
_SHOWN_CLIENTS = 100


def target(study: Study, given: float | None) -> float:
    """Returns `given`, or the score that is 97% of the way from chance to the best variant's."""
    if given is not None:
        return given
    direction, chance = sign(study.score), study.first.manifest["chance"]
    settled = (np.mean([run.settled() for run in variant.runs]) for variant in study.variants)
    best = max(direction * chance, *(direction * score for score in settled)) * direction
    goal = chance + _SHARE_OF_BEST * (best - chance)
    rounded = (float(f"{goal:.{digits}g}") for digits in range(3, 9))
    return next((each for each in rounded if direction * each <= direction * best), goal)


def reached(run: Result, goal: float) -> int | None:
    """Returns the round of the last of the first three evaluations whose mean meets `goal`."""
    if run.summary.get("rounds_not_logged"):
        return None
    means = run.curve().rolling(WINDOW).mean()
    meets = sign(run.manifest["score"]) * (means - goal) >= -1e-12
    return int(meets.idxmax()) if meets.any() else None


def to_target(study: Study, goal: float) -> list[Row]:
    """Returns each variant's rounds and bytes to the target: means over the seeds that met it."""
    rows: list[Row] = []
    first = _bytes_by_seed(study.variants[0], goal)
    for variant in study.variants:
        rounds = [(run, reached(run, goal)) for run in variant.runs]
        ends = [run.history.loc[number] for run, number in rounds if number is not None]
        rows.append(
            {
                "variant": variant.name,
                "uplink_bytes": _mean(end["total_uplink_bytes"] for end in ends),
                "uplink_saving": _saving(first, _bytes_by_seed(variant, goal)),
                "downlink_bytes": _mean(end["total_downlink_bytes"] for end in ends),
                "rounds": _mean(end.name for end in ends),
                "seeds_reached": len(ends),
                "seeds": len(rounds) + len(variant.failed_seeds),
                "target": goal,
            }
        )
    return rows


def _bytes_by_seed(variant: Variant, goal: float) -> dict[int, float | None]:
    """Returns the uplink to the target; None for a seed that failed or did not get there."""
    found: dict[int, float | None] = dict.fromkeys(variant.failed_seeds)
    for run in variant.runs:
        number = reached(run, goal)
        found[run.seed] = number and _mean([run.history.at[number, "total_uplink_bytes"]])
    return found


def _saving(first: dict[int, float | None], own: dict[int, float | None]) -> float | None:
    """Returns the ratio of the bytes, over the seeds of both in which `first` met the target.

    There is none if `own` missed in one of those: leaving its worst seeds out would flatter it.
    """
    pairs = [(first[seed], own[seed]) for seed in first.keys() & own.keys() if first[seed]]
    if not pairs or not all(sent for _, sent in pairs):
        return None
    theirs, ours = np.sum(np.array(pairs, float), axis=0)
    return float(theirs / ours)


def final(study: Study) -> list[Row]:
    """Returns each variant's last scores: means over seeds, and the main score's spread."""
    name = study.score
    blocks = (f"worst_block_{each}" for each in METRICS)
    clients = (f"{kind}_client_{name}" for kind in ("mean", "worst"))
    pooled = (f"test_{each}" for each in METRICS)
    keys = (*pooled, f"last_cycle_test_{name}", *blocks, "forgetting", *clients)
    lengths = {run.summary["rounds"] for variant in study.variants for run in variant.runs}
    rows = []
    for variant in study.variants:
        scores = [run.summary[f"test_{name}"] for run in variant.runs]
        spread = np.std(scores, ddof=1) if len(scores) > 1 else None
        first = _means(variant, [f"test_{name}"]) | {f"std_test_{name}": spread}
        after = {"after_rounds": _mean(run.summary["rounds"] for run in variant.runs)}
        rows.append(first | (after if len(lengths) > 1 else {}) | _means(variant, keys))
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
            "seed": run.seed,
            "round": number,
            "total_uplink_bytes": _mean([run.history.at[number, "total_uplink_bytes"]]),
            f"test_{study.score}": score,
        }
        for variant in study.variants
        for run in variant.runs
        for number, score in run.curve().items()
    ]


def _dropped(variant: Variant) -> collections.Counter:
    tables = (run.clients("valid") for run in variant.runs if run.summary["clients_dropped"])
    return collections.Counter(
        name for table in tables for name in table["id"][table["valid"] == 0]
    )


def _means(variant: Variant, keys: Iterable[str]) -> Row:
    means = {key: _mean(run.summary.get(key) for run in variant.runs) for key in keys}
    return {"variant": variant.name} | means


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and not np.isnan(value)]
    return float(np.mean(known)) if known else None
