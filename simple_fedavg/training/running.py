"""The two ways that a training loop runs: in the foreground, or on a background thread."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

from fed_core.imports import tff


def in_background(function: Callable[[], Any]) -> futures.Future:
    """Calls `function` on a new thread, in the TFF context of the calling thread."""
    context = tff.framework.get_context_stack().current

    def call() -> Any:
        with tff.framework.get_context_stack().install(context):
            return function()

    pool = futures.ThreadPoolExecutor(1, "fedlean-trainer")
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return future


@contextlib.contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """Lets SIGTERM unwind the stack as Ctrl-C does, unless the program handles it itself."""
    unhandled = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not unhandled or threading.current_thread() is not threading.main_thread():
        yield
        return

    def leave(number: int, _: Any) -> None:
        signal.signal(number, signal.SIG_IGN)  # A second one would cut the saving short.
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
