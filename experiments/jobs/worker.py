"""Trains a comparison's runs one after another, in the command's process or in another."""

import logging
import logging.handlers
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from experiments import cli, train
from experiments.config.train_flags import Settings
from experiments.jobs.dispatch import Outcome
from experiments.runs import methods, run, thread_pool
from fed_core.errors import UserError


class InThisProcess:
    """The command's own process as a worker. It trains on the current runtime, within `start`."""

    def __init__(self, folder: Path, reuse: run.Reuse) -> None:
        self._folder, self._reuse = folder, reuse

    def start(self, settings: Settings) -> Future[Outcome]:
        done: Future[Outcome] = Future()
        done.set_result(_attempt(lambda: run.Run(settings, self._reuse, self._folder)))
        return done

    def stop(self) -> None:
        """The interrupt itself has stopped the run."""

    def close(self) -> None:
        """There is no process to end."""


class OwnProcess:
    """The inside of a worker that has a process to itself, with its runtime and its log."""

    def __init__(self) -> None:
        self._reuse = run.Reuse()
        self._log = logging.handlers.BufferingHandler(sys.maxsize)
        cli.set_up_process(self._log)

    def train(self, settings: Settings, folder: Path) -> Outcome:
        """Trains a run of the comparison in `folder`, on this machine."""
        here = settings.with_values({"runtime": "local"}) if settings.runtime == "ray" else settings

        def prepare() -> run.Run:
            thread_pool.fit(here)
            self._reuse.get("runtime", None, lambda: methods.context(here))
            return run.Run(settings, self._reuse, folder)

        self._log.flush()
        outcome = _attempt(prepare)
        return outcome._replace(log=tuple((r.levelno, r.getMessage()) for r in self._log.buffer))


def _attempt(prepare: Callable[[], run.Run]) -> Outcome:
    began = time.monotonic()
    try:
        outcome = Outcome(train.outcome(prepare().train(for_papers=False)))
    except Exception as error:
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        outcome = Outcome(kind + cli.one_line(error), failed=True)
    return outcome._replace(seconds=time.monotonic() - began)
