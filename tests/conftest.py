import hypothesis
import pytest

import fed_runtime
from fed_core.imports import tff

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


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
