"""Starts the process that workers are forked from. It imports TensorFlow, but never runs an op.

So a worker starts at once, shares those modules' memory, and inherits none of the runtime's
threads. This module imports nothing heavy, so the server's imports can overlap the command's.
"""

import contextlib
import multiprocessing
import multiprocessing.context
import os
import signal
import sys
import tempfile
import types
from collections.abc import Iterator
from multiprocessing import forkserver, resource_tracker

_LONGEST_FOLDER = 70  # The server's socket lies in it, and a socket's path has under 108 bytes.


def start() -> multiprocessing.context.ForkServerContext:
    """Starts the server unless it runs, and returns its context without waiting for it."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["experiments.jobs.preload"])
    resource_tracker.ensure_running()  # It would unblock the signal below.
    # Ctrl-C is for the command alone, which then stops each worker once.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    # Python 3.11 starts the server with the working directory first on its path, and not with ours.
    environment = os.environ.copy()
    os.environ.update(PYTHONSAFEPATH="1", PYTHONPATH=os.pathsep.join(sys.path))
    usual = tempfile.gettempdir()
    tempfile.tempdir = usual if len(os.fsencode(usual)) <= _LONGEST_FOLDER else "/tmp"
    try:
        forkserver.ensure_running()
    finally:
        tempfile.tempdir = usual
        set_environment(environment)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return context


def start_if_needed(runtime: str, jobs: int | None) -> None:
    """Starts the server if runs will train side by side, so that it imports while we do."""
    if runtime == "local" and min(len(os.sched_getaffinity(0)), jobs or 2) > 1:
        start()


@contextlib.contextmanager
def without_main_module() -> Iterator[None]:
    """Hides the program from a worker that starts in this block, which would run it again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def set_environment(environment: dict[str, str]) -> None:
    """Makes these the process's only environment variables."""
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
