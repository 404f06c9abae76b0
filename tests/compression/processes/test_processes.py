import collections
import math

import numpy as np
import pytest
import stock_models

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff

X = np.random.default_rng(0).standard_normal(4000).astype(np.float32)
SPEC = (tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1]))
FEATURES = X[:192].reshape(4, 12, 4)
CLIENTS = [fed_runtime.batched((x, x.sum(1, keepdims=True)), 6) for x in FEATURES]
SGD = tff.learning.optimizers.build_sgdm(0.1)


def create(factory, size=X.size):
    return factory.create(tff.TensorType(np.float32, [size]), tff.TensorType(np.float32))


def run(process, values, weights=None):
    values = [np.float32(value) for value in values]
    return process.next(process.initialize(), values, weights or [1.0] * len(values))


def model():
    return keras.Sequential([keras.layers.Dense(1, None, True, "zeros", input_shape=[4])])


@pytest.fixture(scope="module")
def uniform():
    codec = compression.Uniform(3)
    return create(compression.CompressedMeanFactory(codec, seed=0, measure_error=True), 3)


@pytest.fixture(scope="module")
def shared_step():
    return create(compression.SharedStepFactory(0.5, seed=0))


def test_known_mean_and_bytes(uniform):
    output = run(uniform, [[1, 2, 3], [2, 4, 6], [1, 3, 5]], [2.0, 4.0, 2.0])
    np.testing.assert_allclose(output.result, [1.5, 3.25, 5])
    each = len(compression.Uniform(3).encode([np.float32([1, 2, 3])], [0, 0])) + 4
    assert output.measurements["client_uplink_bytes"].tolist() == [each] * 3
    assert output.measurements["uplink_bytes"] == 3 * each
    assert output.measurements["aggregate_error"] == 0


def test_a_zero_update_sends_only_its_weight_which_counts(uniform):
    output = run(uniform, [[0, 0, 0], [2, 4, 6]])
    np.testing.assert_allclose(output.result, [1, 2, 3])
    assert output.measurements["client_uplink_bytes"][0] == 4
    assert output.measurements["clients_uploaded"] == 1


def test_bad_clients_are_left_out_and_counted(uniform):
    values = [[math.nan, 0, 0], [1, math.inf, 0], [9, 9, 9], [9, 9, 9], [2, 4, 6]]
    weights = [1.0, 1.0, 0.0, math.nan, 1.0]
    output = run(uniform, values, weights)
    np.testing.assert_allclose(output.result, [2, 4, 6])
    assert (output.measurements["clients_dropped"], output.measurements["aggregate_error"]) == (
        4,
        0,
    )
    nobody = run(uniform, values[:4], weights[:4])
    assert (nobody.result.tolist(), nobody.state) == ([0, 0, 0], 1)


def test_without_a_seed_identical_updates_draw_independently(on_each_runtime):
    keras.utils.set_random_seed(0)
    process = create(compression.build_aggregator("drive", measure_error=True))
    error = lambda: run(process, [X] * 32).measurements["aggregate_error"]
    expected = pytest.approx((math.pi / 2 - 1) / 32, rel=6 * math.sqrt(2 / X.size))
    with on_each_runtime():
        assert error() == expected


def test_with_a_seed_runs_repeat_and_rounds_differ():
    process = create(compression.build_aggregator("drive", seed=1))
    first = run(process, [X])
    np.testing.assert_array_equal(run(process, [X]).result, first.result)
    np.testing.assert_allclose(run(process, [X, X], [1.0, 3.0]).result, first.result, 1e-5)
    assert not np.allclose(process.next(first.state, [X], [1.0]).result, first.result)


