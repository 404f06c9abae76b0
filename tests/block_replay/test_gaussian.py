import numpy as np
import pytest

from block_replay import GaussianReplay
from fed_core.imports import tf

SIZE = 20_000


def test_known_answer(drive):
    run = drive(GaussianReplay(2), [0.0])
    assert [run.step(1, block=0, size=900) for _ in range(3)] == [1, 1, 1]
    assert run.step(5, block=1, size=100) == pytest.approx(1.4)


def draws(drive, seed):
    """Block 0 has mean 2 and variance 1, and block 1 mean 10 and variance 16."""
    run = drive(GaussianReplay(3, seed=seed), np.zeros(SIZE))
    for update, block, size in [(1, 0, 2), (6, 1, 1), (3, 0, 2), (14, 1, 1)]:
        run.step(update, block, size)
    return run.step(0, block=2), run.step(0)


def test_draws_have_the_weighted_moments_of_all_visits(drive):
    first, second = draws(drive, seed=0)
    mean, variance = 2 / 2 + 10 / 4, 1 / 2**2 + 16 / 4**2
    assert first.mean() == pytest.approx(mean, abs=4 * np.sqrt(variance / SIZE))
    assert first.var() == pytest.approx(variance, rel=4 * np.sqrt(2 / SIZE))
    assert abs(np.corrcoef(first, second)[0, 1]) < 4 / np.sqrt(SIZE)


def test_only_a_seed_repeats_the_draws(drive):
    def after_global_seed(seed):
        tf.random.set_seed(0)
        return draws(drive, seed)[0]

    try:
        same, again, other, fresh, fresh_again = map(after_global_seed, [1, 1, 2, None, None])
    finally:
        tf.random.set_seed(None)
    np.testing.assert_array_equal(same, again)
    assert not np.array_equal(same, other)
    assert not np.array_equal(fresh, fresh_again)


def test_a_small_variance_beside_a_large_mean_is_kept(drive):
    run = drive(GaussianReplay(2), [0.0])
    for update in [4096.5, 4095.5] * 4:
        run.step(update)
    assert run.state.active.variance[0].numpy() == pytest.approx(0.25, rel=1e-2)
