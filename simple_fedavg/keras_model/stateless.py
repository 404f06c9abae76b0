"""Keras's stateless scope, in which variables are tensors and seeds are those of the step."""

from collections.abc import Callable, Sequence

from fed_core.compat import keras_internals, private
from fed_core.imports import keras, tf


class NestedAssignmentError(Exception):
    """A variable was assigned inside a `cond` or a loop, so a tensor cannot replace it."""


class Scope(keras.StatelessScope):
    """Within it the variables start from `tensors`, and their real values are untouched.

    Args:
        variables: Those of the model and of its metrics.
        tensors: A value for each.
        next_seed: Gives a fresh seed whenever a layer's `SeedGenerator` is read.
        nested: The variables that may be assigned inside control flow. Each is kept in a
            TensorFlow variable that is made anew on every execution, which is slower.
    """

    def __init__(
        self,
        variables: Sequence[keras.Variable],
        tensors: Sequence[tf.Tensor],
        next_seed: Callable[[], tf.Tensor] | None = None,
        nested: Sequence[keras.Variable] = (),
    ) -> None:
        super().__init__(list(zip(variables, tensors, strict=True)), collect_losses=True)
        self._graph, self._next_seed = tf.compat.v1.get_default_graph(), next_seed
        self._known, self._assigned = set(map(id, variables)), set[int]()
        self._handles = {id(each): _new_handle(self.state_mapping[id(each)]) for each in nested}

    def was_assigned(self, variable: keras.Variable) -> bool:
        """Tells whether any code in the scope has assigned the variable."""
        return id(variable) in self._assigned

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if self._next_seed and keras_internals.is_seed(variable):
            return self._next_seed()
        if (handle := self._handles.get(id(variable))) is not None:
            value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
            return tf.ensure_shape(value, variable.shape)
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self._assigned.add(id(variable))
        if (handle := self._handles.get(id(variable))) is not None:
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
        elif tf.compat.v1.get_default_graph() is self._graph:
            value.set_shape(variable.shape)
            super().add_update(update)
        elif id(variable) in self._known:
            raise NestedAssignmentError


def _new_handle(value: tf.Tensor) -> tf.Tensor:
    name = private.eager_context.anonymous_name()
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle
