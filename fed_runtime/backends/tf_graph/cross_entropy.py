"""The cross-entropy over many classes. TensorFlow's own kernel takes one exponential at a time."""

from collections.abc import Sequence

from fed_core.imports import tf
from fed_runtime.backends.tf_graph import kernels
from fed_runtime.ir.nodes import Node

_MANY_CLASSES = 256


def by_log_softmax(node: Node, inputs: Sequence[tf.Tensor]) -> tf.Operation | None:
    """Emits the losses and their gradients, if there are enough classes to pay for more ops."""
    if node.op != "SparseSoftmaxCrossEntropyWithLogits" or node.dtypes[0] != tf.float32:
        return None
    logits, labels = inputs
    if (kernels.likely_width(logits) or 0) < _MANY_CLASSES:
        return None
    count, classes = tf.unstack(tf.shape(logits, labels.dtype), 2)
    wrong = tf.where((labels < 0) | (labels >= classes))[:, 0]
    error = tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(  # Its message explains a wrong label.
        features=tf.gather(logits, wrong), labels=tf.gather(labels, wrong)
    )
    labels += tf.cast(tf.reduce_sum(error.loss), labels.dtype)  # Adds 0, once the check has run.
    places = tf.stack([tf.range(count), labels], 1)
    logs = tf.nn.log_softmax(logits)
    losses = -tf.gather_nd(logs, places)
    gradients = tf.exp(logs) - tf.one_hot(labels, tf.shape(logits)[1])
    return tf.identity_n([losses, gradients])[0].op
