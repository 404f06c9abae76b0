"""What ends a process, and what must not: the end of its parent, and a closed pipe."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def end_with_parent(number: signal.Signals) -> None:
    """Has Linux send this process the signal when the thread that started it ends."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, number)


def outlive_readers() -> None:
    """From now on, what is printed to a pipe that has no reader, as after `| head`, is dropped."""
    for name in ("stdout", "stderr"):
        # Python has None for a stream that the shell has closed, as with `>&-`.
        stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
        setattr(sys, name, _Output(stream))


class _Output:
    """A text stream that turns to /dev/null once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., Any], *args: str) -> None:
        try:
            method(*args)
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
