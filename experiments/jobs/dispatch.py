"""Gives each free worker its next run, and a run whose worker died a second try."""

import contextlib
import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

from experiments.config.train_flags import Settings
from experiments.jobs.worker import Outcome, Worker, WorkerLost

_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """A run to train.

    Attributes:
        name: Its folder, within the comparison's.
        settings: Its settings.
        round_key: Equal for the runs that share a compiled round.
        cost_key: Equal for the runs that should take about as long.
    """

    name: str
    settings: Settings
    round_key: Hashable
    cost_key: Hashable


@contextlib.contextmanager
def outcomes(
    tasks: Sequence[Task], workers: Sequence[Worker]
) -> Iterator[Iterator[tuple[Task, Outcome]]]:
    """Yields the runs as they end. However the block is left, all workers save and end first."""
    with contextlib.ExitStack() as stack:
        for method in [*(w.close for w in workers), *(w.stop for w in workers)]:  # Last first.
            stack.callback(method)
        yield _train(tasks, workers)


def _train(tasks: Sequence[Task], workers: Sequence[Worker]) -> Iterator[tuple[Task, Outcome]]:
    queue, free, tried = _Queue(tasks), list(workers), set()
    running: dict[futures.Future[Outcome], tuple[Worker, Task]] = {}
    while queue.waiting or running:
        while queue.waiting and free:
            task = queue.take(worker := free.pop(0))
            running[worker.start(task.settings)] = worker, task
        done = futures.wait(running, return_when=futures.FIRST_COMPLETED).done.pop()
        worker, task = running.pop(done)
        free.append(worker)
        try:
            outcome = done.result()
        except WorkerLost as lost:
            if task.name in tried:
                hint = " Give fewer --jobs, or a smaller cohort or model." * lost.out_of_memory
                yield task, Outcome(f"Its process {lost}, in a second try too.{hint}", failed=True)
                continue
            tried.add(task.name)
            queue.waiting.append(task)
            fewer = ""
            if lost.out_of_memory and len(free) + len(running) > 1:
                free.pop()
                fewer = f", with {len(free) + len(running)} at a time"
            _log.warning("The process of %s %s. The run will resume%s.", task.name, lost, fewer)
        else:
            queue.seconds[task.cost_key] = outcome.seconds
            yield task, outcome


class _Queue:
    """Chooses so that little is read or compiled twice, and the workers end together.

    Attributes:
        waiting: The runs that have yet to start, in the plan's order, which is by seed.
        seconds: How long the latest run of each `cost_key` took.
    """

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.waiting = list(tasks)
        self.seconds: dict[Hashable, float] = {}
        self._compiled: dict[Worker, Hashable] = {}

    def take(self, worker: Worker) -> Task:
        """Prefers the worker's own round, then one that no other has; then the seed's longest."""
        own, taken = self._compiled.get(worker), set(self._compiled.values())
        seed = self.waiting[0].settings.random_seed

        def rank(place: int) -> tuple:
            task = self.waiting[place]
            shared = task.round_key != own, task.round_key in taken
            seconds = self.seconds.get(task.cost_key, math.inf)
            return *shared, task.settings.random_seed != seed, -seconds

        task = self.waiting.pop(min(range(len(self.waiting)), key=rank))
        self._compiled[worker] = task.round_key
        return task
