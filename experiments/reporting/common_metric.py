"""Judges all the runs of a study by one score."""

import dataclasses
from collections.abc import Sequence

from experiments.folders import judging
from experiments.reporting.study import Result, Study
from fed_core.errors import UserError
from fed_core.metrics import METRICS


def choose(study: Study, runs: Sequence[Result], asked: str | None) -> str:
    """Returns `asked`, or else a score that all the runs have. It warns if theirs differ."""
    if len({bool(run.manifest["classes"]) for run in runs}) > 1:
        raise UserError("These runs mix classification and regression; report on them separately.")
    shared = [name for name in METRICS if all(_has(run, name) for run in runs)]
    if asked and asked not in shared:
        raise UserError(
            f"--metric={asked} is not known for all these runs; use {', '.join(shared)}."
        )
    own = list(dict.fromkeys(run.manifest["score"] for run in runs))
    if asked or len(own) == 1:
        return asked or own[0]
    # Where a run was not judged by accuracy, that was for a reason.
    chosen = min(shared, key=lambda name: (name not in own, name == "accuracy"))
    study.warnings.append(
        f"These runs were judged by {' and '.join(own)}, and here all are by {chosen}. "
        f"fedlean-report --metric chooses another."
    )
    return chosen


def _has(run: Result, metric: str) -> bool:
    """Whether a run has this score from round 0 on. One begun by an older release may not."""
    name, logged = f"test_{metric}", not run.summary.get("rounds_not_logged")
    has_start = run.at(name, 0) is not None if logged else True
    return metric in _chances(run) and run.summary.get(name) is not None and has_start


def _chances(run: Result) -> dict[str, float]:
    """Returns a constant prediction's scores. Release 0.1.0 recorded the main one alone."""
    manifest = run.manifest
    return {"auc": 0.5, "r2": 0.0, manifest["score"]: manifest["chance"]} | manifest.get(
        "chances", {}
    )


def judged_by(run: Result, metric: str) -> Result:
    """Returns the run as if it had been started with this `--metric`."""
    if metric == run.manifest["score"]:
        return run
    manifest = run.manifest | {"score": metric, "chance": _chances(run)[metric]}
    summary = run.summary | {"at_chance": judging.at_chance(manifest, run.summary)}
    return dataclasses.replace(run, manifest=manifest, summary=summary)
