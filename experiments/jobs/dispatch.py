"""Gives each free worker its next run, and a run whose worker died a second try."""

import contextlib
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from typing import Any, NamedTuple, Protocol

from experiments.config.settings import Config
from experiments.runs import single
from experiments.runs.run import Run

_log = logging.getLogger(__name__)


class Ending(NamedTuple):
    """How a run ended.

    Attributes:
        text: Its scores in a line, or its error.
        failed: Whether that is an error.
        seconds: How long it took.
        log: The level and text of what it logged in another process.
        result: What else its `Work` gives.
    """

    text: str
    failed: bool = False
    seconds: float = 0.0
    log: tuple[tuple[int, str], ...] = ()
    result: Any = None


Work = Callable[[Run], Ending]  # What a worker does with a run that it has prepared.


def train_whole(run: Run) -> Ending:
    """The usual `Work`, which fills the run's folder."""
    return Ending(single.last_line(run.train(for_papers=False)))


class Task(NamedTuple):
    """A run to train.

    Attributes:
        name: No other task has it. For a whole run, it is its folder within the comparison's.
        config: Its options.
        round_key: Equal for the runs that are likely to share a compiled round.
        cost_key: Equal for the runs that should take about as long.
        work: What to do with it.
    """

    name: str
    config: Config
    round_key: Hashable
    cost_key: Hashable
    work: Work = train_whole


class WorkerLost(Exception):
    """The process that trained a run has ended. The message says how."""

    def __init__(self, how: str, *, out_of_memory: bool = False) -> None:
        super().__init__(how)
        self.out_of_memory = out_of_memory


class Worker(Protocol):
    """Trains one run at a time, and replaces its process if that is lost."""

    def start(self, config: Config, work: Work) -> futures.Future[Ending]:
        """Starts a run. The future raises `WorkerLost`, or a `UserError` that no run can pass."""

    def stop(self) -> None:
        """Asks the run in progress to save and end, and returns at once."""

    def close(self) -> None:
        """Waits for that, and ends the worker's process."""


@contextlib.contextmanager
def endings(tasks: Sequence[Task], workers: Sequence[Worker]) -> Iterator["Dispatcher"]:
    """Yields the runs as they end. However the block is left, all workers save and end first."""
    with contextlib.ExitStack() as stack:
        for method in [*(w.close for w in workers), *(w.stop for w in workers)]:  # Last first.
            stack.callback(method)
        yield Dispatcher(tasks, workers)


class Dispatcher:
    """Iterating over it trains the waiting tasks, and yields each with its ending."""

    def __init__(self, tasks: Sequence[Task], workers: Sequence[Worker]) -> None:
        self._queue, self._free = _Queue(tasks), list(workers)

    def add(self, task: Task) -> None:
        """Queues one more task, also while others train."""
        self._queue.waiting.append(task)

    def __iter__(self) -> Iterator[tuple[Task, Ending]]:
        return _train(self._queue, self._free)


def _train(queue: "_Queue", free: list[Worker]) -> Iterator[tuple[Task, Ending]]:
    tried = set()
    running: dict[futures.Future[Ending], tuple[Worker, Task]] = {}
    while queue.waiting or running:
        while queue.waiting and free:
            task = queue.take(worker := free.pop(0))
            running[worker.start(task.config, task.work)] = worker, task
        done = futures.wait(running, return_when=futures.FIRST_COMPLETED).done.pop()
        worker, task = running.pop(done)
        free.append(worker)
        try:
            ending = done.result()
        except WorkerLost as lost:
            if task.name in tried:
                hint = " Give fewer --jobs, or a smaller cohort or model." * lost.out_of_memory
                yield task, Ending(f"Its process {lost}, in a second try too.{hint}", failed=True)
                continue
            tried.add(task.name)
            queue.waiting.append(task)
            fewer = ""
            if lost.out_of_memory and len(free) + len(running) > 1:
                free.pop()
                fewer = f", with {len(free) + len(running)} at a time"
            _log.warning("The process of %s %s. The run will resume%s.", task.name, lost, fewer)
        else:
            queue.seconds[task.cost_key] = ending.seconds
            yield task, ending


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
        """Picks a worker's next run. It prefers one whose process the worker has compiled.

        Next come those whose process no other worker has, and then the current seed's longest.
        """
        own, taken = self._compiled.get(worker), set(self._compiled.values())
        seed = self.waiting[0].config.random_seed

        def rank(place: int) -> tuple:
            task = self.waiting[place]
            shared = task.round_key != own, task.round_key in taken
            seconds = self.seconds.get(task.cost_key, math.inf)
            return *shared, task.config.random_seed != seed, -seconds

        task = self.waiting.pop(min(range(len(self.waiting)), key=rank))
        self._compiled[worker] = task.round_key
        return task
