"""The worker's life, the choice of devices, and the tables that it is sent."""

import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import numpy as np
import psutil
import pytest

import fed_runtime
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_runtime.backends.xla import environment
from fed_xla import process, records, tables

ROOT = Path(__file__).parents[3]
BATCHES = tff.SequenceType(tff.TensorType(np.float32, [None]))
DATA = [fed_runtime.batched(np.arange(n, dtype="f"), 2) for n in (3, 5, 4)]


@tff.federated_computation(tff.FederatedType(BATCHES, tff.CLIENTS))
def total(data):
    add = lambda batches: batches.reduce(0.0, lambda so_far, x: so_far + tf.reduce_sum(x))
    return tff.federated_sum(tff.federated_map(tff.tensorflow.computation(add, BATCHES), data))


def test_the_worker_is_apart_and_its_death_is_an_error_that_passes(monkeypatch):
    with fed_runtime.set_local_context("XLA_CPU:0") as context:
        (device,) = context.xla_devices
        assert total(DATA) == 19 and device.busy_steps == 7
        worker = psutil.Process(device.worker.process.pid)
        assert not worker.net_connections("all")
        assert not any("tensorflow" in each.path for each in worker.memory_maps())
        worker.kill()
        with pytest.raises(
            UserError, match="XLA_CPU:0 failed: it was ended by signal 9. Run again"
        ):
            total(DATA)
        assert total(DATA) == 19

        def call(header, *args, call=device.worker.call):  # XLA's own error, for a vast buffer.
            return call({"request": "start", "tf32": True, "cache_bytes": 1 << 33})

        limit = psutil.Process(device.worker.process.pid)
        limit.rlimit(psutil.RLIMIT_AS, (limit.memory_info().vms + (1 << 30),) * 2)
        monkeypatch.setattr(device.worker, "call", call)
        with pytest.raises(UserError, match="XLA_CPU:0 is out of memory"):
            total(DATA)
        assert total(DATA) == 19
        last = device.worker.process
    assert last.poll() is not None


def test_the_worker_ends_with_a_python_that_is_killed():
    script = """if True:
        import os, time
        from fed_xla import process
        worker = process.Worker(None, tf32=True, cache_bytes=4)
        if not (child := os.fork()):  # It keeps the pipes open.
            time.sleep(60)
        print(worker.process.pid, child, flush=True)
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=ROOT) as host:
        worker, child = (psutil.Process(int(pid)) for pid in host.stdout.readline().split())
        host.send_signal(signal.SIGKILL)
        alive = psutil.wait_procs([worker], timeout=5)[1]
        child.kill()
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]


def test_every_gpu_is_used_unasked(gpu_stand_in, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)  # The stand-in's PYTHONPATH, for this process.
    for name, value in {**gpu_stand_in, "CUDA_VISIBLE_DEVICES": "GPU-bb,0,7,1"}.items():
        monkeypatch.setenv(name, value)
    with fed_runtime.set_local_context(tf32=False) as context:
        assert context.devices == ["GPU:0", "GPU:1"] and "float32 products" in context.describe()
        assert total(DATA) == 19 and all(device.busy_steps for device in context.xla_devices)
        workers = [psutil.Process(device.worker.process.pid) for device in context.xla_devices]
        assert [worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in workers] == ["GPU-bb", "0"]
    with pytest.raises(UserError, match="some of CPU:0, GPU:0, GPU:1, XLA_CPU:0; found 'GPU:2'"):
        fed_runtime.LocalContext("GPU:2")
    with pytest.raises(UserError, match="mix CPU with others"):
        fed_runtime.LocalContext("GPU:0,CPU:0")


def test_a_gpu_without_cuda_libraries_gets_one_line(gpu_stand_in, monkeypatch, caplog):
    for name, value in gpu_stand_in.items():
        monkeypatch.setenv(name, value)
    for major in (12, 13):
        monkeypatch.setitem(sys.modules, f"jax_cuda{major}_plugin", None)
    monkeypatch.setattr(sys.modules["logging"].getLogger("fed_runtime"), "propagate", True)
    assert fed_runtime.LocalContext().devices == ["CPU:0"]
    assert [environment.INSTALL_HINT in line for line in set(caplog.messages)] == [True]
    with pytest.raises(UserError, match=r"GPU:0 needs JAX's CUDA libraries. Install .*\[gpu\]"):
        fed_runtime.LocalContext("GPU:0")


def test_a_worker_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(process.WorkerError, match="it ended with status 1"):
        process.Worker(None, tf32=True)


def test_a_device_that_cannot_convolve_is_named_at_the_start(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import jax\n"
        "def unsupported(*_):\n"
        "    raise jax.errors.JaxRuntimeError('CUDNN_STATUS_ARCH_MISMATCH\\nin cuda_dnn.cc')\n"
        "jax.lax.conv = unsupported\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError) as caught:
        fed_runtime.LocalContext("XLA_CPU:0")
    assert str(caught.value) == (
        "The XLA worker of XLA_CPU:0 did not start: RuntimeError: cpu cannot run a convolution: "
        "CUDNN_STATUS_ARCH_MISMATCH. Compare what nvidia-smi shows with the oldest card and driver "
        "in docs/runtimes.md."
    )


@hypothesis.given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 8))
def test_a_table_has_each_client_s_batches_in_order_and_one_at_a_time(batches, lanes):
    batches, slots = np.array(batches), len(batches)
    numbers = np.arange(batches.sum())
    table = tables.build(batches, numbers + 1, numbers[:, np.newaxis], lanes, slots)
    assert len(table) == max(batches.max(), -(-batches.sum() // lanes))
    for client, end in enumerate(np.cumsum(batches)):
        steps, _ = where = np.nonzero(table[:, :, tables.WRITE] == client)
        assert table[where][:, tables.ROWS].tolist() == list(range(end - batches[client], end))
        assert len(set(steps)) == len(steps) and (table[where][:, tables.READ] == client).all()
    assert (table[:, :, tables.COUNT] == table[:, :, tables.ROWS] + 1).all()


TYPES = st.sampled_from(["bool", "uint8", "float16", "float32", "int64"])


@hypothesis.given(st.lists(st.tuples(TYPES, st.lists(st.integers(0, 3), max_size=2)), max_size=5))
def test_records_give_back_their_tensors(specs):
    layout, rng = records.Layout(specs), np.random.default_rng(0)
    tensors = [rng.integers(0, 99, (3, *shape)).astype(dtype) for dtype, shape in specs]
    words = np.zeros(3 * layout.words, np.uint32)
    records.Records(layout, 3, [[tensor[:1], tensor[1:]] for tensor in tensors]).write(words)
    for view, tensor in zip(layout.views(words.reshape(3, layout.words)), tensors, strict=True):
        np.testing.assert_array_equal(view, tensor, strict=True)
