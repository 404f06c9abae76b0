"""Moves an ordinary TFF script over to fedlean. Each step is useful without the next.

TFF's own algorithms take Keras 2 models, so the first two steps need fedlean's extra `keras2`.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # `tf.keras` is now Keras 2. `keras` is still Keras 3.

import numpy as np

import compression
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff  # The usual modules, without their false errors.

features = np.random.default_rng(0).normal(size=(20, 30, 200)).astype(np.float32)
clients = [(x, x[:, :1] - x[:, 1:2]) for x in features]
datasets = [tf.data.Dataset.from_tensor_slices(client).batch(10) for client in clients]
spec, loss = datasets[0].element_spec, tf.keras.losses.MeanSquaredError()
sgd = tff.learning.optimizers.build_sgdm(0.02)


def tff_model() -> tff.learning.models.VariableModel:
    model = tf.keras.Sequential([tf.keras.Input([200]), tf.keras.layers.Dense(1)])
    return tff.learning.models.from_keras_model(model, loss, spec)


def keras_model() -> keras.Model:
    return keras.Sequential([keras.Input([200]), keras.layers.Dense(1)])


def train(process: tff.learning.templates.LearningProcess, data: list) -> dict:
    state = process.initialize()
    for _ in range(20):
        state, metrics = process.next(state, data)
    return metrics


# 1. With any of our packages imported, the script as it was runs on the local runtime.
stock = tff.learning.algorithms.build_weighted_fed_avg(tff_model, sgd)
print("stock: loss", train(stock, datasets)["client_work"]["train"]["loss"])

# 2. Our methods plug into TFF's algorithm.
drive = compression.CompressedMeanFactory(compression.Drive(), seed=0)
stock = tff.learning.algorithms.build_weighted_fed_avg(tff_model, sgd, model_aggregator=drive)
print("stock with DRIVE: bytes a round", train(stock, datasets)["aggregator"]["uplink_bytes"])

# 3. Our FedAvg takes a Keras 3 model as it is, and arrays in place of datasets.
ours = simple_fedavg.build_fed_avg(keras_model, "mse", spec, client_optimizer=sgd, aggregator=drive)
metrics = train(ours, [fed_runtime.batched(client, 10) for client in clients])
print("fedlean: loss", metrics["train"]["loss"], "bytes in all", metrics["total_uplink_bytes"])
