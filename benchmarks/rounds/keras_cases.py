"""The workloads in Keras, for fedlean, stock TFF and `fit`: the shared ones, and wider ones."""

import collections
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import keras_deep_models
import measure
import workloads

Arrays = tuple[np.ndarray, np.ndarray]
keras = tf.keras  # Keras 3, or under TF_USE_LEGACY_KERAS=1 the Keras 2 that stock TFF needs.
layers = keras.layers


class Case(NamedTuple):
    """A workload with its model and data. Models output logits."""

    workload: workloads.Workload
    model_fn: Callable[[], keras.Model]
    clients: list[Arrays]
    test: Callable[[], Arrays] = lambda: workloads.fashion_mnist("t10k")
    optimizer: str = "sgdm"

    @property
    def input_spec(self) -> Any:
        """The specs of one batch."""
        return tuple(tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in self.clients[0])

    def train(self, process: Any, batches: Callable, rounds: int, watch: measure.Stopwatch) -> Any:
        """Runs a warm-up round and `rounds` more, and returns the weights."""
        state = process.initialize()
        for round_num in range(rounds + 1):
            cohort = workloads.cohort(self.workload, round_num)
            data = [batches(self.clients[i], self.workload.batch_size) for i in cohort]
            state = process.next(state, data).state
            watch.end_round()
        watch.stop()
        return process.get_model_weights(state)

    def accuracy(self, weights: Any) -> float:
        """Returns the test accuracy of TFF's `ModelWeights`."""
        model = self.model_fn()
        weights.assign_weights_to(model)
        features, labels = self.test()
        return float(np.mean(model.predict(features, 100, verbose=0).argmax(-1) == labels))


def loss() -> keras.losses.Loss:
    """Returns the loss of every workload."""
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def shared_model(name: str, classes: int = 10) -> keras.Model:
    """Returns a model with the starting weights that every system shares."""
    stack, dense = [layers.Input((28, 28, 1))], []
    *hidden, (last, _) = measure.initial_layers(name)
    for kernel, _ in hidden:
        options = {"activation": "relu", "kernel_initializer": keras.initializers.Constant(kernel)}
        if kernel.ndim == 4:
            stack += [layers.Conv2D(kernel.shape[-1], 5, padding="same", **options)]
            stack += [layers.MaxPool2D()]
        else:
            dense += [layers.Dense(kernel.shape[-1], **options)]
    start = keras.initializers.Constant(np.resize(last, (len(last), classes)))
    dense += [layers.Dense(classes, kernel_initializer=start, dtype="float32")]
    return keras.Sequential([*stack, layers.Flatten(), *dense])


def _seeded(build: Callable[[], list[Any]]) -> Callable[[], keras.Model]:
    def model_fn() -> keras.Model:
        keras.utils.set_random_seed(0)
        return keras.Sequential(build())

    return model_fn


def _generated(workload: workloads.Workload, **options: Any) -> Case:
    deep = keras_deep_models.MODELS.get(workload.model)
    options.setdefault("model_fn", deep or (lambda: shared_model(workload.model)))
    options.setdefault("test", lambda: workloads.test_set(workload))
    return Case(workload, clients=workloads.clients(workload), **options)


def _batch_norm() -> Case:
    def build() -> list[Any]:
        stack = [layers.Input((28, 28, 1))]
        for filters in (8, 16):
            stack += [layers.Conv2D(filters, 3), layers.BatchNormalization(momentum=0.8)]
            stack += [layers.ReLU(), layers.MaxPool2D()]
        return [*stack, layers.Flatten(), layers.Dense(10)]

    return _generated(workloads.Workload("", 500, 32, 100, 20, 0.05), model_fn=_seeded(build))


def _separable() -> Case:
    def build() -> list[Any]:
        stack = [layers.Input((28, 28, 1)), layers.Conv2D(16, 3, 2, activation="relu")]
        stack += [layers.SeparableConv2D(32, 3, activation="relu"), layers.AveragePooling2D(2)]
        return [*stack, layers.Flatten(), layers.Dropout(0.25), layers.Dense(10)]

    return _generated(workloads.Workload("", 500, 32, 100, 20, 0.05), model_fn=_seeded(build))


