import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

import fed_data


def test_the_spread_between_clients_counts():
    result = fed_data.build_standardization(1)([np.zeros((2, 1)), np.full((2, 1), 10.0)])
    assert (result.present, result.mean, result.scale) == (4, 5, 5)


def clients_of(sizes, constant, seed):
    """Columns: a mean near 1e9, a tiny spread, a constant, and no values. A fifth are missing."""
    rng = np.random.default_rng(seed)
    rows = rng.normal([1e9, 0, constant, np.nan], [1, 1e-12, 0, 0], (sum(sizes) + 2, 4))
    rows[2:][rng.random(rows[2:].shape) < 0.2] = np.nan
    return np.split(rows, np.cumsum([0, *sizes]))


@given(st.lists(st.integers(0, 200), max_size=8), st.floats(1e-9, 1e9), st.integers(0, 99))
def test_it_equals_the_pooled_statistics(sizes, constant, seed):
    clients = clients_of(sizes, constant, seed)
    pooled = np.concatenate(clients)
    present, mean, scale = fed_data.build_standardization(4)(clients)
    np.testing.assert_array_equal(present, (~np.isnan(pooled)).sum(0))
    np.testing.assert_allclose(mean, [*np.nanmean(pooled[:, :3], 0), 0], rtol=1e-9)
    np.testing.assert_allclose(scale, [*np.nanstd(pooled[:, :2], 0), 1, 1], rtol=1e-9)


def test_the_native_executor_agrees(on_native):
    clients = clients_of([5, 0, 30], 0.1, seed=0)
    local = fed_data.build_standardization(4)(clients)
    with on_native():
        np.testing.assert_allclose(fed_data.build_standardization(4)(clients), local, rtol=1e-9)


def test_features_and_targets_are_fitted_to_training_rows_only():
    train = pd.DataFrame({"c": list("aabb"), "x": [0, 0, 10, 10], "y": [1.5, 1.5, 5.5, 5.5]})
    test = pd.DataFrame({"x": [1005, None], "y": [23.5, 3.5]})
    data = fed_data.load(train, test=test, client_column="c")
    assert (data.target_mean, data.target_scale) == (3.5, 2)
    assert np.hstack(data.clients["b"]).tolist() == [[1, 1], [1, 1]]
    assert np.hstack(data.test).tolist() == [[200, 10], [0, 0]]


def test_without_standardizing_gaps_still_get_the_mean():
    x = np.array([[2.0], [4.0], [np.nan]])
    data = fed_data.load({"a": (x, [0.5, 1.5, 2.5])}, test=(x, [1.5] * 3), standardize=False)
    assert data.test[0].ravel().tolist() == [2, 4, 3]
    assert (data.target_mean, data.target_scale) == (0, 1)
