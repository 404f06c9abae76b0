import types
from concurrent.futures import Future

import pytest

from experiments.jobs import dispatch
from experiments.jobs.dispatch import Ending, Task, WorkerLost


class Scripted:
    """A worker that notes its calls, and ends each run as `end` does."""

    def __init__(self, end, calls):
        self.end, self.calls, self.names = end, calls, []

    def start(self, settings, work):
        self.names.append(settings.name)
        future = Future()
        try:
            future.set_result(self.end(settings.name))
        except Exception as error:
            future.set_exception(error)
        return future

    def stop(self):
        self.calls.append("stop")

    def close(self):
        self.calls.append("close")


def task(name, seed=0):
    """Names that begin alike share a round within a seed, and take as long."""
    settings = types.SimpleNamespace(name=name, random_seed=seed)
    return Task(name, settings, (name[0], seed), name[0])


def train(tasks, end, count):
    workers = [Scripted(end, []) for _ in range(count)]
    with dispatch.endings(tasks, workers) as endings:
        return {task.name: ending for task, ending in endings}, [w.names for w in workers]


def test_workers_begin_with_different_rounds_and_each_run_trains_once():
    names = ["a1", "a2", "a3", "b1", "b2", "b3"]
    ended, given = train(list(map(task, names)), Ending, 2)
    assert [own[0] for own in given] == ["a1", "b1"]
    assert sorted(sum(given, [])) == sorted(ended) == names


def test_a_later_seed_begins_with_its_longest_runs():
    tasks = [task(f"{name}{seed}", seed) for seed in (0, 1) for name in "acb"]
    _, (order,) = train(tasks, lambda name: Ending("", seconds=ord(name[0])), 1)
    assert order == ["a0", "c0", "b0", "c1", "b1", "a1"]


def test_a_run_that_always_dies_fails_alone_and_lack_of_memory_leaves_fewer_jobs(caplog):
    def end(name):
        if name == "a":
            raise WorkerLost("was killed", out_of_memory=True)
        return Ending("fine")

    ended, given = train(list(map(task, "abcd")), end, 2)
    assert sorted(sum(given, [])) == list("aabcd")
    assert given[0][-1] == "a" and given[0].count("a") == 1  # Its first worker got no more.
    assert [name for name in ended if ended[name].failed] == ["a"]
    assert "Give fewer --jobs" in ended["a"].text and "with 1 at a time" in caplog.text


def test_an_interrupt_stops_every_worker_before_it_waits_for_any():
    calls = []
    workers = [Scripted(Ending, calls) for _ in range(2)]
    with pytest.raises(KeyboardInterrupt), dispatch.endings([task("a")], workers):
        raise KeyboardInterrupt
    assert calls == ["stop", "stop", "close", "close"]
