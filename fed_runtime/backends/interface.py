"""The interface between a context and a back end, and the compiled program that they share."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from fed_core.errors import UserError
from fed_core.imports import tf
from fed_runtime.execution.columns import Column, Form
from fed_runtime.execution.splitting import Chunk, Grouping
from fed_runtime.execution.threads import Cancellation
from fed_runtime.ir.graph import Computation
from fed_runtime.ir.nodes import Key

Tensors = dict[Key, tf.Tensor]
Columns = Mapping[Key, Any]  # Each is indexed by a client's place in the cohort.
ServerFunction = Callable[[Sequence[tf.Tensor], Cancellation], list[tf.Tensor]]


class ClientError(UserError):
    """A computation failed at a client. `client` is its place in the cohort."""

    def __init__(self, client: int, cause: str) -> None:
        super().__init__(client, cause)
        self.client, self.cause = client, cause

    def __str__(self) -> str:
        return f"Client {self.client} of the cohort failed: {self.cause}"


@dataclasses.dataclass(frozen=True)
class CompiledStage:
    """Work at the server."""

    function: ServerFunction
    inputs: list[Key]
    outputs: list[Key]


@dataclasses.dataclass(frozen=True)
class CompiledPhase:
    """Work at the clients. It can be pickled, for a process that has the program's library.

    Attributes:
        work: What the back end's shards run.
        merge: (*shared, *accumulators, *accumulators) -> accumulators.
        shared: The server's values that it needs.
        starts: For each accumulator, the value that it starts from.
        fetched: The clients' values that the server needs.
        concats: For each `Concat` node, its start, its rows and its result.
    """

    work: Any
    merge: ServerFunction | None
    shared: list[Key]
    starts: dict[Key, Key]
    fetched: list[Key]
    concats: list[tuple[Key, Key, Key]]

    def merged(self, shared: Tensors, totals: Sequence[Tensors], cancel: Cancellation) -> Tensors:
        """Returns the accumulators of one or more shards, merged in the order given."""

        def merge(left: Tensors, right: Tensors) -> Tensors:
            args = [shared[key] for key in self.shared]
            args += [side[key] for side in (left, right) for key in self.starts]
            return dict(zip(self.starts, self.merge(args, cancel))) if self.merge else {}

        return functools.reduce(merge, totals)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A computation, compiled for the forms of its argument's leaves.

    Attributes:
        arguments: A key for each leaf of the argument.
        steps: The stages and phases, in order.
        results: For each leaf of the result its key, and whether it is at each client. Before the
            leaves of a value at each client stands None.
        grouping: How its cohorts may be split.
        library: Returns the FunctionDefs that another process needs to run its phases.
        notes: Which client work falls back to the CPU, and why. A shard may add to them as it runs.
    """

    arguments: list[Key]
    steps: list[CompiledStage | CompiledPhase]
    results: list[tuple[Key, bool] | None]
    grouping: Grouping
    library: Callable[[], list[Any]]
    notes: list[str]

    @property
    def phases(self) -> list[CompiledPhase]:
        """The work at the clients."""
        return [step for step in self.steps if isinstance(step, CompiledPhase)]


class Outcome(NamedTuple):
    """What a shard gives the server after a phase."""

    totals: Tensors
    fetched: dict[Key, list[Any]]  # In pieces, which together follow the order of its clients.


class Shard(abc.ABC):
    """A part of one cohort, with the values that its clients hold from one phase to the next."""

    @abc.abstractmethod
    def run(self, phase: CompiledPhase, shared: Tensors, starts: Tensors) -> Outcome:
        """Runs a phase for its clients, or raises `ClientError`."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops any work in progress, and frees the clients' values."""


class Backend(abc.ABC):
    """Compiles computations for one kind of device, and runs shards on one such device."""

    host_device = "CPU:0"  # The TensorFlow device of the work that stays in this process.
    static_shapes = False  # Whether no shape in its programs may follow the data.

    def variant(self, columns: Sequence[Column]) -> Hashable:
        """Returns what a program depends on in a cohort, besides the forms of its columns."""
        return None

    @abc.abstractmethod
    def compile(
        self, computation: Computation, forms: Sequence[Form | None], variant: Any
    ) -> Program:
        """Returns the program for these forms of the argument's leaves; None is a shared leaf."""

    @abc.abstractmethod
    def split(
        self, grouping: Grouping, columns: Columns, count: int, num_shards: int
    ) -> list[list[Chunk]]:
        """Divides a cohort of `count` clients into at most `num_shards` shards."""

    @abc.abstractmethod
    def shard(self, grouping: Grouping, chunks: list[Chunk], columns: Columns) -> Shard:
        """Returns the runner of one of those shards."""

    def close(self) -> None:  # noqa: B027
        """Ends the threads and processes that it has started."""
