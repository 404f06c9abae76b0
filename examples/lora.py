"""Adapts a frozen model to the clients' data with LoRA, so that only the adapters travel.

Hu et al., LoRA: Low-Rank Adaptation of Large Language Models, 2021. The base stands in for a
downloaded model: it is trained here on upright digits, and the clients' digits are mirrored.
"""

import numpy as np
from sklearn.neural_network import MLPClassifier

import fed_data
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tff

RANK, ROUNDS = 4, 40


class LoraDense(keras.layers.Layer):
    """Computes x(W + AB) + b, and trains A and B alone. B starts at 0, which gives the base."""

    def __init__(self, kernel, bias):
        super().__init__()
        self.kernel = keras.Variable(kernel, dtype="float32", trainable=False)
        self.bias = keras.Variable(bias, dtype="float32", trainable=False)
        self.down = self.add_weight((kernel.shape[0], RANK), "glorot_uniform", name="down")
        self.up = self.add_weight((RANK, kernel.shape[1]), "zeros", name="up")

    def call(self, x):
        return x @ self.kernel + x @ self.down @ self.up + self.bias


data = fed_data.load_dataset("digits", partition="iid", num_clients=20)
own_rows = list(data.clients.items())
x, y = map(np.concatenate, zip(*(rows for _, rows in own_rows[:10])))  # These are public.
base = MLPClassifier((128, 128), learning_rate_init=0.01, tol=0.01, random_state=0)
base.fit(x.reshape(-1, 64), y)


def model_fn():
    first, second, last = map(LoraDense, base.coefs_, base.intercepts_)
    flatten, relu = keras.layers.Flatten(), keras.layers.ReLU
    return keras.Sequential([keras.Input((8, 8, 1)), flatten, first, relu(), second, relu(), last])


def mirrored(rows):
    return np.flip(rows[0], 2).copy(), rows[1]


def accuracy(model):
    images, labels = mirrored(data.test)
    return np.mean(np.argmax(model(images), 1) == labels)


process = simple_fedavg.build_fed_avg(
    model_fn,
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    data.input_spec,
    client_optimizer=tff.learning.optimizers.build_adam(0.01),
    seed=0,
)
clients = {name: fed_runtime.batched(mirrored(rows), 10) for name, rows in own_rows[10:]}
records = []
state = simple_fedavg.Trainer(process, clients, ROUNDS, sinks=[records.append]).run()

adapted, last = simple_fedavg.to_keras_model(model_fn, state), records[-1].row
print(
    f"Test accuracy {accuracy(model_fn()):.1%} for the base, and {accuracy(adapted):.1%} adapted."
)
# Frozen weights go once to each client, and are counted apart from the rounds' bytes.
print(f"Set-up: {last['setup_bytes']} bytes. Each round: {last['downlink_bytes']} bytes down.")
