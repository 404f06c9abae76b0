"""Says what a program is doing, if that takes long enough for its user to wonder."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

FIRST_SECONDS, REPEAT_SECONDS = 3.0, 10.0


@contextlib.contextmanager
def announced(doing: str, shown: bool) -> Iterator[None]:
    """If `shown`, writes a line to stderr once the block has taken 3 s, and then every 10 s."""
    if not shown:
        yield
        return
    began, done = time.monotonic(), threading.Event()

    def watch() -> None:
        wait = FIRST_SECONDS
        while not done.wait(wait):
            with contextlib.suppress(OSError):  # Nobody reads stderr any more.
                tqdm.write(f"{doing} ({time.monotonic() - began:.0f} s so far)...", sys.stderr)
            wait = REPEAT_SECONDS

    watcher = threading.Thread(target=watch, name="fedlean-progress", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
