"""Makes the local runtime the context of every thread in which the user has chosen none.

TFF's own default, in the thread that imports it, starts a worker that listens on every interface
and runs any graph that it is sent. In other threads TFF has no default, and raises an error.
"""

import atexit
import gc
import inspect
import threading
from typing import Any

import tensorflow_federated as tff
from tensorflow_federated.python.core.backends.native.compiler import (
    desugar_and_transform_to_native,
)

_STOCK_OPTIONS = {
    "default_num_clients": 0,
    "max_concurrent_computation_calls": -1,
    "stream_structs": False,
}


class DefaultContext(tff.framework.SyncContext):
    """The local runtime. It starts on first use, so TensorFlow can be configured until then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._local: Any = None

    def _runtime(self) -> Any:
        with self._lock:
            if self._local is None:
                import fed_runtime  # It imports this package, so it cannot be imported earlier.

                self._local = fed_runtime.LocalContext()
            return self._local

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        """Runs a computation."""
        return self._runtime().invoke(comp, arg)

    def describe(self) -> str:
        """Says what the context runs on."""
        return self._runtime().describe()


def install() -> None:
    """Patches TFF's context stack, so that each thread's default is replaced when it is first read.

    The stack is a `threading.local`: a thread's default can be reached only from that thread.
    """
    stack, default = tff.framework.get_context_stack(), DefaultContext()
    kind = type(stack)
    get_current, set_default = kind.current.fget, kind.set_default_context
    # A `threading.local` keeps its constructor's arguments, to call it again in each new thread.
    (no_context,) = next(each for each in gc.get_referents(stack) if isinstance(each, tuple))

    def settle(self: Any) -> None:
        if not vars(self).get("default_is_settled"):
            self.default_is_settled = True
            found = self._stack[0]
            if found is no_context or _release_if_stock(found):
                set_default(self, default)

    def current(self: Any) -> Any:
        settle(self)
        return get_current(self)

    def set_default_context(self: Any, ctx: Any) -> None:
        settle(self)
        set_default(self, ctx)

    kind.current, kind.set_default_context = property(current), set_default_context
    settle(stack)


def _release_if_stock(context: Any) -> bool:
    """Tells whether `context` is TFF's own default, and if so ends any worker that it has.

    `set_sync_local_cpp_execution_context()` with no arguments is the very call that TFF's import
    makes, so a user's call of it, before ours is imported, cannot be told from that.
    """
    try:
        options = inspect.getclosurevars(context.executor_factory._executor_stack_fn).nonlocals
        manager = options["service_manager"]
    except (AttributeError, KeyError, TypeError):  # It is not on TFF's local worker.
        return False
    start = inspect.getclosurevars(manager.get_stub).nonlocals["start_process"]
    options = {**options, **inspect.getclosurevars(start).nonlocals}
    if (
        type(context) is tff.framework.SyncExecutionContext
        and _STOCK_OPTIONS.items() <= options.items()
        and (pipeline := context._async_context._compiler_pipeline)
        and pipeline._compiler_fn is desugar_and_transform_to_native
    ):
        _end_worker(manager)
        return True
    atexit.register(_end_worker, manager)
    return False


def _end_worker(manager: Any) -> None:
    """Ends TFF's worker. TFF's own destructor runs too late at exit, and prints a traceback."""
    type(manager).__del__ = lambda self: None
    if manager._process is not None:
        manager._process.kill()
        manager._process.wait()
    manager._process = manager._stub = None
