"""Training on the XLA back end, against the CPU back end."""

import numpy as np
import pytest

import compression
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff

layers, optimizers = keras.layers, tff.learning.optimizers
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
stack = lambda *makers: lambda: keras.Sequential([*(make() for make in makers), layers.Dense(3)])


def resnet():
    images = layers.Input((8, 8, 2))
    normalized = lambda x, *conv: layers.BatchNormalization()(layers.Conv2D(*conv, "same")(x))
    x = layers.ReLU()(normalized(images, 4, 3, 1))
    x = layers.ReLU()(normalized(x, 6, 3, 2) + layers.Conv2D(6, 1, 2)(x))
    pooled = layers.BatchNormalization(epsilon=0.1)(layers.GlobalAveragePooling2D()(x))
    return keras.Model(images, layers.Dense(3)(pooled))


def transformer():
    tokens = layers.Input((6,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dropout(0.2)(layers.Dense(8, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def extremes():
    """Gradients that find a maximum by equality, after ops that XLA could round in two ways."""
    images = layers.Input((8, 8, 2))
    x = layers.Reshape((16, 8))(images)
    normalized = lambda: layers.LayerNormalization()(layers.Conv1D(6, 3, padding="same")(x))
    pooled = [pool(normalized()) for pool in (layers.MaxPool1D(), layers.GlobalMaxPool1D())]
    features = layers.Concatenate()([layers.Flatten()(each) for each in pooled])
    return keras.Model(images, layers.Dense(3)(features))


MODELS = {
    "extremes": extremes,
    "linear": stack(layers.Flatten),
    "mlp": stack(layers.Flatten, lambda: layers.Dense(20, "relu")),
    "cnn": stack(
        lambda: layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.MaxPool2D,
        lambda: layers.SeparableConv2D(6, 3),
        lambda: layers.GroupNormalization(2),
        layers.Flatten,
    ),
    "resnet": resnet,
    "gru": stack(lambda: layers.Embedding(9, 4, mask_zero=True), lambda: layers.GRU(5)),
    "transformer": transformer,
}


def clients(name, sizes, seed=0):
    rng = np.random.default_rng(seed)
    if name in ("gru", "transformer"):
        draw = lambda n: np.int32(rng.integers(1, 9, (n, 6)) * (np.arange(6) < rng.integers(2, 7)))
    else:
        draw = lambda n: rng.normal(size=(n, 8, 8, 2)).astype("f")
    return [(draw(n), rng.integers(0, 3, n).astype("i")) for n in sizes]


def spec(data):
    return tuple(tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in data[0])


def build(name, data, **options):
    return simple_fedavg.build_fed_avg(MODELS[name], LOSS, spec(data), seed=0, **options)


def train(process, data, rounds=3):
    state = process.initialize()
    for number in range(rounds):
        cohort = [fed_runtime.batched(client, 5, shuffle_seed=number) for client in data]
        state, metrics = process.next(state, cohort)
    return state, metrics


def assert_close(found, expected, tolerance=1e-4):
    for a, b in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.fixture
def agree(xla, on_xla):
    """Checks that `run` gives the same on both back ends, with so many batches in XLA."""

    def check(run, batches):
        before = xla.xla_devices[0].busy_steps
        with on_xla():
            found = run()
        assert xla.xla_devices[0].busy_steps - before == batches, xla.describe()
        assert_close(found, run())
        return found

    return check


@pytest.mark.parametrize("name", MODELS)
def test_three_rounds_agree_with_an_empty_and_a_nan_client(name, agree):
    data = clients(name, [7, 0, 3, 12, 5, 9])
    has_floats = data[0][0].dtype == "f"
    if has_floats:
        data[4][0][2] = np.nan
    adam = (
        optimizers.build_adam(0.01, epsilon=1e-3) if name == "mlp" else optimizers.build_sgdm(0.05)
    )
    process = build(name, data, client_optimizer=adam)
    _, metrics = agree(lambda: train(process, data), 3 * 9)
    assert metrics["clients_dropped"] == 1 + has_floats


def test_evaluation_agrees(agree):
    data = clients("resnet", [40, 0, 3, 70])
    metrics = lambda: simple_fedavg.classification_metrics(3)
    evaluate = simple_fedavg.build_fed_eval(resnet, LOSS, spec(data), metrics_fn=metrics)
    weights = tff.learning.models.ModelWeights.from_model(resnet()).convert_variables_to_arrays()
    agree(lambda: evaluate(weights, [fed_runtime.batched(client, 500) for client in data]), 3)


@pytest.mark.parametrize("codec", ["drive", "topk", "shared_step"])
def test_only_the_updates_that_are_sent_leave_the_device(codec, agree, xla):
    data, (device,) = clients("mlp", [7, 0, 3, 12, 5, 9, 4, 4]), xla.xla_devices
    inner = compression.build_aggregator(codec, seed=0)
    process = build(
        "mlp", data, aggregator=simple_fedavg.ImportanceSamplingFactory(3, inner, seed=0)
    )
    before = device.fetched
    _, metrics = agree(lambda: train(process, data, rounds=1), 11)
    assert 0 < metrics["clients_uploaded"] <= device.fetched - before < 7
    assert codec == "shared_step" or device.fetched - before == metrics["clients_uploaded"]


def test_a_codec_stays_on_the_host_and_says_so(agree, xla):
    data = clients("mlp", [7, 0, 3])
    process = build("mlp", data, aggregator=compression.build_aggregator("uniform", seed=0))
    agree(lambda: train(process, data, rounds=1), 3)
    assert "On the CPU: the aggregator's work on each update" in xla.describe()


def test_stock_fed_avg_gives_the_same_values(agree, xla, variable_model):
    data = [(x[:, 0, :3, 0], x[:, 1, :1, 0]) for x, _ in clients("linear", [7, 3, 12])]
    process = tff.learning.algorithms.build_weighted_fed_avg(
        variable_model, optimizers.build_sgdm(0.1)
    )
    agree(lambda: train(process, data), 0)
    assert "On the CPU: a loop over a client's batches, as" in xla.describe()


@pytest.fixture(scope="module")
def linear():
    return build("linear", clients("linear", [1]))


def test_200_changing_cohorts_compile_at_most_three_times_and_resume(linear):
    rng = np.random.default_rng(0)
    population = clients("linear", rng.lognormal(2, 1, 100).astype(int))
    cohorts = [rng.choice(100, rng.integers(1, 40), replace=False) for _ in range(200)]

    def run(state, cohorts):
        for cohort in cohorts:
            state = linear.next(
                state, [fed_runtime.batched(population[i], 5) for i in cohort]
            ).state
        return state

    start = linear.initialize()
    with fed_runtime.set_local_context("XLA_CPU:0") as context:
        middle = run(start, cohorts[:190])
        end = run(middle, cohorts[190:])
        assert context.compilations <= context.xla_devices[0].worker.compilations <= 3
    with fed_runtime.set_local_context("XLA_CPU:0"):
        assert_close(run(middle, cohorts[190:]), end, tolerance=0)
    assert_close(end, run(start, cohorts))


def test_data_stays_on_the_device_until_it_changes(linear, agree, xla, monkeypatch):
    data, worker = clients("linear", [6, 9], seed=1), xla.xla_devices[0].worker
    agree(lambda: train(linear, data, rounds=1), 4)
    requests, call = [], worker.call
    monkeypatch.setattr(worker, "call", lambda h, *a: requests.append(h["request"]) or call(h, *a))
    agree(lambda: train(linear, [(x.copy(), y) for x, y in data], rounds=1), 4)
    agree(lambda: train(linear, data, rounds=1), 4)
    assert requests == ["run", "run"]
    for _ in range(2):
        data[1][0][8, 7, 7, 1] += 50
        agree(lambda: train(linear, data, rounds=1), 4)


def test_a_small_cache_and_a_small_memory_change_no_result():
    data = clients("mlp", [7, 3, 12, 5, 9, 11, 2])
    process = build("mlp", data, aggregator=simple_fedavg.UniformSamplingFactory(3, seed=0))
    with fed_runtime.set_local_context("XLA_CPU:0", cache_bytes=20 * 129 * 4) as context:
        (device,) = context.xla_devices
        device.worker.device["memory_bytes"] = 1 << 18
        found = train(process, data)
        assert device.busy_steps == 3 * 13 and "cache_bytes" not in context.describe()
        larger = train(process, [*data, *clients("mlp", [21])], rounds=1)
        assert "more data than cache_bytes" in context.describe()
    assert_close(found, train(process, data))
    assert_close(larger, train(process, [*data, *clients("mlp", [21])], rounds=1))
