"""Trains a comparison's runs one after another, in the command's process or in another."""

import gc
import logging.handlers
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from experiments import messages
from experiments.config.settings import Config
from experiments.fingerprints import Cache
from experiments.jobs.dispatch import Ending, Work
from experiments.runs import runtimes
from experiments.runs.run import Run
from fed_core.errors import UserError


class InThisProcess:
    """The command's own process as a worker. It trains on the current runtime, within `start`."""

    def __init__(self, folder: Path, cache: Cache) -> None:
        self._folder, self._cache = folder, cache

    def start(self, config: Config, work: Work) -> Future[Ending]:
        done: Future[Ending] = Future()
        done.set_result(_attempt(lambda: Run(config, self._cache, self._folder), work))
        return done

    def stop(self) -> None:
        """The interrupt itself has stopped the run."""

    def close(self) -> None:
        """There is no process to end."""


class OwnProcess:
    """The inside of a worker that has a process to itself, with its runtime and its log."""

    def __init__(self) -> None:
        self._cache = Cache()
        self._context: object = None
        gc.set_threshold(50_000)  # Tracing makes millions of objects that stay.

    def train(self, config: Config, work: Work, folder: Path) -> Ending:
        """Trains a run of the comparison in `folder`, on this machine."""
        here = config.with_values({"runtime": "local"}) if config.runtime == "ray" else config

        def prepare() -> Run:
            runtimes.fit_thread_pool(here)
            self._context = self._context or runtimes.context(here)
            return Run(config, self._cache, folder)

        with messages.logged_to(log := logging.handlers.BufferingHandler(sys.maxsize)):
            ending = _attempt(prepare, work)
        return ending._replace(log=tuple((r.levelno, r.getMessage()) for r in log.buffer))


def _attempt(prepare: Callable[[], Run], work: Work) -> Ending:
    began = time.monotonic()
    try:
        ending = work(prepare())
    except Exception as error:
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        ending = Ending(kind + messages.one_line(error), failed=True)
    return ending._replace(seconds=time.monotonic() - began)
