"""Random ops in plain TFF code follow their seed on the local runtime, or are refused."""

import numpy as np
import pytest

import fed_runtime
from fed_core.errors import UserError
from fed_core.imports import tf, tff


def at_clients(function):
    local = tff.tensorflow.computation(function, np.float32)
    return tff.federated_computation(
        lambda x: tff.federated_map(local, x), tff.FederatedType(np.float32, tff.CLIENTS)
    )


@pytest.mark.parametrize("draw", [tf.random.gamma, tf.random.poisson])
def test_a_seeded_draw_at_clients_repeats_on_any_number_of_threads(draw):
    computation = at_clients(lambda mean: draw([2000], mean, seed=1))
    means = np.arange(1, 10, dtype="f")  # For both distributions, also the variances.
    runs = []
    for threads in (1, 2, 3):
        with fed_runtime.LocalContext(threads=threads):
            runs += [np.array(computation(list(means))) for _ in range(2)]
    for run in runs[1:]:
        np.testing.assert_array_equal(run, runs[0])
    assert np.all(np.abs(runs[0].mean(1) - means) < 4 * np.sqrt(means / 2000))


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "in a function"])
def test_a_random_op_that_is_not_listed_is_refused(seed, wrap):
    def candidates(x):
        sampled = tf.random.log_uniform_candidate_sampler([[0]], 1, 2, True, 9, seed=seed)
        return x + tf.cast(sampled.sampled_candidates, tf.float32)

    computation = at_clients(lambda x: wrap(candidates)(x))
    with pytest.raises(UserError, match="LogUniformCandidateSampler cannot draw from a seed"):
        computation([1.0, 2.0])
