import collections

import pytest

from fed_core.imports import tf, tff


class Regression(tff.learning.models.VariableModel):
    """A model as TFF's own algorithms take it: its weights and its metrics are variables."""

    input_spec = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
    trainable_variables, non_trainable_variables, local_variables = (), (), ()

    def __init__(self):
        self.trainable_variables = tf.Variable(tf.fill([3, 1], 0.1)), tf.Variable(tf.zeros([1]))
        self.local_variables = [tf.Variable(0.0, trainable=False) for _ in range(2)]

    def predict_on_batch(self, x, training=True):
        kernel, bias = self.trainable_variables
        return tf.nn.bias_add(x @ kernel, bias)

    @tf.function
    def forward_pass(self, batch_input, training=True):
        x, y = batch_input
        predictions, (error, count) = self.predict_on_batch(x), self.local_variables
        error.assign_add(tf.reduce_sum(tf.abs(predictions - y)))
        count.assign_add(tf.cast(len(x), tf.float32))
        loss = tf.reduce_mean(tf.square(predictions - y))
        return tff.learning.models.BatchOutput(loss, predictions, len(x))

    def report_local_unfinalized_metrics(self):
        return collections.OrderedDict(error=[each.read_value() for each in self.local_variables])

    def metric_finalizers(self):
        return collections.OrderedDict(error=lambda sums: sums[0] / sums[1])

    def reset_metrics(self):
        for each in self.local_variables:
            each.assign(0.0)


@pytest.fixture
def variable_model():
    """A `model_fn` for TFF's own algorithms, whose `from_keras_model` needs Keras 2."""
    return Regression
