import collections

import numpy as np
import pytest
import stock_models

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

SGD = tff.learning.optimizers.build_sgdm
SPEC = (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1]))
MODEL_BYTES = 4 * (3 + 1)
rng = np.random.default_rng(0)
ARRAYS = [tuple(rng.normal(size=(n, d)).astype("f") for d in (3, 1)) for n in (5, 2, 9, 5)]
CLIENTS = [fed_runtime.batched(client, 2) for client in ARRAYS]
EMPTY = fed_runtime.batched((ARRAYS[0][0][:0], ARRAYS[0][1][:0]), 2)
BROKEN = fed_runtime.batched((ARRAYS[0][0] * np.inf, ARRAYS[0][1]), 2)


def linear():
    start = keras.initializers.Constant(0.1)
    return keras.Sequential([keras.layers.Dense(1, kernel_initializer=start, input_dim=3)])


def build(model_fn=linear, **options):
    options.setdefault("client_optimizer", SGD(0.1))
    return simple_fedavg.build_fed_avg(model_fn, keras.losses.MeanSquaredError(), SPEC, **options)


def train(process, data=CLIENTS, rounds=3):
    state = process.initialize()
    for _ in range(rounds):
        state = process.next(state, data).state
    return np.concatenate([w.ravel() for w in state.global_model_weights.trainable])


def reference(by_examples=True, mu=0.0, decay=0.0, clip=np.inf):
    server = np.array([0.1, 0.1, 0.1, 0.0])
    for _ in range(3):
        updates = []
        for client in CLIENTS:
            w = server.copy()
            for x, y in client:
                x = np.c_[x, np.ones(len(x))]
                w -= 0.1 * (2 * x.T @ (x @ w - y[:, 0]) / len(x) + mu * (w - server) + decay * w)
            updates.append((server - w) * min(1, clip / np.linalg.norm(server - w)))
        server -= np.average(updates, 0, [len(x) if by_examples else 1 for x, _ in ARRAYS])
    return server


@pytest.fixture(scope="module")
def process():
    return build()


SLICED = [tf.data.Dataset.from_tensor_slices(client).batch(2) for client in ARRAYS]
MIXED = [CLIENTS[0], list(CLIENTS[1]), SLICED[2], SLICED[3].prefetch(1)]


@pytest.fixture(scope="module")
def stock():
    return tff.learning.algorithms.build_weighted_fed_avg(stock_models.linear(SPEC, 0.1), SGD(0.1))


def test_every_form_of_data_agrees_with_numpy_and_stock(process, stock):
    forms = CLIENTS, [list(client) for client in CLIENTS], SLICED, MIXED
    for result in [*(train(process, data) for data in forms), train(stock)]:
        np.testing.assert_allclose(result, reference(), atol=1e-5)


def test_the_native_executor_agrees_with_numpy(process, stock, on_native):
    with on_native():
        for result in (train(process, MIXED), train(stock)):
            np.testing.assert_allclose(result, reference(), atol=1e-5)


def test_options_agree_with_numpy():
    process = build(
        client_weighting="uniform", proximal_strength=0.5, weight_decay=0.2, clip_norm=0.3
    )
    expected = reference(by_examples=False, mu=0.5, decay=0.2, clip=0.3)
    np.testing.assert_allclose(train(process), expected, atol=1e-5)


def test_bytes_and_their_totals(process):
    output = process.next(process.next(process.initialize(), CLIENTS).state, [*CLIENTS, EMPTY])
    assert output.metrics["uplink_bytes"] == 4 * MODEL_BYTES + 5 * 4
    assert output.metrics["downlink_bytes"] == 5 * MODEL_BYTES
    assert output.metrics["total_uplink_bytes"] == 8 * MODEL_BYTES + 9 * 4
    assert output.metrics["total_downlink_bytes"].dtype == np.int64
    assert list(output.metrics["clients"]["uplink_bytes"]) == [MODEL_BYTES + 4] * 4 + [4]


