"""Reproduces TFF's native executor for TensorFlow's stateful random ops that have a seed.

On that executor, a seeded op inside a function restarts its stream in each call of a computation.
In this runtime one kernel would serve every client, in an order that varies between runs. So each
call gets its own counter and uses a stateless op, which gives the same numbers where TensorFlow has
a matching one. An op at the server that is outside any function keeps its stateful kernel, whose
stream continues from call to call on both runtimes.
"""

from collections.abc import Mapping
from typing import Any

from fed_core import random_ops, seeds
from fed_core.compat import private
from fed_core.imports import tf

_STRIDE = 256  # How far the stateful kernels advance Philox for each value.


def is_seeded(op: str, attrs: Mapping[str, Any]) -> bool:
    """Tells whether `draw` replaces this op."""
    return (
        random_ops.is_random(op) and "seed2" in attrs and bool(attrs["seed"].i or attrs["seed2"].i)
    )


def new_counter() -> tf.Tensor:
    """Returns the handle of a new variable at 0."""
    name = private.eager_context.anonymous_name()
    handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=name)
    zero = tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(0, tf.int64))
    with tf.control_dependencies([zero]):
        return tf.identity(handle)


def draw(op: str, attrs: Mapping[str, Any], counter: tf.Tensor, *inputs: tf.Tensor) -> Any:
    """Returns the op's next values, and advances `counter`."""
    same_stream = random_ops.look_up(op).same_stream
    place = tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int64)
    step = _STRIDE * tf.reduce_prod(tf.cast(inputs[0], tf.int64)) if same_stream else 1
    key = tf.constant([attrs["seed"].i], tf.int64)
    position = tf.stack([place, attrs["seed2"].i])
    advanced = tf.raw_ops.AssignVariableOp(resource=counter, value=place + step)
    with tf.control_dependencies([advanced]):
        if not same_stream:
            return random_ops.draw(op, seeds.fold_in(position, key), attrs, inputs)
        options = dict(zip(("minval", "maxval"), inputs[1:])) or {"dtype": attrs["dtype"].type}
        return same_stream(
            shape=inputs[0],
            key=tf.bitcast(key, tf.uint64),
            counter=tf.bitcast(position, tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            **options,
        )
