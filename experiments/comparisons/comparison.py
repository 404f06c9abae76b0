"""A comparison, from its plan to its report."""

from collections.abc import Callable
from pathlib import Path

from experiments.comparisons.plan import Comparison
from experiments.jobs import fork_server


def train(comparison: Comparison, say: Callable[[str], None]) -> Path:
    """Trains what is left to train, writes the report, and returns the comparison's folder."""
    jobs = min(len(comparison.entries), comparison.jobs or 2)
    fork_server.start_if_needed(comparison.entries[0].config.runtime, jobs)

    from experiments.comparisons import training

    return training.train(comparison, say)
