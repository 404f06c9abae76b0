"""The actor that runs shards on a Ray node, and the form in which values travel to it and back."""

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import ray

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime import values
from fed_runtime.backends.interface import Backend, CompiledPhase, Shard, Tensors
from fed_runtime.backends.tf_graph import functions
from fed_runtime.batches import Batched
from fed_runtime.execution import threads
from fed_runtime.execution.splitting import Chunk, Grouping
from fed_runtime.ir.nodes import Key


class StoredBatches(NamedTuple):
    """A `Batched` whose arrays are in Ray's object store."""

    leaves: ray.ObjectRef
    bounds: tuple[int, ...]
    rows: Any


class _DatasetGraph(NamedTuple):
    serialized: bytes


def portable(value: Any) -> Any:
    """Returns a tensor, a dataset, or a list or dict of them in a form that can be pickled."""
    if isinstance(value, dict):
        return {key: portable(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [portable(entry) for entry in value]
    if isinstance(value, tf.data.Dataset):
        value = values.to_tensor(value)
    if isinstance(value, tf.Tensor) and value.dtype == tf.variant:
        return _DatasetGraph(tf.raw_ops.DatasetToGraphV2(input_dataset=value).numpy())
    return value.numpy() if isinstance(value, tf.Tensor) else value


def restored(value: Any) -> Any:
    """Undoes `portable`, except that tensors stay arrays and datasets become handles."""
    if isinstance(value, list):
        return [restored(entry) for entry in value]
    if isinstance(value, _DatasetGraph):
        return tf.raw_ops.DatasetFromGraph(graph_def=value.serialized)
    if isinstance(value, StoredBatches):
        return Batched(None, ray.get(value.leaves), value.bounds, value.rows)
    return value


def as_tensors(sent: Mapping[Key, Any]) -> Tensors:
    """Undoes `portable` on a dict of tensors."""
    return {key: values.to_tensor(restored(value)) for key, value in sent.items()}


class Worker:
    """Holds compiled phases, and the shards of the current invocation. It has one core or GPU."""

    def __init__(self, backend: Callable[[], Backend]) -> None:
        tf.config.threading.set_intra_op_parallelism_threads(1)
        threads.keep_freed_memory()
        self._backend = backend()
        self._phases: dict[tuple[int, int], CompiledPhase] = {}
        self._shards: dict[int, Shard] = {}

    def ping(self) -> None:
        """Does nothing. A reply shows that the actor has started and is alive."""

    def learn(
        self, phases: Mapping[tuple[int, int], CompiledPhase], library: Sequence[Any]
    ) -> None:
        """Registers a program's phases, and the functions that they call."""
        functions.register(library)
        self._phases.update(phases)

    def take(
        self, index: int, grouping: Grouping, chunks: list[Chunk], columns: Mapping[Key, Mapping]
    ) -> None:
        """Creates shard `index` from its clients' data."""
        clients = {key: {c: restored(v) for c, v in each.items()} for key, each in columns.items()}
        self._shards[index] = self._backend.shard(grouping, chunks, clients)

    def run(self, index: int, phase: tuple[int, int], inputs: list[dict]) -> Any:
        """Returns a shard's partial aggregates and what is fetched, or its `UserError`."""
        try:
            totals, fetched = self._shards[index].run(self._phases[phase], *map(as_tensors, inputs))
        except UserError as error:
            if isinstance(error.__cause__, tf.errors.NotFoundError):
                return UserError(
                    f"{error}. Ray's node {socket.gethostname()} needs the clients' files "
                    "at the same paths. Share them; for fedlean's cache, give a shared --cache_dir."
                )
            return error
        return portable(totals), portable(fetched)

    def forget(self) -> None:
        """Closes all the shards."""
        while self._shards:
            self._shards.popitem()[1].close()
