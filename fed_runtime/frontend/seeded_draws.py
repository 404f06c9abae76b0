"""TensorFlow's stateful random ops, where they have a seed, as the native executor runs them.

There a seeded op inside a function starts its stream afresh in each call of a computation. Here one
kernel would serve every client, in an order that changes from run to run. So each call gets a
counter of its own, and the same numbers are drawn without state. An op at the server that is in no
function keeps its kernel, whose stream goes on from call to call on both runtimes.
"""

from collections.abc import Mapping
from typing import Any

from fed_core import private
from fed_core.imports import tf

_STATELESS = {
    "RandomStandardNormal": tf.raw_ops.StatelessRandomNormalV2,
    "RandomUniform": tf.raw_ops.StatelessRandomUniformV2,
    "RandomUniformInt": tf.raw_ops.StatelessRandomUniformIntV2,
    "TruncatedNormal": tf.raw_ops.StatelessTruncatedNormalV2,
}
_STRIDE = 256  # How far the stateful kernels advance Philox for each value.


def is_seeded(op: str, attrs: Mapping[str, Any]) -> bool:
    """Tells whether `draw` replaces this op."""
    return op in _STATELESS and bool(attrs["seed"].i or attrs["seed2"].i)


def new_counter() -> tf.Tensor:
    """Returns the handle of a new variable at 0."""
    name = private.eager_context.anonymous_name()
    handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=name)
    zero = tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(0, tf.int64))
    with tf.control_dependencies([zero]):
        return tf.identity(handle)


def draw(
    op: str, attrs: Mapping[str, Any], counter: tf.Tensor, shape: tf.Tensor, *bounds: tf.Tensor
) -> tf.Tensor:
    """Returns the op's next values, and advances `counter`."""
    place = tf.raw_ops.ReadVariableOp(resource=counter, dtype=tf.int64)
    step = _STRIDE * tf.reduce_prod(tf.cast(shape, tf.int64))
    options = dict(zip(("minval", "maxval"), bounds)) or {"dtype": attrs["dtype"].type}
    with tf.control_dependencies(
        [tf.raw_ops.AssignVariableOp(resource=counter, value=place + step)]
    ):
        return _STATELESS[op](
            shape=shape,
            key=tf.bitcast(tf.constant([attrs["seed"].i], tf.int64), tf.uint64),
            counter=tf.bitcast(tf.stack([place, attrs["seed2"].i]), tf.uint64),
            alg=tf.random.Algorithm.PHILOX.value,
            **options,
        )
