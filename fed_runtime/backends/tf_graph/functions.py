"""A traced TensorFlow function that runs on the calling thread, and can be sent to a worker."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fed_core.compat import private
from fed_core.imports import tf
from fed_runtime.execution import threads
from fed_runtime.execution.threads import Cancellation

_INLINE_EXECUTOR = "SINGLE_THREADED_EXECUTOR"


def register(library: Iterable[Any]) -> None:
    """Makes FunctionDefs callable by name."""
    context = private.eager_context.context()
    for function in library:
        if not context.has_function(function.signature.name):
            context.add_function_def(function)


def _config(inline: bool) -> bytes:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    # The graph is simplified already. Grappler's passes slow a start, and speed up no round.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    if inline:  # This also keeps loops and branches as functions, which that executor needs.
        config.experimental.executor_type = _INLINE_EXECUTOR
    return config.SerializeToString()


def _waits_for_threads(graph: tf.Graph) -> bool:
    """Tells whether an op would hand a function to the thread pool. Inline, that can deadlock."""
    return any(
        op.type in ("If", "StatelessIf")
        or (op.type in ("While", "StatelessWhile") and _waits_for_threads(private.loop_body(op)))
        for op in graph.get_operations()
    )


class Function:
    """A function of flat tensors."""

    def __init__(self, fn: Callable[..., list[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> None:
        self._traced = tf.function(fn, autograph=False).get_concrete_function(*specs)
        self._traced.add_to_graph()
        inline = not _waits_for_threads(self._traced.graph)
        self._needs_host = any(spec.dtype in (tf.string, tf.resource) for spec in specs)
        self._count = len(self._traced.outputs)
        self._attrs = (
            *("Tin", [spec.dtype.as_datatype_enum for spec in specs]),
            *("Tout", [tensor.dtype.as_datatype_enum for tensor in self._traced.outputs]),
            *("f", self._traced.name.decode(), "config", "", "config_proto", _config(inline)),
            *("executor_type", _INLINE_EXECUTOR if inline else ""),
        )

    def __call__(self, args: Sequence[tf.Tensor], cancellation: Cancellation) -> list[tf.Tensor]:
        """Runs the function. If `cancellation` starts, it raises at the next turn of any loop."""
        context = private.eager_context.context()
        op = b"StatefulPartitionedCall", self._count, list(args), self._attrs
        with tf.device(threads.HOST if self._needs_host else threads.current.device):
            return private.execute_with_cancellation(*op, context, cancellation)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_traced": None}

    def library(self) -> list[Any]:
        """Returns the FunctionDefs that another process must `register` to call its copy."""
        return [self._traced.function_def, *self._traced.graph.as_graph_def().library.function]
