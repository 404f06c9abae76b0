"""Gives a search's runs to the workers, and records the trials as they end."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from experiments.config.settings import Config
from experiments.jobs import dispatch, sharing, team
from experiments.jobs.dispatch import Ending, Task
from experiments.runs import curves
from experiments.runs.run import Run
from experiments.search.space import Family, Space
from experiments.search.trials import Log, Trial
from fed_core.errors import UserError

# Runs that differ only in these share a compiled round.
_NO_NEW_ROUND = [
    "train_clients_per_round",
    "client_epochs_per_round",
    "client_learning_rate",
    "total_rounds",
    "server_learning_rate",
    "server_momentum",
]

_log = logging.getLogger(__name__)


class Runner:
    """Trains trials and whole runs on a team of workers.

    Attributes:
        running: The trials that have started and not ended, by their key.
    """

    def __init__(
        self,
        folder: Path,
        cost: str,
        space: Space,
        log: Log,
        share: sharing.Share,
        team: dispatch.Dispatcher,
    ) -> None:
        self._counts_setup = cost == "total"
        self._folder, self._space, self._log = folder, space, log
        self._share, self._team = share, team
        self.running: dict[str, Trial] = {}

    @property
    def jobs(self) -> int:
        """How many runs train at a time."""
        return self._share.jobs

    def is_new(self, trial: Trial) -> bool:
        """Tells whether no equal trial has started."""
        return trial.key not in {*self.running, *(each.key for each in self._log.trials)}

    def start(self, trial: Trial, watch: curves.Watch) -> None:
        """Queues a trial, if it is new. `ended` trains it."""
        if self.is_new(trial):
            self.running[trial.key] = trial
            task = self._task(trial.key, "trial", trial.family, trial.keywords, trial.seed)
            quiet = task.config.with_values({"progress": False})
            watch = watch._replace(counts_setup=self._counts_setup)
            self._team.add(task._replace(config=quiet, work=functools.partial(_trace, watch)))

    def ended(self) -> Iterator[Trial]:
        """Yields each trial as it ends, until none is left. More may be started meanwhile."""
        for task, ending in self._team:
            trial = dataclasses.replace(
                self.running.pop(task.name),
                rows=ending.result or [],
                seconds=ending.seconds,
                error=ending.text if ending.failed else None,
            )
            self._log.trials.append(trial)
            self._log.save()
            yield trial

    def train(self, runs: Iterable[tuple[str, Family, dict, int]]) -> None:
        """Trains whole runs, each given by its folder, its family, its keywords and its seed."""
        for name, family, keywords, seed in runs:
            self._team.add(self._task(name, name, family, keywords, seed))
        for task, ending in self._team:
            for level, message in ending.log:
                _log.log(level, "%s: %s", task.name, message)
            if ending.failed:
                raise UserError(f"The run in {self._folder / task.name} failed: {ending.text}")

    def _task(self, name: str, folder: str, family: Family, keywords: dict, seed: int) -> Task:
        own = {"random_seed": seed, "output_dir": str(self._folder / folder)}
        config = Config.of(self._space.held(family), keywords, own)
        built_in = {n: value for n, value in keywords.items() if n not in _NO_NEW_ROUND}
        return team.task(name, config, self._share)._replace(round_key=repr([built_in, seed]))


def _trace(watch: curves.Watch, run: Run) -> Ending:
    return Ending("", result=run.curve(watch))
