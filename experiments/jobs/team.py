"""Makes a comparison's tasks, and the workers that its runtime and its share call for."""

import contextlib
import itertools
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from experiments.config.train_flags import Settings
from experiments.jobs.dispatch import Task, Worker
from experiments.jobs.processes import ProcessWorker
from experiments.jobs.sharing import Share
from experiments.jobs.worker import InThisProcess
from experiments.runs import methods, run, thread_pool
from fed_runtime.contexts.ray import entry
from simple_fedavg.training import running

_log = logging.getLogger(__name__)


def tasks(folders: Sequence[str], every: Sequence[Settings], share: Share) -> list[Task]:
    """Returns the runs with their share. Only one that trains alone has a progress bar."""
    made = []
    for folder, own in zip(folders, every):
        bar = own.progress and sys.stderr.isatty() and share.jobs == 1 and not share.on_ray
        own = own.with_values({"threads": share.threads, "progress": bar})
        made.append(
            Task(folder, own, json.dumps(methods.process_key(own)), folder.rpartition("/")[0])
        )
    return made


@contextlib.contextmanager
def workers(
    settings: Settings, share: Share, folder: Path, reuse: run.Reuse, left: int, *, may_fork: bool
) -> Iterator[Sequence[Worker]]:
    """Yields the workers, none of which has a process yet.

    Args:
        settings: Those of any of the runs, for the runtime that all share.
        share: How many train at a time.
        folder: The comparison's.
        reuse: What this process has loaded so far.
        left: How many runs have yet to finish.
        may_fork: Whether even one job gets a process, if this one's threads would round otherwise.
    """
    apart = share.on_ray or share.jobs > 1 or len(share.gpus) > 1
    if not left or not (apart or (may_fork and not thread_pool.fit(settings))):
        with methods.context(settings) if left else contextlib.nullcontext():
            yield [InThisProcess(folder, reuse)]
        return
    share = share._replace(jobs=min(share.jobs, left))
    with running.sigterm_as_exit():
        try:
            if share.on_ray:
                entry.require_ray()
                from experiments.jobs import ray_tasks

                with ray_tasks.workers(settings.ray_address, folder, share) as remote:
                    yield remote
            else:
                gpus = itertools.cycle(share.gpus or [None])
                yield [ProcessWorker(folder, next(gpus)) for _ in range(share.jobs)]
        except (KeyboardInterrupt, SystemExit):
            _log.info("Stopped. The runs so far are saved in %s. The same command resumes.", folder)
            raise
