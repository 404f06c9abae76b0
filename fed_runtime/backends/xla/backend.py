"""The XLA back end."""

from collections.abc import Sequence

from fed_core.imports import tf
from fed_runtime.backends.interface import Backend, Columns, Program
from fed_runtime.backends.tf_graph.compiler import Compiler, Sizes
from fed_runtime.backends.xla import lane_program
from fed_runtime.backends.xla.analysis import Analysis
from fed_runtime.backends.xla.device import Device
from fed_runtime.backends.xla.placement import Part, Placement
from fed_runtime.backends.xla.shard import CompiledPart, Host, Work, XlaShard
from fed_runtime.execution import splitting
from fed_runtime.execution.columns import Column, Form, PackedForm
from fed_runtime.execution.splitting import Chunk, Grouping
from fed_runtime.execution.threads import Threads
from fed_runtime.ir import schedule
from fed_runtime.ir.graph import Computation
from fed_runtime.ir.nodes import keys

_MIN_STEP_ROWS = 32


class XlaBackend(Backend):
    """Trains clients in lanes on one device, and leaves the rest to the CPU back end.

    Args:
        device: Where shards run; None if this only compiles, for other processes.
        cores: The number of cores for the work that stays on the host.
    """

    static_shapes = True

    def __init__(self, device: Device | None, cores: int = 1) -> None:
        self.device, self._host = device, Host(Threads(), cores)

    def variant(self, columns: Sequence[Column]) -> int:
        """Returns the number of rows that every batch is padded to. It rarely changes.

        That is the clients' common batch size, unless all their batches are much shorter.
        """
        data = [
            c for column in columns if isinstance(column.form, PackedForm) for c in column.clients
        ]
        sizes = {client.batch_size for client in data} - {None}
        rows, longest = _MIN_STEP_ROWS, max((client.longest_batch for client in data), default=0)
        while rows < longest:
            rows *= 4
        # The analysis needs two rows, to tell a batch's axis from one that broadcasts.
        common = sizes.pop() if len(sizes) == 1 else None
        return max(2, min(common, rows)) if common and common >= longest else rows

    def compile(
        self, computation: Computation, forms: Sequence[Form | None], variant: int
    ) -> Program:
        compiler = Compiler(computation, forms, Sizes())
        analysis = Analysis(compiler.inference, variant)
        placement = Placement(analysis, compiler.forms)

        def compile_part(part: Part) -> CompiledPart:
            lanes = None
            if part.loop and isinstance(form := compiler.forms[part.loop.inputs[0]], PackedForm):
                try:
                    lanes = lane_program.lower(part.work, part.loop, form, analysis)
                except (ValueError, tf.errors.OpError) as error:
                    # The rules know ops, and not each of their types and attributes.
                    cause = str(error).strip().splitlines()[0][:200]
                    placement.left_loop(f"TensorFlow cannot write it as HLO ({cause})")
            gates = dict(zip(keys(part.gates), keys(part.gates.values())))
            return CompiledPart(compiler.loop(part.work), lanes, gates)

        def compile_work(phase: schedule.Phase) -> Work:
            parts = [compile_part(part) for part in placement.divide(phase)]
            forms = {ref.key: form for ref, form in compiler.forms.items()}
            inner = [key for part in parts for key in part.loop.kept]
            released = [*keys(phase.released), *{*inner} - {*keys(phase.kept)}]
            return Work(parts, forms, released, placement.notes)

        program = compiler.program(schedule.schedule(computation), compile_work, placement.notes)
        for note in placement.warnings:
            self._host.warn_once(note)
        return program

    def split(
        self, grouping: Grouping, columns: Columns, count: int, num_shards: int
    ) -> list[list[Chunk]]:
        if num_shards == 1:
            return [[[list(range(count))]]] if count else []
        singly = grouping._replace(width=1)
        shards = splitting.split(singly, list(columns.values()), count, num_shards)
        return [[[splitting.clients_of(shard)]] for shard in shards]

    def shard(self, grouping: Grouping, chunks: list[Chunk], columns: Columns) -> XlaShard:
        assert self.device is not None
        return XlaShard(self.device, self._host, grouping, splitting.clients_of(chunks), columns)

    def close(self) -> None:
        self._host.threads.close()
        if self.device:
            self.device.close()
