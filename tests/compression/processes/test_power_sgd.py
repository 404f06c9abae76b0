"""PowerSGD in whole rounds of a linear model, against NumPy."""

import functools

import numpy as np
import pytest

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

SGD = tff.learning.optimizers.build_sgdm
INPUTS, OUTPUTS, RANK, RATE = 7, 5, 2, 0.2
FACTOR_BYTES, BIAS_BYTES = 4 * RANK * (INPUTS + OUTPUTS), 4 * OUTPUTS
SIZES = np.array([9, 20, 12, 31])
COHORTS = [[0, 1], [1, 2, 3], [0, 3], [2], [3, 1], [0, 1, 2, 3]]
rng = np.random.default_rng(0)
ARRAYS = [[rng.normal(size=(n, width)).astype("f") for width in (INPUTS, OUTPUTS)] for n in SIZES]
CLIENTS = [fed_runtime.batched((x, y), len(x)) for x, y in ARRAYS]
BROKEN = fed_runtime.batched((ARRAYS[0][0] * np.nan, ARRAYS[0][1]), 9)


def build(aggregator, **options):
    layer = lambda: keras.layers.Dense(OUTPUTS, kernel_initializer="zeros")
    spec = (tf.TensorSpec([None, INPUTS]), tf.TensorSpec([None, OUTPUTS]))
    options |= {"client_optimizer": SGD(RATE), "aggregator": aggregator}
    return simple_fedavg.build_fed_avg(lambda: keras.Sequential([layer()]), "mse", spec, **options)


@functools.cache
def process():
    """No block ever ends, so the replay adds nothing to the server's step."""
    inner = compression.PowerSgdFactory(RANK, seed=0, measure_error=True)
    return build(
        simple_fedavg.ImportanceSamplingFactory(2, inner, max_iterations=0, seed=0),
        server_optimizer=block_replay.GaussianReplay(2, SGD(1.0), seed=0),
    )


def train(cohort, rounds):
    records = []
    trainer = simple_fedavg.Trainer(
        process(), cohort, rounds, sinks=[records.append], progress=False
    )
    return trainer.run(), trainer.client_states, [record.metrics for record in records[1:]]


def cohort(number):
    """Client 0 has a state by round 2, which must stay."""
    return {i: CLIENTS[i] for i in COHORTS[number - 1]} | ({0: BROKEN} if number == 2 else {})


def reference(metrics):
    """Returns the weights and the errors. It takes the sampler's draws from `metrics`."""
    kernel, bias = np.zeros((INPUTS, OUTPUTS)), np.zeros(OUTPUTS)
    errors, [right] = np.zeros((4, INPUTS, OUTPUTS)), process().initialize().aggregator["inner"][1]
    for ids, each in zip(COHORTS, (m["clients"] for m in metrics)):
        offers, biases, shares = {}, {}, SIZES / SIZES[ids].sum()
        for i, p, uplink in zip(ids, each["probability"], each["uplink_bytes"]):
            if uplink > 8:  # The sampler's norm, and the weight.
                x, y = ARRAYS[i]
                miss = 2 * RATE * (x @ kernel + bias - y) / y.size / p
                offers[i], biases[i] = x.T @ miss + errors[i], miss.sum(0)
        assert offers
        left = np.linalg.qr(sum(shares[i] * m @ right for i, m in offers.items()))[0]
        right = sum(shares[i] * m.T @ left for i, m in offers.items())
        for i, m in offers.items():
            errors[i] = m - left @ left.T @ m
        kernel, bias = kernel - left @ right.T, bias - sum(shares[i] * biases[i] for i in biases)
    return kernel, bias, errors


@pytest.mark.parametrize("runtime", ["local", "on_native", "on_xla"])
def test_agrees_with_numpy_under_a_sampler_beside_a_bad_client(runtime, request):
    run = functools.partial(train, cohort, len(COHORTS) if runtime == "local" else 3)
    if runtime == "local":
        state, kept, metrics = run()
    else:
        with request.getfixturevalue(runtime)():
            state, kept, metrics = run()
    kernel, bias, errors = reference(metrics)
    for found, expected in zip(state.global_model_weights.trainable, (kernel, bias)):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert set(kept) == set(np.flatnonzero(errors.any((1, 2))))
    for i in kept:
        np.testing.assert_allclose(kept[i].aggregator[0], errors[i], atol=1e-5)
    assert [m["clients_dropped"] for m in metrics[:3]] == [0, 1, 0]
    assert 0 < metrics[0]["aggregator"]["aggregate_error"] < 1


def test_both_uploads_and_both_downloads_are_counted_for_those_who_upload():
    metrics = train(cohort, len(COHORTS))[2]
    assert sum(m["clients_uploaded"] for m in metrics) < sum(map(len, COHORTS))
    for m in metrics:
        clients, uploads = len(m["clients"]["valid"]), m["clients_uploaded"]
        assert m["uplink_bytes"] == 8 * clients + uploads * (FACTOR_BYTES + BIAS_BYTES)
        model_and_sampler = 4 * INPUTS * OUTPUTS + BIAS_BYTES + 4
        assert m["downlink_bytes"] == clients * model_and_sampler + uploads * FACTOR_BYTES


def test_a_low_rank_update_arrives_whole_after_a_round_without_any():
    """Its first rows and columns are zero, which is where a QR of zeros points."""
    x, y = (np.zeros((RANK, width), "f") for width in (INPUTS, OUTPUTS))
    x[:, -2:], y[:, -2:] = [[1, 2], [-3, 1]], [[2, 1], [1, -1]]
    client = fed_runtime.batched((x, y), RANK)
    state = train(lambda number: {0: BROKEN if number == 1 else client}, 2)[0]
    expected = 2 * RATE * x.T @ y / y.size
    np.testing.assert_allclose(state.global_model_weights.trainable[0], expected, atol=1e-5)


@pytest.mark.parametrize(("rank", "message"), [(0, "from 1 to"), (3, "would shrink none")])
def test_a_useless_rank_is_refused(rank, message):
    with pytest.raises(UserError, match=message):
        compression.PowerSgdFactory(rank).create_screened(tff.TensorType(np.float32, [7, 5]))
