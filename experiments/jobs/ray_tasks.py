"""A worker whose runs are Ray tasks. The nodes must see the same files as the command."""

import contextlib
import functools
import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import ray

from experiments import messages
from experiments.config import plugins
from experiments.config.settings import Config
from experiments.jobs.dispatch import Ending, Work, WorkerLost
from experiments.jobs.processes import SECONDS_TO_SAVE
from experiments.jobs.sharing import Share
from experiments.jobs.worker import OwnProcess
from fed_core import files
from fed_core.errors import UserError
from fed_data.preprocessing import sum_order
from fed_runtime.contexts.ray import cluster
from fed_runtime.contexts.ray.pool import LOST

_WITHOUT_JOBS = "or remove --jobs, so that the nodes get each round's clients and need no files."
# NFS frees a lost host's locks when its lease ends, after 90 s by default. Ray gives up sooner.
_SECONDS_TO_UNLOCK = 150

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def workers(address: str | None, folder: Path, share: Share) -> Iterator[list["RayWorker"]]:
    """Joins the cluster for a `with` block. Ray holds back the runs that it has no room for."""
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            # Ray puts the working directory first on its workers' path, where a user's own
            # `experiments` would hide ours.
            with contextlib.chdir(Path(__file__).parents[2]):
                cluster.connect(address)
        task = ray.remote(max_retries=0, **_needs(share))(_train)
        token = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=files.PARTIAL))
        yield [RayWorker(task, folder, Path(token.name).name) for _ in range(share.jobs)]


def _needs(share: Share) -> dict[str, float]:
    """Returns what to ask for each run, which is no more than the largest node has."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [node for node in nodes if node.get("CPU")]
    largest: dict = max(nodes, key=lambda node: ("GPU" in node, node["CPU"]), default={})
    wanted = {"CPU": share.threads or 1, "GPU": 1, "memory": share.bytes_each}
    needs = {name: min(amount, largest.get(name, 0)) for name, amount in wanted.items()}
    needs["CPU"] = needs["CPU"] or 1  # A cluster that scales up may have no worker yet.
    free = ray.available_resources()
    if lacking := [name for name, amount in needs.items() if free.get(name, 0) < amount]:
        _log.warning("The runs wait for free %s; see `ray status`.", " and ".join(lacking))
    return {"num_cpus": needs["CPU"], "num_gpus": needs["GPU"], "memory": int(needs["memory"])}


class RayWorker:
    """A `Worker` for the comparison in `folder`, which holds a file named `token` meanwhile."""

    def __init__(self, task: Any, folder: Path, token: str) -> None:
        self._task, self._folder, self._token = task, folder, token
        self._waiter = futures.ThreadPoolExecutor(1, "fedlean-job")
        self._running: list[ray.ObjectRef] = []

    def start(self, config: Config, work: Work) -> futures.Future[Ending]:
        place = os.getcwd(), self._folder, self._token
        arguments = config, work, *place, _inputs(config), sum_order.shards()
        self._running = [self._task.remote(*arguments)]
        return self._waiter.submit(_ending, self._running[0])

    def stop(self) -> None:
        for task in self._running:
            ray.cancel(task)  # It gets a KeyboardInterrupt.

    def close(self) -> None:
        if self._running:
            ray.wait(self._running, timeout=SECONDS_TO_SAVE)
        self._waiter.shutdown(wait=False)


def _ending(task: ray.ObjectRef) -> Ending:
    try:
        return ray.get(task)
    except ray.exceptions.OutOfMemoryError:
        raise WorkerLost("was killed for lack of memory", out_of_memory=True) from None
    except (*LOST, ray.exceptions.LocalRayletDiedError):
        raise WorkerLost("died, or its node did (Ray's logs say why)") from None
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), UserError):
            raise cause from None
        last_line = str(error).strip().splitlines()[-1]
        raise UserError(
            f"A Ray worker did not start: {last_line} (Every node needs this fedlean.)"
        ) from None


def _inputs(config: Config) -> dict[str, Any]:
    """Returns the size of each file that a run reads, and the hash of each plug-in's source."""
    found: dict[str, Any] = {}
    paths = {n: getattr(config, n) for n in ("data", "test_data", "data_dir", "client_speeds")}
    for name, value in (paths | {"model": config.keras_file or config.model_folder}).items():
        if isinstance(value, str) and (path := Path(value).expanduser()).exists():
            found[f"--{name}={value}"] = path.is_dir() or path.stat().st_size
    for plugin in (each for each in config.plugins.values() if isinstance(each.value, str)):
        with contextlib.suppress(UserError):
            found[str(plugin)] = plugins.digest(plugin.name)
    return found


def _train(
    config: Config,
    work: Work,
    directory: str,
    folder: Path,
    token: str,
    inputs: dict[str, Any],
    shards: int,
) -> Ending:
    """The task. It trains nothing on a node that would write elsewhere, or read other files."""
    node = f"With --jobs, Ray's nodes read and write the runs' files, and {socket.gethostname()}"
    with messages.about(f"{node} does not share them"):
        with contextlib.suppress(OSError):  # Only relative paths need it, and they are checked.
            os.chdir(directory)
        if not (folder / token).exists():
            lacking = Path(directory, folder)
            raise UserError(f"it lacks {lacking}. Give a shared --output_dir, {_WITHOUT_JOBS}")
        here = _inputs(config)
        if other := [name for name, value in inputs.items() if here.get(name) != value]:
            raise UserError(f"{other[0]} is missing there, or differs. Share it, {_WITHOUT_JOBS}")
    if config.output_dir:  # A lost node may still hold this run's folder.
        files.wait_until_unlocked(Path(config.output_dir), _SECONDS_TO_UNLOCK)
    with sum_order.in_shards(shards):
        return _inside().train(config, work, folder)


_inside = functools.cache(OwnProcess)  # Ray keeps a process for the next task.
