"""Digits 0 to 4 arrive by day and 5 to 9 by night. FedAvg forgets one half; replay does not."""

import numpy as np
import sklearn.datasets

import block_replay
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff

ROUNDS_PER_BLOCK, VISITS, TRAINING_ROWS = 20, 4, 1400

images, labels = sklearn.datasets.load_digits(return_X_y=True)
images, labels = np.float32(images / 16), np.int32(labels)
blocks = [np.flatnonzero(labels[:TRAINING_ROWS] // 5 == block) for block in (0, 1)]


def train(replay: block_replay.CovarianceReplay | None) -> tff.learning.models.ModelWeights:
    """Returns the weights at the end of the second night."""
    process = simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.Input([64]), keras.layers.Dense(10)]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int32)),
        client_optimizer=tff.learning.optimizers.build_sgdm(0.5),
        server_optimizer=replay,
        seed=0,
    )
    state, rng = process.initialize(), np.random.default_rng(0)
    for visit in range(VISITS):
        block = visit % 2
        if replay:
            state = block_replay.change_block(process, state, block, size=len(blocks[block]))
        for _ in range(ROUNDS_PER_BLOCK):
            clients = rng.choice(blocks[block], (4, 50))
            cohort = [fed_runtime.batched((images[rows], labels[rows]), 10) for rows in clients]
            state = process.next(state, cohort).state
    return process.get_model_weights(state)


for name, replay in [("FedAvg", None), ("replay", block_replay.CovarianceReplay(num_blocks=2))]:
    kernel, bias = train(replay).trainable
    truth = labels[TRAINING_ROWS:]
    right = np.argmax(images[TRAINING_ROWS:] @ kernel + bias, axis=1) == truth
    print(f"{name}: day {right[truth < 5].mean():.0%}, night {right[truth >= 5].mean():.0%}")
