import numpy as np
import pytest

import block_replay
import simple_fedavg
from fed_core.imports import keras, tf


def test_it_steps_as_sgd_and_weights_round_t_by_its_rising_factorial():
    optimizer, weights, seen = block_replay.RecentAverage(), [tf.constant(0.0)], []
    state = optimizer.initialize([tf.TensorSpec([])])
    for gradient in [1.0, -3.0, 2.0, 5.0]:
        state, weights = optimizer.next(state, weights, [tf.constant(gradient)])
        seen.append(float(weights[0]))
    assert seen == [-1, 2, 0, -5]
    shares = [np.prod(np.arange(t, t + 7)) for t in range(1, 5)]
    np.testing.assert_allclose(state.means[0], np.average(seen, weights=shares), 1e-6)


def trained(**options):
    spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])
    process = simple_fedavg.build_fed_avg(
        model_fn, "mse", spec, server_optimizer=block_replay.RecentAverage(), seed=0, **options
    )
    state, data = process.initialize(), [[(np.eye(2, dtype="f"), np.ones((2, 1), "f"))]]
    for _ in range(5):
        state = process.next(state, data).state
    return process, state, simple_fedavg.build_fed_eval(model_fn, "mse", spec), data


def model_fn():
    return keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])


@pytest.mark.parametrize("subspace", [None, 3])
def test_the_scores_and_the_exported_model_are_those_of_the_average(subspace):
    process, state, evaluation, data = trained(subspace=subspace)
    average = block_replay.averaged_weights(process, state)
    assert not np.allclose(average.trainable[1], state.global_model_weights.trainable[1])
    scores = simple_fedavg.scorer(process, evaluation, data)(state)
    assert scores["test_loss"] == evaluation(average, data)["pooled"]["loss"]
    if subspace:
        with pytest.raises(ValueError, match="averaged_weights"):
            simple_fedavg.to_keras_model(model_fn, state)
    exported = simple_fedavg.to_keras_model(model_fn, average if subspace else state)
    np.testing.assert_equal(exported.get_weights(), list(average.trainable))
