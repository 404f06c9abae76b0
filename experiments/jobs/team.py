"""Makes a comparison's tasks, and the workers that its runtime and its share call for."""

import contextlib
import itertools
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments.config.settings import Config
from experiments.fingerprints import Cache
from experiments.jobs.dispatch import Task, Worker
from experiments.jobs.processes import ProcessWorker
from experiments.jobs.sharing import Share
from experiments.jobs.worker import InThisProcess
from experiments.runs import runtimes
from fed_runtime.contexts.ray import entry
from simple_fedavg.training import running

_log = logging.getLogger(__name__)


def task(folder: str, config: Config, share: Share) -> Task:
    """Returns a run with its share. Only one that trains alone has a progress bar."""
    bar = config.progress and sys.stderr.isatty() and share.jobs == 1 and not share.on_ray
    config = config.with_values({"threads": share.threads, "progress": bar})
    at_any_rate = re.sub("/client_learning_rate=[^/]*", "", folder)
    return Task(folder, config, at_any_rate, folder.rpartition("/")[0])


@contextlib.contextmanager
def workers(
    config: Config, share: Share, folder: Path, cache: Cache, left: int
) -> Iterator[Sequence[Worker]]:
    """Yields the workers, none of which has a process yet.

    Args:
        config: Those of any of the runs, for the runtime that all share.
        share: How many train at a time.
        folder: The comparison's.
        cache: What this process has loaded so far.
        left: How many runs have yet to finish.
    """
    apart = share.on_ray or share.jobs > 1 or len(share.gpus) > 1
    # Even a single job gets a process, if this one's threads would round otherwise.
    if not left or (not apart and runtimes.fit_thread_pool(config)):
        with runtimes.context(config) if left else contextlib.nullcontext():
            yield [InThisProcess(folder, cache)]
        return
    share = share._replace(jobs=min(share.jobs, left))
    with running.sigterm_as_exit():
        try:
            if share.on_ray:
                entry.require_ray()
                from experiments.jobs import ray_tasks

                with ray_tasks.workers(config.ray_address, folder, share) as remote:
                    yield remote
            else:
                gpus = itertools.cycle(share.gpus or [None])
                yield [ProcessWorker(folder, next(gpus)) for _ in range(share.jobs)]
        except (KeyboardInterrupt, SystemExit):
            _log.info("Stopped. The runs so far are saved in %s. The same command resumes.", folder)
            raise
