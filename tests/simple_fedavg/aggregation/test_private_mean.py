import numpy as np
import pytest

import compression
import fed_runtime
import simple_fedavg
from compression.table import METHODS
from fed_core import delivery
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import PrivateMeanFactory, combinations
from simple_fedavg.aggregation import private_mean, tff_adapter

MATRIX, WEIGHT = tff.TensorType(np.float32, [12, 10]), tff.TensorType(np.float32)
CLIP, EXPECTED = 2.0, 4.0
RNG = np.random.default_rng(0)
UPDATES = [scale * RNG.standard_normal((12, 10), np.float32) for scale in (0.01, 0.15, 30)]
CODECS = [name for name in METHODS if name not in ("shared_step", "powersgd")]


def noiseless_sum(inner):
    process = PrivateMeanFactory(CLIP, 0, EXPECTED, inner).create(MATRIX, WEIGHT)
    state = process.initialize()
    return lambda values, weights: EXPECTED * process.next(state, values, weights).result


def test_without_noise_it_is_tff_s_private_mean_whatever_the_weights():
    stock = tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.0, EXPECTED, CLIP)
    stock = stock.create(MATRIX)
    expected = EXPECTED * stock.next(stock.initialize(), UPDATES).result
    found = noiseless_sum(None)([*UPDATES, UPDATES[0] * np.nan], [1.0, 7.0, 1e3, 1.0])
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", CODECS)
def test_every_codec_s_update_is_within_the_clip_once_it_is_decoded(name):
    """Tracing a process for each takes too long. They all take the path of the next test."""
    uplink = compression.build_aggregator(name, seed=0)
    assert delivery.delivers_each(uplink)
    payload = uplink.codec.encode([UPDATES[2]], [0, 1])
    decoded = uplink.codec.decode(payload, [tf.TensorSpec([12, 10])])
    added = private_mean.clipped(decoded, uplink.judge(decoded, 1, 0).norm, CLIP)
    assert np.linalg.norm(added) == pytest.approx(CLIP, 1e-5)


def test_one_client_moves_the_sum_by_at_most_the_clip_where_a_codec_triples_its_norm():
    total = noiseless_sum(compression.build_aggregator("randk", seed=0))
    weights, moves = [1.0, 50.0, 1e3], []
    for i in range(3):
        others = total(UPDATES[:i] + UPDATES[i + 1 :], weights[:i] + weights[i + 1 :])
        moves.append(np.linalg.norm(total(UPDATES, weights) - others))
    assert 0 < moves[0] < np.linalg.norm(UPDATES[1]) < CLIP
    assert moves[1:] == pytest.approx([CLIP, CLIP], 1e-5)


@pytest.mark.parametrize("name", sorted(METHODS.keys() - CODECS))
def test_a_method_that_mixes_the_clients_is_refused(name):
    private = PrivateMeanFactory(CLIP, 1, EXPECTED, compression.build_aggregator(name))
    with pytest.raises(UserError, match="each client's update on its own"):
        combinations.check(combinations.Methods(aggregator=private))
    with pytest.raises(UserError, match="no single update"):
        private.create(tff.TensorType(np.float32, [3]), tff.TensorType(np.float32))


def test_a_round_has_the_account_s_noise_even_with_nobody_and_no_seed_repeats_it():
    keras.utils.set_random_seed(0)
    process = simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.layers.Dense(200, None, False, "zeros")]),
        "mse",
        (tf.TensorSpec([None, 100]), tf.TensorSpec([None, 200])),
        aggregator=PrivateMeanFactory(CLIP, 1.5, EXPECTED),
        seed=0,
    )
    client = lambda value: fed_runtime.batched(
        (np.full((2, 100), value, "f"), np.zeros((2, 200), "f")), 2
    )
    cohorts = [[], [], [client(np.nan)], [client(1)] * 7]  # The last have zero updates.
    outputs = [process.next(process.initialize(), cohort) for cohort in cohorts]
    steps = np.array([out.state.global_model_weights.trainable[0].ravel() for out in outputs])
    error = steps.shape[1] ** -0.5  # The noise has no seed, so the bounds are 6 standard errors.
    np.testing.assert_allclose(steps.std(1), 1.5 * CLIP / EXPECTED, rtol=6 * error / 2**0.5)
    np.testing.assert_allclose(np.corrcoef(steps), np.eye(4), atol=6 * error)
    assert [out.metrics["downlink_bytes"] for out in outputs] == [0, 0, 80_000, 7 * 80_000]


def test_a_private_quantile_takes_an_invalid_client_for_one_with_no_update():
    """Nothing in the state tells the two apart, so it cannot show how many were invalid."""
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(
        0.0, 4.0, initial_l2_norm_clip=0.05, learning_rate=1.0, clipped_count_stddev=0.0
    )
    process = tff_adapter.screening(factory).create(MATRIX, WEIGHT)

    def next_clip(*more):
        values = [*UPDATES, *more]
        state = process.next(process.initialize(), values, [1.0] * len(values)).state
        return state.query_state.numerator_state.quantile_estimator_state.current_estimate

    assert next_clip(UPDATES[0] * np.nan) == next_clip(UPDATES[0] * 0)
    # A vote is ±1/2, over 4 expected clients: the sensitivity that TFF's account has.
    assert np.log(next_clip() / next_clip(UPDATES[0] * np.nan)) == pytest.approx(1 / 8, 1e-4)
