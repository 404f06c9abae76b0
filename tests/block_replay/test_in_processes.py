"""The optimizers inside our FedAvg and TFF's, on both runtimes."""

import functools

import numpy as np
import pytest
import sklearn.datasets
import stock_models

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff

sgd = tff.learning.optimizers.build_sgdm
SPEC = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1]))
LOSS = keras.losses.MeanSquaredError()
REPLAYS = {
    "gaussian": lambda: block_replay.GaussianReplay(2, seed=0),
    "covariance": lambda: block_replay.CovarianceReplay(2),
}
each_replay = pytest.mark.parametrize("replay", REPLAYS.values(), ids=REPLAYS)


def line():
    return keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros", input_dim=2)])


def fed_avg(server, **options):
    return simple_fedavg.build_fed_avg(
        line, LOSS, SPEC, client_optimizer=sgd(0.1), server_optimizer=server, **options
    )


def cohort(seed, count=2):
    rows = np.random.default_rng(seed).normal(size=(count, 4, 3)).astype(np.float32)
    return [fed_runtime.batched((client[:, :2], client[:, 2:]), 2) for client in rows]


def train(process):
    state = process.initialize()
    for done, block in enumerate([1, 1, 0, 0, 1, 1, 0]):
        state = block_replay.change_block(process, state, block, size=1 + 2 * block)
        state = process.next(state, cohort(done)).state
    return state


def flat(nest):
    return np.concatenate([np.ravel(leaf) for leaf in tf.nest.flatten(nest)])


def weights_after_training(process):
    state = train(process)
    return flat([state.global_model_weights, block_replay.averaged_weights(process, state)])


@functools.cache
def stock_process_and_our_weights(replay):
    server = block_replay.CycleAverage(4, replay())
    stock_line = stock_models.linear(SPEC)
    stock = tff.learning.algorithms.build_weighted_fed_avg(stock_line, sgd(0.1), server)
    return stock, weights_after_training(fed_avg(server))


@each_replay
def test_our_fed_avg_agrees_with_stock_fed_avg(replay, on_each_runtime):
    stock, ours = stock_process_and_our_weights(replay)
    with on_each_runtime():
        expected = weights_after_training(stock)
    assert np.all(expected != 0)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@each_replay
def test_change_block_is_set_hparams_and_invalid_clients_leave_the_memory(replay):
    process = fed_avg(replay())
    state = train(process)
    hparams = process.get_hparams(state)
    hparams["finalizer"].update(block=1, block_size=7)
    changed = block_replay.change_block(process, state, 1, 7)
    np.testing.assert_array_equal(flat(changed), flat(process.set_hparams(state, hparams)))

    broken = fed_runtime.batched((np.full((2, 2), np.nan, "f"), np.ones((2, 1), "f")), 2)
    after = process.next(changed, [broken]).state
    np.testing.assert_array_equal(flat(after.finalizer), flat(changed.finalizer))

    hparams["finalizer"].update(block=2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="block must be from 0 to 1"):
        process.next(process.set_hparams(state, hparams), cohort(0))


@pytest.mark.parametrize("replay", [block_replay.GaussianReplay, block_replay.CovarianceReplay])
def test_the_remembered_mean_is_unbiased_though_some_rounds_select_nobody(replay):
    still = sgd(0.0)  # The weights stay, so every round has the same true update.
    clients, rounds = cohort(0, count=4), 400
    plain = fed_avg(None)
    truth = -flat(plain.next(plain.initialize(), clients).state.global_model_weights)

    process = fed_avg(
        replay(2, still), aggregator=simple_fedavg.ImportanceSamplingFactory(1, seed=0)
    )
    state, means, nobody = process.initialize(), [], 0
    for _ in range(rounds):
        state, metrics = process.next(state, clients)
        nobody += metrics["clients_uploaded"] == 0
        memory = state.finalizer.active
        means.append(memory.mean if hasattr(memory, "mean") else memory.update)
    updates = np.diff(np.arange(1, rounds + 1)[:, None] * means, axis=0)
    tolerance = 3 * updates.std(0) / np.sqrt(rounds)
    assert memory.rounds == rounds
    assert np.all(abs(means[-1] - truth) < tolerance)
    assert np.any(abs(means[-1] * rounds / (rounds - nobody) - truth) > tolerance)  # If skipped.


def test_replay_recovers_what_fed_avg_forgets_under_sampling_and_drive():
    x, y = sklearn.datasets.load_digits(return_X_y=True)
    x, y = np.float32(x / 16), np.int32(y)

    def accuracy(server):
        drive = compression.CompressedMeanFactory(compression.Drive(), seed=0)
        process = simple_fedavg.build_fed_avg(
            lambda: keras.Sequential([keras.layers.Dense(10, input_dim=64)]),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            (tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int32)),
            client_optimizer=sgd(0.5),
            server_optimizer=server,
            aggregator=simple_fedavg.ImportanceSamplingFactory(3, drive, seed=0),
            seed=0,
        )
        state, rng = process.initialize(), np.random.default_rng(0)
        for block in np.repeat([0, 1, 2, 3, 4] * 2, 15):
            rows = np.flatnonzero(y[:1400] // 2 == block)
            if server:
                state = block_replay.change_block(process, state, block, len(rows))
            clients = [fed_runtime.batched((x[r], y[r]), 10) for r in rng.choice(rows, (6, 30))]
            state = process.next(state, clients).state
        kernel, bias = process.get_model_weights(state).trainable
        return np.mean(np.argmax(x[1400:] @ kernel + bias, 1) == y[1400:])

    assert accuracy(block_replay.CovarianceReplay(5)) > accuracy(None) + 0.1
