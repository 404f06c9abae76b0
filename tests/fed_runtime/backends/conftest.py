import pytest

import fed_runtime
from fed_core.imports import tff


@pytest.fixture(scope="session")
def xla():
    with fed_runtime.LocalContext("XLA_CPU:0") as context:
        tff.framework.set_default_context(context._replaced)
        yield context


@pytest.fixture
def on_xla(xla):
    """`with on_xla():` runs a block on the XLA back end; all else runs on the CPU's."""
    return lambda: tff.framework.get_context_stack().install(xla)
