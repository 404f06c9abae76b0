"""The pool as nodes come and go, on a stand-in for Ray. benchmarks/ray_cluster.py has real ones."""

import types
from unittest import mock

import pytest
import ray

from fed_core.errors import UserError
from fed_runtime.contexts.ray import pool


class FakeRay:
    """Starts actors in the order asked, on `cores`. The next `failures` die before they answer."""

    exceptions = ray.exceptions

    def __init__(self):
        self.cores, self.failures, self.placed = 0, 0, []

    def cluster_resources(self):
        return {"CPU": self.cores}

    def available_resources(self):
        return {"CPU": self.cores - len(self.placed)}

    def remote(self, **needs):
        return lambda worker: types.SimpleNamespace(remote=lambda backend: mock.Mock())

    def wait(self, pings, timeout):
        return (pings[:1], pings[1:]) if len(self.placed) < self.cores else ([], pings)

    def get(self, ping):
        if self.failures:
            self.failures -= 1
            raise ray.exceptions.ActorDiedError()
        self.placed.append(ping)

    def kill(self, actor):
        pass


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(pool, "ray", fake := FakeRay())
    return fake


def at_work(workers):
    workers.use_new_nodes()
    return len({workers.member(shard) for shard in range(workers.size)})


@pytest.mark.parametrize(("asked", "sizes"), [(None, [1, 4, 4]), (3, [3, 3, 3])])
def test_late_nodes_are_used_and_only_an_unset_size_follows_them(cluster, asked, sizes):
    cluster.cores = 1
    workers = pool.Pool(asked, False, None)
    assert (at_work(workers), workers.size) == (1, sizes[0])
    cluster.cores = 4
    assert (at_work(workers), workers.size) == (sizes[1], sizes[1])
    cluster.cores = 2
    workers.use_new_nodes()
    assert workers.size == sizes[2]


def test_a_worker_that_is_lost_as_it_starts_gets_one_more_try(cluster):
    cluster.cores, cluster.failures = 1, 2
    with pytest.raises(UserError, match="did not start"):
        pool.Pool(None, False, None)
    cluster.failures = 1
    assert at_work(pool.Pool(None, False, None)) == 1


def test_a_worker_that_was_given_up_is_asked_for_again_only_when_a_node_joins(cluster):
    cluster.cores = 1
    workers = pool.Pool(None, False, None)
    cluster.cores, cluster.failures = 2, 2
    assert [at_work(workers), at_work(workers)] == [1, 1]
    cluster.cores = 3
    assert at_work(workers) == 3
