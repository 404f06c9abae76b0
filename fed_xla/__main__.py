"""Starts the worker, in an environment where this package is not installed."""

import importlib.util
import os
import sys
import threading
import time
from pathlib import Path


def _end_with(parent: int) -> None:
    """Exits when the parent does. The pipe stays open if it has forked, so its id is polled."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def main() -> None:
    """Takes the parent's process id, and the channel's three file descriptors."""
    parent, *descriptors = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    # The folder above may hold the host's NumPy, so it must stay off the path.
    spec = importlib.util.spec_from_file_location(
        "fed_xla", Path(__file__).with_name("__init__.py")
    )
    assert spec is not None
    sys.modules["fed_xla"] = importlib.util.module_from_spec(spec)
    from fed_xla import channel, server

    server.serve(channel.Channel(*descriptors))
    os._exit(0)


if __name__ == "__main__":
    main()
