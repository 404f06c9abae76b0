"""The tables of a report, as rows of plain values. None is a value that is not known."""

import collections
from collections.abc import Iterable

import numpy as np

from experiments.config.command_options import COSTS, Question
from experiments.reporting import paired
from experiments.reporting.study import Row, Study, Variant
from fed_core.metrics import METRICS, sign, worse_by

# What a run has spent by some round: a table's column, and the column of metrics.csv that has it.
SPENT = {cost.key: cost.column for cost in COSTS.values()} | {"setup_bytes": "setup_bytes"}
_SHARE_OF_BEST = 0.97
_SHOWN_CLIENTS = 100


def target(study: Study, question: Question) -> float:
    """Returns the question's target, or the score 97% of the way from chance to the best."""
    if question.target is not None:
        return question.target
    if question.within is not None:
        settled = np.mean([run.settled() for run in reference(study, question).runs])
        return worse_by(study.score, float(settled), question.within)
    direction, chance = sign(study.score), study.first.manifest["chance"]
    finals = (np.mean([run.settled() for run in variant.runs]) for variant in study.variants)
    best = max(direction * chance, *(direction * score for score in finals)) * direction
    goal = chance + _SHARE_OF_BEST * (best - chance)
    rounded = (float(f"{goal:.{digits}g}") for digits in range(3, 9))
    return next((each for each in rounded if direction * each <= direction * best), goal)


def reference(study: Study, question: Question) -> Variant:
    """Returns the variant that `--against` names, or else the first whose cost is known."""
    named = [variant for variant in study.variants if variant.name == question.against]
    known = [variant for variant in study.variants if variant.logs(COSTS[question.cost].column)]
    return (named or known or study.variants)[0]


def to_target(study: Study, question: Question) -> list[Row]:
    """Returns what each variant spent to reach the target, its rank, and its savings.

    Costs and rounds are means over the seeds that reached it. Only a variant that reached it in
    every seed, at a known cost, has a rank.
    """
    goal, against = target(study, question), reference(study, question)
    rows: list[Row] = []
    for variant in study.variants:
        ends = [(run, end) for run in variant.runs if (end := run.reached(goal)) is not None]
        rows.append(
            {
                "variant": variant.name,
                "rank": None,
                **{
                    key: _mean(run.at(name, end) for run, end in ends)
                    for key, name in SPENT.items()
                },
                "rounds": _mean(end for _, end in ends),
                "seeds_reached": len(ends),
                "seeds": len(variant.runs) + len(variant.failed_seeds),
                "target": goal,
                **_ratios(against, variant, goal),
            }
        )
    cost = COSTS[question.cost]
    known = (row for row, variant in zip(rows, study.variants) if variant.logs(cost.column))
    ranked = [row for row in known if row["seeds_reached"] == row["seeds"] and row[cost.key]]
    for row in ranked:
        row["rank"] = 1 + sum(other[cost.key] < row[cost.key] for other in ranked)
    return rows


def against_reference(study: Study, question: Question) -> list[Row]:
    """Returns each variant's savings, ratio of rounds, and difference in the final score."""
    goal, against = target(study, question), reference(study, question)
    score, rows = f"test_{study.score}", []
    for variant in study.variants:
        scores = paired.pairs(_final_scores(against), _final_scores(variant))
        rows.append(
            {"variant": variant.name}
            | _ratios(against, variant, goal)
            | {score: _mean(_final_scores(variant).values())}
            | _cells(f"{score}_difference", paired.difference(scores), variant is against)
            | _after_rounds(study, variant)
        )
    return rows


def final(study: Study) -> list[Row]:
    """Returns each variant's last scores: means over seeds, and the main score's spread."""
    name = study.score
    blocks = (f"worst_block_{each}" for each in METRICS)
    clients = (f"{kind}_client_{name}" for kind in ("mean", "worst"))
    pooled = (f"test_{each}" for each in METRICS)
    keys = (*pooled, f"last_cycle_test_{name}", *blocks, "forgetting", *clients, "exported_round")
    rows = []
    for variant in study.variants:
        scores = [run.summary[f"test_{name}"] for run in variant.runs]
        spread = np.std(scores, ddof=1) if len(scores) > 1 else None
        first = means(variant, [f"test_{name}"]) | {f"std_test_{name}": spread}
        rows.append(first | _after_rounds(study, variant) | means(variant, keys))
    return rows


