"""A worker in a process of this machine.

Each has a process and a pipe of its own. In a `ProcessPoolExecutor`, one that died would end the
runs of all the others, and none could be asked to save.
"""

import contextlib
import os
import signal
from concurrent import futures
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import cloudpickle
import numpy as np

from experiments.config.settings import Config
from experiments.jobs import fork_server
from experiments.jobs.dispatch import Ending, Work, WorkerLost
from experiments.jobs.worker import OwnProcess
from fed_core import lifetime
from fed_core.errors import UserError
from simple_fedavg.training import running

SECONDS_TO_SAVE = 120
_SECONDS_TO_EXIT = 5


class ProcessWorker:
    """A `Worker` for the comparison in `folder`. `gpu` is its CUDA_VISIBLE_DEVICES, if not ours."""

    def __init__(self, folder: Path, gpu: str | None) -> None:
        self._folder = folder
        self._environment = {**os.environ, **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})}
        self._waiter = futures.ThreadPoolExecutor(1, "fedlean-job")
        self._process: BaseProcess | None = None
        self._running: list[futures.Future[Ending]] = []

    def start(self, config: Config, work: Work) -> futures.Future[Ending]:
        if self._process is None:
            self._process = self._fork()
        self._running = [self._waiter.submit(self._train, self._process, config, work)]
        return self._running[0]

    def _fork(self) -> BaseProcess:
        context = fork_server.start()
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._folder, self._environment))
        try:
            with theirs, fork_server.without_main_module():
                process.start()
        except (EOFError, OSError) as error:
            raise UserError(f"Cannot start a worker ({error}). Give fewer --jobs, or 1.") from None
        return process

    def _train(self, process: BaseProcess, config: Config, work: Work) -> Ending:
        try:
            # The config may hold a notebook's functions.
            self._pipe.send_bytes(cloudpickle.dumps((config, work)))
            return self._pipe.recv()
        except (EOFError, OSError):
            process.join()
            self._process, status = None, process.exitcode or 0
        if status == -signal.SIGKILL:
            raise WorkerLost("was killed, most likely for lack of memory", out_of_memory=True)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise WorkerLost(f"died ({cause})")

    def stop(self) -> None:
        if process := self._process:
            process.terminate()

    def close(self) -> None:
        if process := self._process:
            try:
                futures.wait(self._running, SECONDS_TO_SAVE)
                process.join(_SECONDS_TO_EXIT)
            finally:  # A second Ctrl-C does not wait.
                process.kill()
                process.join()
        self._waiter.shutdown(wait=False)


def _serve(pipe: Connection, folder: Path, environment: dict[str, str]) -> None:
    """Trains each run that it is sent. It saves and ends if the command does, however that ends."""
    lifetime.end_with_parent(signal.SIGTERM)
    lifetime.outlive_readers()
    fork_server.set_environment(environment)
    np.random.seed()  # Or a plug-in's unseeded draws would be the same in every fork.
    inside = OwnProcess()
    with running.sigterm_as_exit(), contextlib.suppress(EOFError, ConnectionError):
        while True:
            config, work = pipe.recv()
            pipe.send(inside.train(config, work, folder))
