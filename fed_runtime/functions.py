"""A traced TensorFlow function that runs on the calling thread, and can be sent to a worker."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fed_core import private
from fed_core.imports import tf
from fed_runtime.profiles import Profile

_INLINE_EXECUTOR = "SINGLE_THREADED_EXECUTOR"


def register(library: Iterable[Any]) -> None:
    """Makes FunctionDefs callable by name."""
    context = private.eager_context.context()
    for function in library:
        if not context.has_function(function.signature.name):
            context.add_function_def(function)


@functools.cache
def _config(inline: bool) -> bytes:
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    if inline:  # This also keeps loops and branches as functions, which that executor needs.
        config.experimental.executor_type = _INLINE_EXECUTOR
    return config.SerializeToString()


class Function:
    """A function of flat tensors."""

    def __init__(
        self, fn: Callable[..., list[tf.Tensor]], specs: Sequence[tf.TensorSpec], profile: Profile
    ) -> None:
        self._traced = tf.function(fn, autograph=False).get_concrete_function(*specs)
        self._traced.add_to_graph()
        self._name, self._inline = self._traced.name.decode(), profile.inline
        self._dtypes = [tensor.dtype for tensor in self._traced.outputs]

    def __call__(self, args: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return tf.raw_ops.StatefulPartitionedCall(
            args=list(args),
            Tout=self._dtypes,
            f=self._name,
            config_proto=_config(self._inline),
            executor_type=_INLINE_EXECUTOR if self._inline else "",
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_traced": None}

    def library(self) -> list[Any]:
        """Returns the FunctionDefs that another process must `register` to call its copy."""
        return [self._traced.function_def, *self._traced.graph.as_graph_def().library.function]
