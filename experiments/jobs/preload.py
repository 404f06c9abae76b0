"""Importing this readies the fork server. No other process may import it."""

import gc
import importlib
import signal

from fed_core import collector, lifetime

lifetime.end_with_parent(signal.SIGKILL)
with collector.paused():
    for module in ("experiments.jobs.processes", "matplotlib.backends.backend_svg"):
        importlib.import_module(module)
    gc.freeze()  # Or each worker's collector would write to, and so copy, the shared pages.
