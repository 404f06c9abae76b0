"""Keeps Python's garbage collector from repeatedly scanning TensorFlow's many objects."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Disables the garbage collector, for a block that makes many objects and little garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Like `paused`, and then moves all objects to the oldest generation. It suits imports."""
    with paused():
        yield
        if not gc.get_freeze_count():  # Do not unfreeze what the user's program has frozen.
            gc.freeze()
            gc.unfreeze()
