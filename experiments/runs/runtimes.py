"""Starts the runtime that a run's options name."""

import contextlib
import os

import fed_runtime
from experiments.config.settings import Settings
from fed_core.imports import tf
from fed_runtime.contexts.base import Context


def context(given: Settings) -> Context:
    """Starts the runtime, for a `with` block."""
    # A guarantee should not rest on how a GPU rounds, so a private run must ask for TF32.
    tf32 = given.tf32 and (given.dp == "none" or "tf32" in given.set_by_user)
    if given.runtime == "ray":
        return fed_runtime.set_ray_context(given.ray_address, workers=given.threads, tf32=tf32)
    if given.runtime == "native":
        return fed_runtime.set_native_context()
    return fed_runtime.set_local_context(given.devices, threads=given.threads, tf32=tf32)


def fit_thread_pool(given: Settings) -> bool:
    """Sizes TensorFlow's one pool to `--threads`, if it has not started. Returns whether it fits.

    oneDNN divides each convolution among all of the pool's threads. A pool of another size would
    round differently, and in runs side by side each would contend for every core.
    """
    if given.runtime != "local" or not given.threads:
        return True
    with contextlib.suppress(RuntimeError):
        tf.config.threading.set_intra_op_parallelism_threads(given.threads)
    size = tf.config.threading.get_intra_op_parallelism_threads() or len(os.sched_getaffinity(0))
    return size == given.threads
