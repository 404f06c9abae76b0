import os
import subprocess
import sys

import numpy as np
import psutil
import pytest

import fed_runtime
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_runtime.contexts import native

pytestmark = pytest.mark.usefixtures("native_context")


def workers(pid):
    return [p for p in psutil.Process(pid).children(recursive=True) if p.name() == "worker_binary"]


def test_the_worker_is_off_the_network_and_ends_with_a_killed_python():
    script = "import fed_runtime; fed_runtime.set_native_context(); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as python:
        python.stdout.readline()
        (worker,) = workers(python.pid)
        network = lambda pid: os.readlink(f"/proc/{pid}/ns/net")
        assert network(worker.pid) != network(python.pid)
        python.kill()
        assert not psutil.wait_procs([worker], timeout=30)[1]


def test_a_worker_that_does_not_start_is_an_error(monkeypatch):
    monkeypatch.setattr(native, "_WORKER_BINARY", "false")
    with pytest.raises(UserError, match="did not start: it exited with status 1"):
        fed_runtime.NativeContext()


def test_a_worker_that_dies_is_an_error():
    total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    others = workers(os.getpid())
    with fed_runtime.set_native_context():
        assert total([1, 2]) == 3
        (worker,) = set(workers(os.getpid())) - set(others)
        worker.kill()
        with pytest.raises(RuntimeError, match="worker has ended"):
            total([1, 2])
