import contextlib
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import fed_runtime
from fed_core.imports import tff

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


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
        command = [sys.executable, Path(__file__).with_name("run_user_code.py"), path]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
        return done.stdout

    return run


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
    with fed_runtime.LocalContext() as context:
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