def test_any_nest_of_floats_and_an_update_too_small_to_send():
    half, double = tff.TensorType(np.float16, [2]), tff.TensorType(np.float64)
    value_type = tff.StructType([("z", [half]), ("a", double)])
    process = compression.build_aggregator("float16").create(value_type, tff.TensorType(np.int32))
    client = lambda z, a: collections.OrderedDict(z=[np.float16([z, 0])], a=np.float64(a))
    output = process.next(process.initialize(), [client(6e4, 1), client(0, 1e-30)], [3, 1])
    assert (output.result["z"][0][0], output.result["a"]) == (np.float16(4.5e4), 0.75)
    assert output.measurements["clients_uploaded"] == 1


def test_shared_step_rounds_to_one_step_and_large_updates_send_more(shared_step):
    clients = [X, X[::-1], 1e-9 * X, math.nan * X], [9.0, 1.0, 2.0, 5.0]
    output = run(shared_step, *clients)
    multiples = output.result * 12 / (10 * np.abs(X).sum() / (0.5 * X.size))
    np.testing.assert_allclose(multiples, multiples.round(), atol=1e-3)
    large, small, *idle = output.measurements["client_uplink_bytes"]
    assert large > 3 * small > 100 and idle == [8, 8]
    assert output.measurements["downlink_bytes"] == 16
    assert not run(shared_step, [0 * X]).result.any()


def test_shared_step_repeats_on_each_runtime(shared_step, on_each_runtime):
    clients = [X, X[::-1], 1e-9 * X, math.nan * X], [9.0, 1.0, 2.0, 5.0]
    output = run(shared_step, *clients)
    with on_each_runtime():
        np.testing.assert_allclose(run(shared_step, *clients).result, output.result, 1e-5)


def test_shared_step_is_unbiased(shared_step):
    errors = np.array(
        [shared_step.next(i, [X, -X], [3.0, 1.0]).result - X / 2 for i in np.arange(50)]
    )
    ratio = 50 * np.sum(errors.mean(0) ** 2) / errors.var(0, ddof=1).sum()
    assert ratio == pytest.approx(1, abs=6 * math.sqrt(2 / X.size))


def test_downlink_sends_one_payload_to_all():
    process = compression.build_downlink(8, seed=0)(tff.TensorType(np.float32, [X.size]))

    @tff.federated_computation(
        process.initialize.type_signature.result,
        tff.FederatedType(tff.TensorType(np.float32, [X.size]), tff.SERVER),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )
    def send(state, value, cohort):
        return process.next(state, value)

    output = send(process.initialize(), X, [0, 0, 0])
    np.testing.assert_array_equal(output.result[0], output.result[2])
    assert 0 < np.abs(output.result[0] - X).max() <= np.ptp(X) / 255
    assert output.measurements["downlink_bytes"] == 3 * (X.size + 17)


def test_inside_stock_fed_avg():
    process = tff.learning.algorithms.build_weighted_fed_avg(
        stock_models.linear(SPEC),
        SGD,
        model_aggregator=compression.build_aggregator("drive", seed=0),
    )
    state = process.initialize()
    for _ in range(15):
        state = process.next(state, CLIENTS).state
    np.testing.assert_allclose(process.get_model_weights(state).trainable[0], 1, atol=0.1)


def test_with_sampling_replay_and_a_downlink():
    inner = compression.SharedStepFactory(8, seed=0)
    process = simple_fedavg.build_fed_avg(
        model,
        keras.losses.MeanSquaredError(),
        SPEC,
        client_optimizer=SGD,
        aggregator=simple_fedavg.ImportanceSamplingFactory(3, inner, seed=0),
        distributor=compression.build_downlink(8, seed=0),
        server_optimizer=block_replay.GaussianReplay(2, seed=0),
        seed=0,
    )
    state, sent = block_replay.change_block(process, process.initialize(), 0, 48), []
    for _ in range(20):
        output = process.next(state, CLIENTS)
        state = output.state
        sent.append(output.metrics["uplink_bytes"])
    np.testing.assert_allclose(process.get_model_weights(state).trainable[0], 1, atol=0.1)
    assert output.metrics["total_uplink_bytes"] == sum(sent)
