import contextlib
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import fed_runtime
from fed_core.imports import tff

# isort: split
from tensorflow.python.util import tf_stack

RUN_USER_CODE = [sys.executable, Path(__file__).with_name("run_user_code.py")]
# The slowest files come first, and the quickest last, so that the workers end together.
FIRST = ["test_docs.py", "fed_runtime", "experiments"]
LAST = ["block_replay", "fed_core", "fed_data"]

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tests give the same results on a machine with a GPU.
gc.freeze()  # TensorFlow's modules, which the collector need not go over.
gc.set_threshold(50_000)  # As in the binaries.
# Each op records the stack that made it, which under pytest is deep. No test reads those.
tf_stack.extract_stack = lambda stacklevel=1, stack=tf_stack.extract_stack(): stack  # noqa: B008
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    order = [*FIRST, None, *LAST]

    def place(item):
        part = item.nodeid.removeprefix("tests/").replace("::", "/").split("/")[0]
        return order.index(part if part in order else None)

    items.sort(key=place)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_if_skipped_in_ci((yield))


def failed_if_skipped_in_ci(report):
    """CI has all that the tests need, so a skip there is a check that was lost."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure. {report.longrepr[-1]}"
    return report


@pytest.fixture
def run_as_user(tmp_path):
    """Runs a script or a page in a new process and an empty folder, and returns what it prints."""

    def run(path):
        command = [*RUN_USER_CODE, path]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture(scope="module")
def run_in_fork(tmp_path_factory):
    """Like `run_as_user`, in a fork of a process that has imported TensorFlow, but not TFF."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def run(path):
        outputs = tmp_path_factory.mktemp("outputs")
        stdout, stderr = outputs / "stdout", outputs / "stderr"
        request = path, tmp_path_factory.mktemp("user"), stdout, stderr
        print(json.dumps(request, default=str), file=parent.stdin, flush=True)
        status, errors = int(parent.stdout.readline()), stderr.read_text()
        assert status == 0 and "Traceback" not in errors, errors[-3000:]
        return stdout.read_text()

    with subprocess.Popen(RUN_USER_CODE, **pipes) as parent:
        yield run


@pytest.fixture(scope="session")
def native_context():
    try:
        context = fed_runtime.NativeContext()
    except fed_runtime.UnconfinedWorkerError as error:
        pytest.skip(str(error))
    yield context
    context.close()


@pytest.fixture(scope="session", autouse=True)
def local_context():
    with fed_runtime.LocalContext("CPU:0") as context:
        yield context


@pytest.fixture
def on_native(native_context):
    """`with on_native():` runs a block on TFF's own executor; all else runs on the local one."""
    return lambda: tff.framework.get_context_stack().install(native_context)


@pytest.fixture(params=["local", "native"])
def on_each_runtime(request):
    """Like `on_native`, after a run on the local runtime that needs no network namespace."""
    native = request.param == "native"
    return request.getfixturevalue("on_native") if native else contextlib.nullcontext


@pytest.fixture(scope="session")
def xla():
    context = fed_runtime.LocalContext("XLA_CPU:0")
    yield context
    context.close()


@pytest.fixture
def on_xla(xla):
    """`with on_xla():` runs a block on the XLA back end; all else runs on the CPU's."""
    return lambda: tff.framework.get_context_stack().install(xla)


@pytest.fixture
def gpu_stand_in(tmp_path):
    """Environment variables under which there seem to be two GPUs; their workers use the CPU."""
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'GPU 0: A (UUID: GPU-aa)'; echo 'GPU 1: B (UUID: GPU-bb)'\n")
    tool.chmod(0o755)
    (tmp_path / "jax_cuda12_plugin.py").touch()
    (tmp_path / "sitecustomize.py").write_text("import os\nos.environ['JAX_PLATFORMS'] = 'cpu'\n")
    return {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
