"""Error feedback and EF21 in whole rounds, on clients whose losses are ‖√a·(w - b)‖²/2."""

import functools

import numpy as np
import pytest

import block_replay
import compression
import fed_runtime
import simple_fedavg
from compression import Ef21Factory, ErrorFeedbackFactory
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

SGD = tff.learning.optimizers.build_sgdm
WIDTH, RATE = 6, 0.1
rng = np.random.default_rng(0)
CURVATURES, TARGETS = rng.uniform(0.5, 2, (4, WIDTH)), rng.normal(size=(4, WIDTH))
COPIES = np.array([1, 3, 2, 5])  # Of its rows, which gives each client another weight.
OPTIMUM = (COPIES @ (CURVATURES * TARGETS)) / (COPIES @ CURVATURES)
COHORTS = [[0, 1], [1, 2, 3], [0, 3], [2], [3, 1], [0, 1, 2, 3]]
TOP_TWO = compression.TopK(2 / WIDTH)
KINDS = [ErrorFeedbackFactory, Ef21Factory]


def client(i, scale=1.0):
    x = np.tile(np.diag(np.sqrt(CURVATURES[i] * WIDTH / 2)), (COPIES[i], 1))
    rows = x.astype("f"), (scale * x @ TARGETS[i])[:, None].astype("f")
    return fed_runtime.batched(rows, len(x))


CLIENTS = list(map(client, range(4)))


def build(aggregator, **options):
    layer = lambda: keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    spec = (tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None, 1]))
    model_fn = lambda: keras.Sequential([layer()])
    options = {"client_optimizer": SGD(RATE), "aggregator": aggregator} | options
    return simple_fedavg.build_fed_avg(model_fn, "mse", spec, **options)


@functools.cache
def sampled(kind):
    inner = kind(TOP_TWO, seed=0, measure_error=True)
    return build(simple_fedavg.ImportanceSamplingFactory(2, inner, max_iterations=0, seed=0))


def train(process, cohort, rounds, **options):
    """Returns the weights after each round, and each round's metrics."""
    path, records = [], []

    def note(state):
        path.append(state.global_model_weights.trainable[0].ravel())
        return {}

    options |= {"evaluate": note, "rounds_per_eval": 1, "sinks": [records.append]}
    simple_fedavg.Trainer(process, cohort, rounds, progress=False, **options).run()
    return np.array(path[1:]), [record.metrics for record in records[1:]]


def cohort(number):
    return {i: CLIENTS[i] for i in COHORTS[number - 1]}


def top_two(x):
    return np.where(abs(x) >= np.sort(abs(x))[-2], x, 0)


def reference(kind, metrics):
    """Returns the weights and bytes of each round. It takes the sampler's draws from `metrics`."""
    w, kept, seen = np.zeros(WIDTH), np.zeros((4, WIDTH)), np.zeros(4)
    fixed = 4 + (5 if kind is Ef21Factory else 4)  # The sampler's norm, the weight, EF21's flag.
    for ids, each in zip(COHORTS, (m["clients"] for m in metrics)):
        total, seen[ids], sent = np.zeros(WIDTH), COPIES[ids], fixed * len(each["valid"])
        for i, p, uplink in zip(ids, each["probability"], each["uplink_bytes"]):
            if uplink == fixed:
                continue
            update = RATE * CURVATURES[i] * (w - TARGETS[i])
            offer = update - kept[i] if kind is Ef21Factory else update / p + kept[i]
            kept[i] = kept[i] + top_two(offer) if kind is Ef21Factory else offer - top_two(offer)
            total += COPIES[i] * top_two(offer)
            sent += 4 + len(TOP_TWO.encode([np.float32(offer)[:, None]], [0, 0]))
        w = w - (seen @ kept / seen.sum() if kind is Ef21Factory else total / COPIES[ids].sum())
        yield w, sent


@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_numpy_on_both_runtimes_beside_a_bad_client(kind, on_native):
    def with_bad_client(number):  # It has a state by then, which must stay.
        return cohort(number) | ({0: client(0, np.nan)} if number == 2 else {})

    path, metrics = train(sampled(kind), with_bad_client, len(COHORTS))
    expected, sent = zip(*reference(kind, metrics))
    np.testing.assert_allclose(path, expected, atol=1e-6)
    assert tuple(m["uplink_bytes"] for m in metrics) == sent
    assert [m["clients_dropped"] for m in metrics] == [0, 1, 0, 0, 0, 0]
    assert 0 < sum(m["clients_uploaded"] for m in metrics) < sum(map(len, COHORTS))
    assert metrics[0]["aggregator"]["aggregate_error"] > 0
    with on_native():
        np.testing.assert_allclose(train(sampled(kind), with_bad_client, 2)[0], path[:2], atol=1e-6)


def test_under_sampling_ef21_reaches_the_optimum():
    np.testing.assert_allclose(train(sampled(Ef21Factory), CLIENTS, 150)[0][-1], OPTIMUM, atol=1e-4)


def test_under_sampling_classic_feedback_circles_the_optimum():
    path = train(sampled(ErrorFeedbackFactory), CLIENTS, 500)[0][100:]
    means = path.reshape(10, -1, WIDTH).mean(1)  # Of stretches far longer than the path's memory.
    standard_error = means.std(0, ddof=1) / np.sqrt(len(means))
    assert standard_error.max() < 0.05
    np.testing.assert_array_less(abs(means.mean(0) - OPTIMUM), 4 * standard_error)


def test_an_unbiased_codec_whose_error_exceeds_its_input_converges():
    process = build(Ef21Factory(compression.RandK(2 / WIDTH), seed=0))  # ω = 2.
    np.testing.assert_allclose(train(process, CLIENTS, 150)[0][-1], OPTIMUM, atol=1e-4)


def test_with_replay_and_sampling_the_absent_block_is_not_forgotten():
    feedback = ErrorFeedbackFactory(TOP_TWO, seed=0)
    process = build(
        simple_fedavg.UniformSamplingFactory(1.5, feedback, seed=0),
        server_optimizer=block_replay.GaussianReplay(2, SGD(0.3), seed=0),
    )
    blocks, block = [[0, 1], [2, 3]], lambda number: (number - 1) // 20 % 2

    def switch(state, number):
        size = COPIES[blocks[block(number)]].sum()
        return block_replay.change_block(process, state, block(number), size)

    day_or_night = lambda number: {i: CLIENTS[i] for i in blocks[block(number)]}
    path = train(process, day_or_night, 240, before_round=switch)[0]
    night = np.average(TARGETS[2:], 0, COPIES[2:, None] * CURVATURES[2:])
    assert np.linalg.norm(path[-40:].mean(0) - OPTIMUM) < np.linalg.norm(night - OPTIMUM) / 3


def test_tffs_wrappers_are_refused_for_they_carry_no_state():
    with pytest.raises(UserError, match="clip by clip_norm"):
        build(tff.aggregators.clipping_factory(1.0, ErrorFeedbackFactory(TOP_TWO)))
