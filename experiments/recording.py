"""A `Trainer` for any process that writes a run folder, which `fedlean-report` reads."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import simple_fedavg
from experiments.config.settings import OPTIONS
from experiments.folders import history, judging, private_files, run_folder
from experiments.runs import logs, outputs
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_core.metrics import METRICS
from fed_data import FederatedData
from simple_fedavg.training.round_runner import Clients

__all__ = ["recorded_trainer"]


def recorded_trainer(
    folder: str | os.PathLike,
    data: FederatedData,
    process: tff.templates.IterativeProcess,
    cohort: Callable[[int], Clients] | Clients,
    total_rounds: int,
    *,
    evaluate: Callable[[Any], Mapping[str, Any]],
    name: str,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    metric: str | None = None,
    rounds_per_eval: int = 10,
    sinks: Sequence[Callable[[simple_fedavg.Record], None]] = (),
    **more: Any,
) -> simple_fedavg.Trainer:
    """Returns a `Trainer` that logs to `folder`, and resumes from it.

    Args:
        folder: New, empty, or that of this same run.
        data: The data whose clients train, and whose test rows `evaluate` scores.
        name: The method's name in a report.
        settings: Whatever else tells this run from others of its name, besides the seed.
        seed: The seed that the data and the process were given. It is only recorded.
        metric: The score to judge by; by default, the one that `fedlean-train` would choose.
        process, cohort, total_rounds, evaluate, rounds_per_eval, sinks, more: As for `Trainer`.
    """
    if not isinstance(data, FederatedData):
        raise UserError(f"data must be what fed_data.load returns, not a {type(data).__name__}.")
    if not (isinstance(name, str) and name.strip()):
        raise UserError(f"name must be the text that a report shows for this run, not {name!r}.")
    if fixed := min(more.keys() & {"checkpoints", "reduce_metrics"}, default=""):
        raise UserError(f"The run folder decides {fixed}: leave it out, or use a plain Trainer.")
    metric = metric or judging.default_metric(data)
    if metric not in METRICS:
        raise UserError(f"metric must be one of {', '.join(METRICS)}, not {metric!r}.")
    judging.check_metric(metric, data)
    path = Path(folder).expanduser()
    flags = dict.fromkeys(OPTIONS) | {
        "name": name,
        "option": sorted(f"{key}={value}" for key, value in (settings or {}).items()) or None,
        "random_seed": check_whole("seed", seed, 0),
        "metric": metric,
        "total_rounds": check_whole("total_rounds", total_rounds, 1),
        "rounds_per_eval": check_whole("rounds_per_eval", rounds_per_eval, 1),
        "output_dir": str(path),
    }
    if account := more.get("privacy"):
        flags |= {"dp": account.unit, "epsilon": account.budget, "delta": account.delta}
        flags |= {"noise_multiplier": account.noise_multiplier}
    manifest: dict[str, Any] = private_files.notice(flags)
    manifest |= {"flags": flags, "defaulted": [], "derived": [], "digests": {"data": data.digest}}
    manifest |= outputs.describe(data, metric, judging.chances(data))
    run = run_folder.RunFolder(manifest | {"blocks": []})
    checkpoints = simple_fedavg.Checkpoints(path / "checkpoints")
    claim = _Claim(run, checkpoints, account.row(total_rounds) if account else {})
    own = [claim, *logs.sinks(run)]
    more.setdefault("client_setup_bytes", data.setup_bytes)
    claim.trainer = trainer = simple_fedavg.Trainer(
        process,
        cohort,
        total_rounds,
        evaluate=evaluate,
        rounds_per_eval=rounds_per_eval,
        sinks=[*own, *sinks],
        checkpoints=checkpoints,
        metric=metric,
        **more,
    )
    if not (path / run_folder.RUN).exists():
        with run.claimed(None):  # The checkpoints would otherwise make it someone else's folder.
            pass
    return trainer


class _Claim(simple_fedavg.Sink):
    """Locks the run folder while the trainer runs, and writes summary.json at the end."""

    trainer: simple_fedavg.Trainer

    def __init__(
        self,
        run: run_folder.RunFolder,
        checkpoints: simple_fedavg.Checkpoints,
        guarantee: dict[str, Any],
    ) -> None:
        self._run, self._checkpoints, self._guarantee = run, checkpoints, guarantee
        self._held = contextlib.ExitStack()

    def open(self, first_round: int) -> None:
        self._held.enter_context(self._run.claimed(None))

    def __call__(self, record: simple_fedavg.Record) -> None:
        score = f"test_{self._run.manifest['score']}"
        if record.row["round"] == 0 and score not in record.row:
            found = ", ".join(key for key in record.row if key != "round") or "nothing"
            raise UserError(
                f"evaluate must return {score}, and gave {found}. Add that metric to the "
                f"evaluation, or give another metric= and a new folder."
            )

    def close(self) -> None:
        """Writes the summary if the run is complete: if its last round has a checkpoint."""
        with self._held:
            run, rounds = self._run, self._run.manifest["flags"]["total_rounds"]
            rounds = self.trainer.round if self.trainer.stopped_early else rounds
            if rounds in self._checkpoints.rounds():
                last = history.to_the_end(run.path, run.manifest, rounds).loc[rounds]
                scores = last.filter(regex="^(test|personal|validation|mean_client|worst_client)_")
                ending = outputs.ending(self.trainer) | {"rounds": rounds}
                outputs.summarize(run, self._guarantee | scores.to_dict(), ending)
