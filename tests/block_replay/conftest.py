import numpy as np
import pytest

import block_replay
from fed_core.imports import tf


def as_tensors(state):
    return tf.nest.map_structure(tf.convert_to_tensor, state)


class Driver:
    """Steps an optimizer by hand, on one tensor."""

    def __init__(self, optimizer, weights):
        self.start = tf.constant(weights, tf.float32)
        self._first = as_tensors(optimizer.initialize(tf.TensorSpec(self.start.shape)))
        arguments = self._first, self.start, self.start
        self._next = tf.function(optimizer.next, autograph=False).get_concrete_function(*arguments)
        self.reset()

    def reset(self):
        self.state, self.weights = self._first, self.start.numpy()

    def step(self, update, block=None, size=1):
        """Returns how far the weights went down."""
        if block is not None:
            self.state = as_tensors(block_replay.change_block(None, self.state, block, size))
        before = self.weights
        update = np.broadcast_to(np.float32(update), before.shape)
        self.state, weights = self._next(self.state, tf.constant(before), tf.constant(update))
        self.weights = weights.numpy()
        return before - self.weights


@pytest.fixture(scope="session")
def drive():
    return Driver
