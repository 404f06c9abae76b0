"""Starts the worker. It imports JAX and NumPy, and never TensorFlow."""

import os
import sys
import threading
import time


def _end_with(parent: int) -> None:
    """Exits when the parent does. The pipe stays open if it has forked, so its id is polled."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def main() -> None:
    """Takes the parent's process id, and the channel's three file descriptors."""
    parent, *descriptors = map(int, sys.argv[1:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    from fed_xla import channel, server

    server.serve(channel.Channel(*descriptors))
    os._exit(0)


if __name__ == "__main__":
    main()
