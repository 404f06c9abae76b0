"""Lets Keras code be traced as a function of tensors, where it would read and write variables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fed_core.compat import private
from fed_core.imports import tf


class NestedAssignmentError(Exception):
    """A variable was assigned inside a `cond` or a loop, so a tensor cannot replace it."""


class _TensorVariable(private.ResourceVariable):
    """The class that a variable takes on while a tensor holds its value."""

    tensor: tf.Tensor

    @property
    def handle(self) -> tf.Tensor:
        return self.tensor  # Asked for only to place other ops beside it.

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        return self.tensor

    def sparse_read(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.tensor, indices)

    def gather_nd(self, indices: tf.Tensor, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.tensor, indices)

    def assign(self, value: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        if tf.compat.v1.get_default_graph() is not self.tensor.graph:
            raise NestedAssignmentError
        value = tf.convert_to_tensor(value, self.dtype)
        value.set_shape(self.shape)
        self.tensor = tf.identity(value)
        return self.tensor

    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        return self.assign(self.tensor + delta)

    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
        return self.assign(self.tensor - delta)


@contextlib.contextmanager
def backed_by(
    variables: Sequence[tf.Variable], tensors: Sequence[tf.Tensor], *, in_resources: bool = False
) -> Iterator[Callable[[], list[tf.Tensor]]]:
    """Within the block, the variables start from `tensors`, and their real values are untouched.

    Yields a function that returns their current values: the tensor given, if it was not assigned.
    `in_resources` keeps them in variables made anew on each execution. That is slower, but allows
    assignments inside control flow.
    """
    variables = [getattr(v, "_variable", v) for v in variables]  # Mixed precision wraps them.
    originals = [(type(v), v.handle) for v in variables]
    try:
        for variable, tensor in zip(variables, tensors, strict=True):
            if in_resources:
                variable._handle = tf.raw_ops.VarHandleOp(
                    dtype=variable.dtype,
                    shape=variable.shape,
                    shared_name=private.eager_context.anonymous_name(),
                )
                variable.assign(tensor)
            else:
                variable.__class__, variable.tensor = _TensorVariable, tensor

        def current(variable: tf.Variable, start: tf.Tensor) -> tf.Tensor:
            if not in_resources:
                return variable.tensor
            users = [op for op in variable.handle.consumers() if op.type != "ReadVariableOp"]
            return variable.read_value() if len(users) > 1 else start

        yield lambda: [current(v, t) for v, t in zip(variables, tensors)]
    finally:
        for variable, (kind, handle) in zip(variables, originals):
            variable.__class__, variable._handle = kind, handle
            vars(variable).pop("tensor", None)
