"""Makes a `tf.function` run as plain Python while this thread traces the code around it.

Traced apart, such a function would be cached with the tensors that stood for the weights in one
trace, and two calls of it would share their random draws. TensorFlow's own switch is for all
threads.
"""

import contextlib
import threading
from collections.abc import Iterator

from fed_core.compat import private

_SWITCHING = threading.RLock()


class _OnInThisThread:
    def __init__(self, elsewhere: object) -> None:
        self._thread, self._elsewhere = threading.get_ident(), elsewhere

    def __bool__(self) -> bool:
        return threading.get_ident() == self._thread or bool(self._elsewhere)


@contextlib.contextmanager
def nested_functions() -> Iterator[None]:
    """Within the block, this thread inlines each `tf.function` that it calls."""
    switch = private.eager_function_run
    with _SWITCHING:
        before = switch.RUN_FUNCTIONS_EAGERLY
        switch.RUN_FUNCTIONS_EAGERLY = ours = _OnInThisThread(before)
        try:
            yield
        finally:
            if switch.RUN_FUNCTIONS_EAGERLY is ours:  # Or another thread has set it meanwhile.
                switch.RUN_FUNCTIONS_EAGERLY = before
