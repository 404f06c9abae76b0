"""What a seed fixes in a round, and what the draws depend on."""

import dataclasses

import numpy as np
import pytest

import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf

layers = keras.layers
SPEC = (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1]))
ROWS = np.random.default_rng(0).normal(size=(12, 4, 4)).astype("f")
CLIENTS = [fed_runtime.batched((rows[:, :3], rows[:, 3:]), 2) for rows in ROWS]


def build(*parts, **options):
    model_fn = lambda: keras.Sequential([layers.Input([3]), *(parts or [layers.Dense(1)])])
    return simple_fedavg.build_fed_avg(model_fn, "mse", SPEC, seed=0, **options)


def train(process, state, rounds=1):
    for _ in range(rounds):
        state = process.next(state, CLIENTS).state
    return state.global_model_weights.trainable[0]


@pytest.mark.parametrize(
    "aggregator",
    [
        simple_fedavg.ImportanceSamplingFactory(
            6, compression.build_aggregator("drive", seed=0), seed=0
        ),
        compression.build_aggregator("shared_step", seed=0),
    ],
)
def test_rounding_in_the_weights_does_not_change_the_draws(aggregator):
    """Another number of threads, or another back end, perturbs the weights in just this way."""
    process = build(layers.Dropout(0.3), layers.Dense(1), aggregator=aggregator)
    state = process.initialize()
    weights = state.global_model_weights
    nudged = weights._replace(trainable=tuple(w * np.float32(1 + 3e-7) for w in weights.trainable))
    ends = [train(process, s, 5) for s in (state, state._replace(global_model_weights=nudged))]
    assert not np.array_equal(*ends)
    np.testing.assert_allclose(*ends, atol=1e-5)


def test_clients_and_rounds_flip_independent_coins():
    process = build(aggregator=simple_fedavg.UniformSamplingFactory(6, seed=0))
    state, coins = process.initialize(), []
    for _ in range(200):
        state, metrics = process.next(state, CLIENTS)
        coins.append(metrics["clients"]["uplink_bytes"] > 8)
    pairs = np.hstack([coins[1:], coins[:-1]])
    assert np.abs(np.corrcoef(pairs.T) - np.eye(24)).max() < 4.5 / np.sqrt(len(pairs))


@dataclasses.dataclass(frozen=True)
class Noisy(compression.Codec):
    def write(self, tensors, seed):
        return [t + tf.random.normal(t.shape, stddev=0.01) for t in tensors]

    def read(self, reader, shapes):
        return [reader.take(tf.float32, shape.num_elements()) for shape in shapes]


def test_draws_in_layers_gradients_constraints_and_codecs_follow_the_seed():
    @tf.custom_gradient
    def noisy_gradient(x):
        return x, lambda g: g * tf.random.uniform([])

    jitter = lambda w: w + tf.random.normal(w.shape, stddev=0.01)
    process = build(
        layers.Dense(1, kernel_constraint=jitter),
        layers.Lambda(lambda x: noisy_gradient(x) * tf.random.gamma([], 2.0)),
        aggregator=compression.CompressedMeanFactory(Noisy(), seed=0),
        distributor=compression.CompressedDistributor(Noisy(), seed=0),
    )
    np.testing.assert_array_equal(*(train(process, process.initialize()) for _ in range(2)))


def test_a_draw_in_a_function_that_is_already_traced_is_refused():
    traced = tf.function(lambda x: tf.nn.dropout(x, 0.5)).get_concrete_function(SPEC[0])
    with pytest.raises(UserError, match="already traced, in which RandomUniform"):
        build(layers.Lambda(lambda x: traced(x)), layers.Dense(1))
