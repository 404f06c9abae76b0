"""A model in TFF's own form, for TFF's own algorithms."""

import numpy as np

from fed_core.imports import tf, tff


def linear(spec, start=0.0):
    """A dense layer with one output, under the mean squared error. Its kernel starts at `start`."""
    weights = np.full([spec[0].shape[1], 1], start, np.float32), np.zeros([1], np.float32)

    @tf.function
    def predict(model_weights, x, training=True):
        kernel, bias = model_weights[0]
        return x @ kernel + bias

    def loss(output, label, sample_weight=None):
        return tf.reduce_mean(tf.square(output - label))

    return tff.learning.models.FunctionalModel(
        initial_weights=(weights, ()), predict_on_batch_fn=predict, loss_fn=loss, input_spec=spec
    )
