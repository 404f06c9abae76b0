import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments.config.settings import Settings
from experiments.jobs.sharing import Machine, share

GB = 10**9


def settings(**flags):
    return Settings(**flags)


@given(
    machine=st.builds(Machine, st.integers(1, 300), st.integers(GB, 999 * GB)),
    runs=st.integers(1, 400),
    size=st.integers(GB, 50 * GB),
    jobs=st.integers(1, 400),
)
def test_jobs_never_change_the_threads_and_the_default_fits(machine, runs, size, jobs):
    usual = share(machine, settings(), runs, size, None)
    for own in (settings(), settings(runtime="ray")):
        asked = share(machine, own, runs, size, jobs)
        assert (asked.jobs, asked.threads) == (min(jobs, runs), usual.threads)
    assert usual.jobs * usual.threads <= machine.cores
    assert usual.jobs == 1 or usual.jobs * size < machine.memory_bytes


@pytest.mark.parametrize(
    ("flags", "runs", "size", "gpus", "expected"),
    [
        ({}, 100, 1, "", (64, 1)),
        ({}, 18, 1, "", (18, 3)),
        ({}, 100, 20, "", (4, 16)),
        ({"threads": 8}, 100, 1, "", (8, 8)),
        ({}, 100, 1, "0123", (4, 16)),
        ({"devices": "GPU:0,GPU:1"}, 100, 1, "0123", (1, 64)),
        ({"devices": "CPU:0"}, 100, 1, "0123", (64, 1)),
        ({"runtime": "ray"}, 100, 1, "", (1, None)),
        ({"runtime": "native"}, 100, 1, "", (1, None)),
    ],
)
def test_the_default_follows_cores_memory_and_gpus(flags, runs, size, gpus, expected):
    found = share(Machine(64, 100 * GB, tuple(gpus)), settings(**flags), runs, size * GB, None)
    assert (found.jobs, found.threads) == expected
    assert not found.on_ray
