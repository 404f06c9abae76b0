"""Sizes TensorFlow's pool of threads, which a process has one of, to a run's `--threads`.

oneDNN divides each convolution among all of the pool's threads. A pool of another size would round
differently, and in runs side by side each would contend for every core.
"""

import contextlib
import os

from experiments.config.train_flags import Settings
from fed_core.imports import tf


def fit(settings: Settings) -> bool:
    """Sets the size, unless TensorFlow has started. Returns whether the pool now suits the run."""
    if settings.runtime != "local" or not settings.threads:
        return True
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
    size = tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))
    return size == settings.threads
