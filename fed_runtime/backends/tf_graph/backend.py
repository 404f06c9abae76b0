"""The CPU back end."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fed_runtime.backends.interface import Backend, Columns, Program
from fed_runtime.backends.tf_graph.compiler import Compiler, Sizes
from fed_runtime.backends.tf_graph.shard import CpuShard
from fed_runtime.execution import splitting
from fed_runtime.execution.columns import Form
from fed_runtime.execution.splitting import Chunk, Grouping
from fed_runtime.ir import schedule
from fed_runtime.ir.graph import Computation


@dataclasses.dataclass
class CpuBackend(Backend):
    """Runs a shard's ops one after another on the calling thread.

    Attributes:
        host_device: TensorFlow's name for the device.
        sizes: How much it works on at a time.
    """

    host_device: str = "CPU:0"
    sizes: Sizes = Sizes()

    def compile(
        self, computation: Computation, forms: Sequence[Form | None], variant: Any
    ) -> Program:
        compiler = Compiler(computation, forms, self.sizes)
        return compiler.program(schedule.schedule(computation), compiler.loop, [])

    def split(
        self, grouping: Grouping, columns: Columns, count: int, num_shards: int
    ) -> list[list[Chunk]]:
        return splitting.split(grouping, list(columns.values()), count, num_shards)

    def shard(self, grouping: Grouping, chunks: list[Chunk], columns: Columns) -> CpuShard:
        return CpuShard(chunks, columns)