def totals(study: Study) -> list[Row]:
    """Returns what each variant's whole run took: means over seeds."""
    return [
        {"variant": variant.name}
        | {key: _mean(run.at(name) for run in variant.runs) for key, name in SPENT.items()}
        | means(variant, ("rounds", "seconds_per_round", "clients_dropped"))
        for variant in study.variants
    ]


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
            **{column: run.at(column, number) for column in SPENT.values()},
            f"test_{study.score}": score,
        }
        for variant in study.variants
        for run in variant.runs
        for number, score in run.curve().items()
    ]


def flags(study: Study) -> list[Row]:
    """Returns the flags that all variants share, and then each one's own."""

    def text(values: Row, names: Iterable[str]) -> str:
        return ", ".join(f"{name}={values[name]}" for name in names if values[name] is not None)

    every = [variant.runs[0].flags | {"random_seed": None} for variant in study.variants]
    shared = [name for name in every[0] if all(f.get(name) == every[0][name] for f in every)]
    rows = [{"variant": "all", "flags": text(every[0], shared)}]
    for variant, values in zip(study.variants, every):
        if own := text(values, (name for name in values if name not in shared)):
            rows.append({"variant": variant.name, "flags": own})
    return rows


def _ratios(against: Variant, variant: Variant, goal: float) -> Row:
    """Returns the saving in each cost, and the ratio of the variant's rounds to the reference's."""
    theirs, ours = _rounds_to(against, goal), _rounds_to(variant, goal)
    row: Row = {"against": against.name}
    for name, cost in COSTS.items():
        spent = paired.pairs(_at(against, cost.column, theirs), _at(variant, cost.column, ours))
        row |= _cells(f"{name}_saving", paired.ratio(spent), variant is against)
    rounds = paired.pairs(theirs, ours)
    row |= _cells("rounds_ratio", paired.ratio(rounds[:, ::-1]), variant is against)
    return row | {"seeds_paired": len(rounds)}


def _rounds_to(variant: Variant, goal: float) -> dict[int, int | None]:
    reached = {run.seed: run.reached(goal) for run in variant.runs}
    return dict.fromkeys(variant.failed_seeds) | reached


def _at(variant: Variant, column: str, rounds: dict[int, int | None]) -> paired.BySeed:
    """Returns a column of metrics.csv in each seed's own round, if it has one."""
    runs = {run.seed: run for run in variant.runs}
    return {seed: end and runs[seed].at(column, end) for seed, end in rounds.items()}


def _final_scores(variant: Variant) -> paired.BySeed:
    finished = {run.seed: run.summary[run.score_column()] for run in variant.runs}
    return dict.fromkeys(variant.failed_seeds) | finished


def _cells(key: str, estimate: paired.Estimate, is_reference: bool) -> Row:
    """Returns an estimate as three cells. The reference equals itself, so it has no interval."""
    low, high = (None, None) if is_reference else estimate[1:]
    return {key: estimate.value, f"{key}_low": low, f"{key}_high": high}


def _after_rounds(study: Study, variant: Variant) -> Row:
    """Returns the variant's mean number of rounds, if the study's runs differ in length."""
    lengths = {run.summary["rounds"] for each in study.variants for run in each.runs}
    own = _mean(run.summary["rounds"] for run in variant.runs)
    return {"after_rounds": own} if len(lengths) > 1 else {}


def _dropped(variant: Variant) -> collections.Counter:
    tables = (run.clients("valid") for run in variant.runs if run.summary["clients_dropped"])
    return collections.Counter(
        name for table in tables for name in table["id"][table["valid"] == 0]
    )


def means(variant: Variant, keys: Iterable[str]) -> Row:
    """Returns the variant's name, and the means of these values of its summary.json files."""
    found = {key: _mean(run.summary.get(key) for run in variant.runs) for key in keys}
    return {"variant": variant.name} | found


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and not np.isnan(value)]
    return float(np.mean(known)) if known else None
