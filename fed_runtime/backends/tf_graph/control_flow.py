"""Loops and branches over flat lists of tensors, which stay on the thread that runs them."""

import functools
from collections.abc import Callable, Sequence

from fed_core.imports import tf

State = list[tf.Tensor]
Shapes = Sequence[tf.TensorShape]


def loop(
    more: Callable[[tf.Tensor], tf.Tensor],
    step: Callable[[tf.Tensor, State], tuple[tf.Tensor, State]],
    first: tf.Tensor,
    start: State,
    shapes: Shapes,
) -> tuple[tf.Tensor, State]:
    """Runs `scalar, state = step(scalar, state)` while `more(scalar)`."""

    def body(scalar: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        scalar, state = step(scalar, state)
        return scalar, _shaped(state, shapes)

    loop_vars, invariants = (first, _shaped(start, shapes)), (tf.TensorShape([]), list(shapes))
    return tf.while_loop(lambda s, _: more(s), body, loop_vars, invariants, parallel_iterations=1)


def count_loop(
    first: tf.Tensor,
    stop: tf.Tensor,
    step: Callable[[tf.Tensor, State], State],
    start: State,
    shapes: Shapes,
) -> tuple[tf.Tensor, State]:
    """Runs `state = step(i, state)` for i from `first` to `stop`; returns the last i and state."""
    return loop(lambda i: i < stop, lambda i, state: (i + 1, step(i, state)), first, start, shapes)


def when(predicate: tf.Tensor, then: Callable[[], State], otherwise: State) -> State:
    """Returns `then()` if the predicate holds, else `otherwise`, with nothing known of shapes.

    This is a loop that runs at most once. TensorFlow's `If` hands each branch to another thread,
    which costs more than many branches do.
    """
    once = lambda _, state: (tf.constant(False), then())
    unknown = [tf.TensorShape(None)] * len(otherwise)
    return loop(lambda run: run, once, tf.reshape(predicate, []), otherwise, unknown)[1]


def cond(
    predicate: tf.Tensor,
    branches: Sequence[Callable[[], State]],
    dtypes: Sequence[tf.DType],
    is_free: Sequence[bool] = (False, False),
) -> State:
    """Returns the result of the first branch or the second.

    A branch that `is_free` has no ops, and is evaluated without a conditional.
    """
    if tf.resource in dtypes:  # A loop cannot change which resource it carries.
        return tf.cond(predicate, *branches)
    seen: list[State] = []

    def traced(side: int) -> State:
        seen.append(branches[side]())
        return seen[-1]

    guarded = [side for side in (0, 1) if not is_free[side]] or [0]
    state = [*map(_placeholder, dtypes)] if len(guarded) == 2 else traced(1 - guarded[0])
    for side in guarded:
        state = when(~predicate if side else predicate, functools.partial(traced, side), state)
    return _shaped(state, [a.shape.most_specific_compatible_shape(b.shape) for a, b in zip(*seen)])


def _placeholder(dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.OptionalNone() if dtype == tf.variant else tf.zeros([], dtype)


def _shaped(tensors: Sequence[tf.Tensor], shapes: Shapes) -> State:
    for tensor, shape in zip(tensors, shapes, strict=True):
        tensor.set_shape(shape)
    return list(tensors)
