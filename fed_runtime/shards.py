"""Runs one shard's part of each phase, a chunk at a time."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime import values
from fed_runtime.functions import Cancellation
from fed_runtime.program import Key, Phase
from fed_runtime.splitting import Chunk


class ClientError(UserError):
    """A computation failed at a client. `client` is its place in the cohort."""

    def __init__(self, client: int, cause: str) -> None:
        super().__init__(client, cause)
        self.client, self.cause = client, cause

    def __str__(self) -> str:
        return f"Client {self.client} of the cohort failed: {self.cause}"


def _cause_of(error: tf.errors.OpError) -> str:
    """Returns what TensorFlow has to say, without the names of nodes that the user never made."""
    lines = [line.strip() for line in error.message.splitlines()]
    text = " ".join(line for line in lines if line and not line.startswith("[["))
    return text.rpartition("}} ")[2].partition(" [Op:")[0]


class Shard:
    """Some clients, with the values that they hold from one phase to the next.

    Args:
        chunks: The clients.
        columns: The argument's leaves, each indexed by a client's place in the cohort.
    """

    def __init__(self, chunks: list[Chunk], columns: Mapping[Key, Any]) -> None:
        self._chunks, self._columns = chunks, columns
        self._held: list[dict[Key, tf.Tensor]] = [{} for _ in chunks]
        self.cancellation = Cancellation()

    def run(
        self, phase: Phase, shared: Sequence[tf.Tensor], totals: Sequence[tf.Tensor]
    ) -> tuple[Sequence[tf.Tensor], dict[Key, list[Any]]]:
        """Returns the accumulators after these clients, and what is fetched, by chunk."""
        fetched: dict[Key, list[Any]] = {key: [] for key in phase.fetched}
        for chunk, held in zip(self._chunks, self._held):
            clients = [client for group in chunk for client in group]
            feeds = []
            for key, form in phase.columns.items():
                feeds += (
                    [held[key]]
                    if key in held
                    else form.pack([self._columns[key][c] for c in clients])
                )
            if phase.reads_batches:
                bounds = [0, *itertools.accumulate(map(len, chunk))]
            else:
                bounds = [*range(0, len(clients), phase.width), len(clients)]
            outputs = self._call(phase, bounds, [*shared, *totals, *feeds], clients)
            totals = outputs[: len(totals)]
            held.update(zip(phase.kept, outputs[len(totals) :]))
            for key, parts in fetched.items():
                parts.append(phase.kept[key].unpack([held[key]]))
            for key in phase.released:
                held.pop(key, None)
        return totals, fetched

    def _call(
        self, phase: Phase, bounds: list[int], args: list[tf.Tensor], clients: list[int]
    ) -> Any:
        def run(bounds: list[int]) -> list[tf.Tensor]:
            groups = values.to_tensor(np.array(bounds, np.int32))
            return phase.loop([groups, *args], self.cancellation)

        try:
            return run(bounds)
        except tf.errors.OpError:
            for place in np.argsort(clients):  # The loop does not say at which client it stopped.
                try:
                    run([place, place + 1])
                except tf.errors.OpError as error:
                    raise ClientError(clients[place], _cause_of(error)) from error
            raise
