"""A comparison, from its plan to its report."""

import os
from collections.abc import Callable
from pathlib import Path

from experiments.comparisons.plan import Comparison
from experiments.jobs import fork_server


def train(comparison: Comparison, say: Callable[[str], None]) -> Path:
    """Trains what is left to train, writes the report, and returns the comparison's folder."""
    side_by_side = min(len(comparison.entries), len(os.sched_getaffinity(0)), comparison.jobs or 2)
    if comparison.entries[0].config.runtime == "local" and side_by_side > 1:
        fork_server.start()  # It imports TensorFlow while this process does.

    from experiments.comparisons import training

    return training.train(comparison, say)
