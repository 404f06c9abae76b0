"""Shares a machine among runs.

A run's threads decide the order of its sums, so they never follow `--jobs`, nor what memory
happens to be free. Any number of jobs then gives the same results.
"""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

import joblib

from experiments.config.settings import Config
from experiments.config.training_options import MAX_THREADS
from experiments.runs.run import Run
from fed_data.phrases import counted
from fed_runtime.backends.xla import environment
from simple_fedavg.keras_model import keras_setup

_PROCESS_BYTES = 10**9  # TensorFlow, with a compiled round.
_COPIES_OF_DATA = 4  # While it is read, split and scaled.
_COPIES_OF_MODEL = 64  # Enough for a cohort's updates under a robust rule, or for replay.
_USABLE_MEMORY = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Machine(NamedTuple):
    """What this process may use. `gpus` are entries for CUDA_VISIBLE_DEVICES."""

    cores: int
    memory_bytes: int
    gpus: tuple[str, ...] = ()


class Share(NamedTuple):
    """How many runs train at a time, and what each has.

    Attributes:
        jobs: How many.
        threads: Those of each; None where the runtime decides.
        bytes_each: The memory that each is expected to need.
        gpus: The jobs take these in turn, one each.
        on_ray: Whether the jobs are tasks on a Ray cluster.
    """

    jobs: int
    threads: int | None
    bytes_each: int = 0
    gpus: tuple[str, ...] = ()
    on_ray: bool = False

    def __str__(self) -> str:
        threads = f" on {counted(self.threads, 'thread')} each" if self.threads else ""
        return f", {self.jobs} at a time{threads}"


def this_machine() -> Machine:
    """Returns this machine, within the limits of a container."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is none, or it says "max".
            memory = min(memory, int(Path(path).read_text()))
    return Machine(joblib.cpu_count(), memory, tuple(environment.visible_gpus()))


def bytes_for(run: Run) -> int:
    """Returns a generous guess of the memory that a process needs to train this run."""
    data, model = run.data, keras_setup.build(run.model.model_fn, run.data.input_spec[0], 0)
    arrays = (part for rows in (*data.clients.values(), data.test) for part in rows)
    data_bytes = 0 if data.is_lazy else sum(array.nbytes for array in arrays)
    return (
        _PROCESS_BYTES + _COPIES_OF_DATA * data_bytes + _COPIES_OF_MODEL * 4 * model.count_params()
    )


def share(machine: Machine, config: Config, runs: int, bytes_each: int, jobs: int | None) -> Share:
    """Returns the share of each of so many runs. `jobs` is what the user asked for, if anything."""
    if config.runtime == "native" or (config.runtime == "ray" and not jobs):
        return Share(min(jobs or 1, runs), config.threads)  # Each run uses all that there is.
    gpus = () if config.devices else machine.gpus
    # Each run has all the devices that --devices names, and two would compete for their memory.
    on_named_gpus = "GPU" in str(config.devices).upper()
    limits = [
        runs,
        machine.cores // (config.threads or 1),
        int(_USABLE_MEMORY * machine.memory_bytes / bytes_each),
        1 if on_named_gpus else len(gpus) or math.inf,
    ]
    usual = max(1, int(min(limits)))
    threads = config.threads or min(machine.cores // usual, MAX_THREADS)
    return Share(min(jobs or usual, runs), threads, bytes_each, gpus, config.runtime == "ray")
