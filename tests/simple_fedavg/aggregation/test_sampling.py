import functools

import numpy as np
import pytest
import stock_models
from hypothesis import given
from hypothesis import strategies as st

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

FACTORIES = [simple_fedavg.ImportanceSamplingFactory, simple_fedavg.UniformSamplingFactory]
probabilities = functools.cache(simple_fedavg.inclusion_probabilities)
VALUES = [np.array([1.0, -2.0], "f") * scale for scale in (0.1, 1, -2, 3, 9)]
WEIGHTS = [5.0, 1.0, 2.0, 1.0, 3.0]


def create(factory):
    return factory.create(tff.TensorType(np.float32, [2]), tff.TensorType(np.float32))


@pytest.mark.parametrize(
    ("norms", "m", "iterations", "expected"),
    [
        ([1, 2, 3, 4], 2, 4, [0.2, 0.4, 0.6, 0.8]),
        ([1, 1, 2, 12], 2, 0, [1 / 8, 1 / 8, 1 / 4, 1]),
        ([1, 1, 2, 12], 2, 1, [1 / 4, 1 / 4, 1 / 2, 1]),
        ([0, 1, 3, 6], 2, 4, [0, 1 / 4, 3 / 4, 1]),
        ([1, 2, 4, 8, 16, 64], 4, 1, [3 / 31, 6 / 31, 12 / 31, 24 / 31, 1, 1]),
        ([1, 2, 4, 8, 16, 64], 4, 4, [1 / 7, 2 / 7, 4 / 7, 1, 1, 1]),
        ([0, 0, 0, 5], 2, 4, [0, 0, 0, 1]),
        ([0, 0, 0], 2, 4, [0, 0, 0]),
        ([1, 2, 3], 3, 4, [1, 1, 1]),
        ([1, 2, 3], 5, 4, [1, 1, 1]),
    ],
)
def test_known_probabilities(norms, m, iterations, expected):
    assert probabilities(m, iterations)([float(u) for u in norms]) == pytest.approx(expected)


@given(st.lists(st.floats(2.0**-20, 2.0**20, width=32), min_size=5, max_size=30))
def test_iterations_reach_the_optimum(norms):
    u = np.sort(norms)[::-1]
    k = next(k for k in range(4) if (4 - k) * u[k] <= u[k:].sum())
    optimum = np.minimum(1, (4 - k) * np.array(norms) / u[k:].sum())
    assert probabilities(4, 4)(norms) == pytest.approx(optimum, rel=1e-4)


@pytest.mark.parametrize("factory", FACTORIES)
def test_the_mean_is_unbiased(factory):
    process = create(factory(2, seed=0))
    state, means, uploads = process.initialize(), [], []
    for _ in range(600):
        output = process.next(state, VALUES, WEIGHTS)
        state = output.state
        means.append(output.result[0])
        uploads.append(output.measurements["clients_uploaded"])
    for draws, expected in ((means, np.average(VALUES, 0, WEIGHTS)[0]), (uploads, 2)):
        assert abs(np.mean(draws) - expected) < 4 * np.std(draws) / np.sqrt(len(draws))


def measure_four_clients():
    process = create(simple_fedavg.ImportanceSamplingFactory(2, seed=0))
    values = [np.array([u, 0], "f") for u in (1, 1, 2, 12)]
    return process.next(process.initialize(), values, [1.0] * 4).measurements


def test_scalars_are_counted_until_the_iterations_stop():
    measured = measure_four_clients()
    # A norm, a weight, and two sums in each of two iterations: one rescales, one finds C = 1.
    assert measured["uplink_bytes"] == 4 * (4 + 4 + 2 * 8) + 8 * measured["clients_uploaded"]
    assert measured["downlink_bytes"] == 4 * (4 + 2 * 4)


def test_each_runtime_flips_the_same_coins(on_each_runtime):
    measured = measure_four_clients()
    with on_each_runtime():
        np.testing.assert_equal(dict(measure_four_clients()), dict(measured))


def test_uniform_sampling_counts_only_valid_clients():
    process = create(simple_fedavg.UniformSamplingFactory(1, seed=0))
    values = [*VALUES[:3], np.array([np.nan, 0], "f")]
    output = process.next(process.initialize(), values, [1.0, 0.0, 1.0, 1.0])
    assert list(output.measurements["client_probability"]) == [0.5, 0, 0.5, 0]
    assert np.isfinite(output.result).all()


@pytest.mark.parametrize(("seed", "together"), [(0, True), (None, False)])
def test_identical_clients_share_a_coin_only_with_a_seed(seed, together):
    keras.utils.set_random_seed(0)
    process = create(simple_fedavg.ImportanceSamplingFactory(32, seed=seed))
    measured = process.next(process.initialize(), VALUES[:1] * 64, [1.0] * 64).measurements
    assert (measured["clients_uploaded"] in (0, 64)) == together


def test_works_inside_stock_fed_avg():
    spec = (tf.TensorSpec([None, 1]), tf.TensorSpec([None, 1]))
    process = tff.learning.algorithms.build_weighted_fed_avg(
        stock_models.linear(spec),
        tff.learning.optimizers.build_sgdm(0.05),
        model_aggregator=simple_fedavg.ImportanceSamplingFactory(3, seed=0),
    )
    xs = np.random.default_rng(0).normal(size=(8, 10, 1)).astype("f")
    state = process.initialize()
    for _ in range(60):
        state = process.next(state, [fed_runtime.batched((x, 2 * x), 5) for x in xs]).state
    assert state.global_model_weights.trainable[0][0, 0] == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FACTORIES[0](0), "above 0"),
        (lambda: FACTORIES[1](float("nan")), "above 0"),
        (lambda: FACTORIES[0](2, max_iterations=-1), "from 0"),
        (lambda: FACTORIES[0](2, tff.learning.dp_aggregator(1.0, 100.0)), "void"),
        (
            lambda: FACTORIES[1](
                2, tff.aggregators.as_weighted_aggregator(tff.learning.dp_aggregator(1.0, 100.0))
            ),
            "void",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(UserError, match=message):
        create(make())