def _layer_norm() -> Case:
    def build() -> list[Any]:
        stack = [layers.Input((28, 28, 1)), layers.Reshape((28, 28))]
        for pool in (layers.MaxPool1D(), layers.GlobalMaxPool1D()):
            stack += [layers.Conv1D(30, 3), layers.LayerNormalization(), pool]
        return [*stack, layers.Dense(10)]

    return _generated(workloads.Workload("", 500, 32, 100, 20, 0.001), model_fn=_seeded(build))


def _table() -> Case:
    rng = np.random.default_rng(0)
    truth = rng.normal(size=20)

    def rows(count: int) -> Arrays:
        features = rng.normal(size=(count, 20)).astype(np.float32)
        return features, (features @ truth + rng.normal(size=count) > 0).astype(np.int32)

    clients = [rows(1 + int(rng.lognormal(3.7, 0.6))) for _ in range(1000)]
    build = lambda: [layers.Input([20]), layers.Dense(32, "relu"), layers.Dense(2)]
    workload = workloads.Workload("", 1000, 200, 50, 16, 0.05)
    return Case(workload, _seeded(build), clients, lambda: rows(5000))


def _gru() -> Case:
    speeches = collections.defaultdict(str)
    for speech in Path(os.environ["SHAKESPEARE"]).read_text().split("\n\n"):
        speaker, _, text = speech.partition(":\n")
        speeches[speaker] += text
    clients = []
    for text in speeches.values():
        codes = np.frombuffer(text.encode("ascii")[: 128 * 6], np.uint8).astype(np.int32)
        if len(rows := codes[: len(codes) // 6 * 6].reshape(-1, 6)):
            clients.append((rows[:, :5].copy(), rows[:, 5].copy()))
    test = tuple(np.concatenate(parts) for parts in zip(*clients[:30]))

    def build() -> list[Any]:
        text = layers.Input([5], dtype="int32")
        return [text, layers.Embedding(128, 8), layers.GRU(256), layers.Dense(128)]

    workload = workloads.Workload("", len(clients) - 30, 32, 128, 8, 0.5)
    return Case(workload, _seeded(build), clients[30:], lambda: test)


def _femnist() -> Case:
    def read(split: str) -> list[Arrays]:
        files = sorted(Path(os.environ["FEMNIST"], split).glob("*.json"))
        users = [u for f in files for u in json.loads(f.read_text())["user_data"].values()]
        images = lambda user: 1 - np.array(user["x"], np.float32).reshape(-1, 28, 28, 1)
        return [(images(user), np.array(user["y"], np.int32)) for user in users]

    clients = read("train")
    test = lambda: tuple(np.concatenate(parts) for parts in zip(*read("test")))
    workload = workloads.Workload("cnn", len(clients), min(16, len(clients)), 150, 20, 0.05)
    return Case(workload, lambda: shared_model("cnn", 62), clients, test)


def _equal_clients(count: int) -> Case:
    images, labels = workloads.fashion_mnist()
    clients = list(zip(*(np.split(a[: 5000 * count].copy(), count) for a in (images, labels))))
    workload = workloads.Workload("mlp", count, count, 5000, 32, 0.05)
    return Case(workload, lambda: shared_model("mlp"), clients)


WIDER: dict[str, Callable[[], Case]] = {
    "gru": _gru,
    "femnist": _femnist,
    "batch_norm": _batch_norm,
    "separable": _separable,
    "layer_norm": _layer_norm,
    "table": _table,
    "adam": lambda: _generated(
        workloads.Workload("mlp", 500, 100, 100, 20, 0.001), optimizer="adam"
    ),
    "large_clients": lambda: _equal_clients(10),
    "one_client": lambda: _equal_clients(1),
}
NAMES = [*workloads.WORKLOADS, *WIDER]


def load(name: str) -> Case:
    """Returns a workload by its name."""
    return WIDER[name]() if name in WIDER else _generated(workloads.WORKLOADS[name])
