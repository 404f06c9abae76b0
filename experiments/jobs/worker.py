"""What trains a comparison's runs one after another, wherever it lives, and how a run ends."""

import logging
import logging.handlers
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, Protocol

from experiments import cli, train
from experiments.config.train_flags import Settings
from experiments.runs import methods, run
from fed_core.errors import UserError


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        text: Its scores in a line, or its error.
        failed: Whether that is an error.
        seconds: How long it took.
        log: The level and text of what it logged in another process.
    """

    text: str
    failed: bool = False
    seconds: float = 0.0
    log: tuple[tuple[int, str], ...] = ()


class WorkerLost(Exception):
    """The process that trained a run has ended. The message says how."""

    def __init__(self, how: str, *, out_of_memory: bool = False) -> None:
        super().__init__(how)
        self.out_of_memory = out_of_memory


class Worker(Protocol):
    """Trains one run at a time, and replaces its process if that is lost."""

    def start(self, settings: Settings) -> Future[Outcome]:
        """Starts a run. The future raises `WorkerLost`, or a `UserError` that no run can pass."""

    def stop(self) -> None:
        """Asks the run in progress to save and end, and returns at once."""

    def close(self) -> None:
        """Waits for that, and ends the worker's process."""


class InThisProcess:
    """The worker of `--jobs=1`, which trains on the current runtime before `start` returns."""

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