def test_bytes_of_a_foreign_aggregator_are_unknown():
    process = build(aggregator=tff.aggregators.UnweightedMeanFactory())
    metrics = process.next(process.initialize(), CLIENTS).metrics
    assert not [name for name in metrics if "bytes" in name]


def test_a_bad_client_costs_only_itself(process):
    data = [EMPTY, *CLIENTS[:2], BROKEN, *CLIENTS[2:]]
    np.testing.assert_allclose(train(process, data), reference(), atol=1e-5)
    metrics = process.next(process.initialize(), data).metrics
    assert (metrics["clients_dropped"], metrics["clients_uploaded"]) == (2, 4)
    assert list(metrics["clients"]["valid"]) == [False, True, True, False, True, True]
    assert np.isfinite(metrics["train"]["loss"]) and metrics["train"]["num_examples"] == 21


def test_only_a_round_without_valid_clients_leaves_the_server_as_it_was():
    nobody = simple_fedavg.UniformSamplingFactory(1e-9, seed=0)
    process = build(server_optimizer=tff.learning.optimizers.build_adam(0.1), aggregator=nobody)
    start = process.initialize()
    for data in ([EMPTY, BROKEN], []):
        state, metrics = process.next(start, data)
        np.testing.assert_equal(state.finalizer, start.finalizer)
        np.testing.assert_equal(state.global_model_weights, start.global_model_weights)
        assert not metrics["model_updated"]
        assert state.client_work["round"] == state.aggregator["round"] == 1
    state, metrics = process.next(start, CLIENTS)
    assert metrics["clients_uploaded"] == 0 and state.finalizer["step"] == 1


def test_hyperparameters_reach_the_clients(process):
    state = process.initialize()
    hparams = process.get_hparams(state)
    hparams["client_work"] = collections.OrderedDict(learning_rate=0.0)
    after = process.next(process.set_hparams(state, hparams), CLIENTS).state
    np.testing.assert_equal(process.get_model_weights(after), process.get_model_weights(state))


def test_runs_under_tffs_training_loop(process):
    state = tff.simulation.run_training_process(process, lambda _: CLIENTS, total_rounds=3)
    np.testing.assert_allclose(state.global_model_weights.trainable[1], reference()[3], atol=1e-5)


def test_evaluation_pools_by_example(process):
    evaluate = simple_fedavg.build_fed_eval(
        linear,
        keras.losses.MeanSquaredError(),
        SPEC,
        metrics_fn=lambda: [keras.metrics.MeanAbsoluteError("mae")],
    )
    scores = evaluate(process.initialize().global_model_weights, CLIENTS)
    errors = [0.1 * x.sum(1) - y[:, 0] for x, y in ARRAYS]
    assert scores["pooled"]["loss"] == pytest.approx(np.mean(np.concatenate(errors) ** 2))
    assert scores["pooled"]["mae"] == pytest.approx(abs(np.concatenate(errors)).mean())
    assert scores["clients"]["mae"] == pytest.approx([abs(e).mean() for e in errors])


def frozen():
    model = linear()
    model.trainable = False
    return model


def normalized():
    return keras.Sequential([keras.layers.BatchNormalization(), linear()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"client_optimizer": keras.optimizers.Adam()}, "optimizers.build_adam"),
        (lambda: {"server_optimizer": keras.optimizers.SGD()}, "optimizers.build_sgdm"),
        (lambda: {"model_fn": frozen}, "nothing to train"),
        (
            lambda: {
                "model_fn": lambda: keras.Sequential([keras.layers.Dense(1, dtype="float16")])
            },
            "mixed_float16",
        ),
        (lambda: {"model_fn": linear()}, "function that returns"),
        (lambda: {"client_weighting": "size"}, "'examples' or 'uniform'"),
        (lambda: {"clip_norm": 0}, "above 0"),
        (lambda: {"aggregator": "drive"}, "factory"),
        (
            lambda: {"model_fn": normalized, "aggregator": tff.learning.dp_aggregator(1.0, 100.0)},
            "keeps statistics of its data.*differentially private",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        build(**options())
