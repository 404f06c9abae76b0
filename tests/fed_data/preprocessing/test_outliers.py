import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fed_data
from experiments import models
from fed_core.errors import UserError
from fed_core.imports import keras
from fed_data import stock_layers
from fed_data.preprocessing import outliers


def table(rows=400, clients=4):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(50, 5, rows)})
    return frame.assign(site=np.arange(rows) * clients // rows, y=frame.a + frame.b / 5)


def load(frame, **options):
    return fed_data.load(frame, client_column="site", split="ordered", **options)


def every_row(data):
    return [np.concatenate(part) for part in zip(*data.clients.values(), data.test)]


@pytest.mark.parametrize("row", [0, 399], ids=["training", "test"])
@pytest.mark.parametrize("typo", [9999, -9999, 500, 1e200])
def test_a_stray_feature_is_named_and_changes_little(row, typo):
    frame = table()
    frame.loc[row, "b"] = typo
    data = load(frame)
    assert f"row {row}, column 'b' ({typo:g})" in data.description
    errors = np.sort(np.abs(every_row(data)[0] - every_row(load(table()))[0]).ravel())
    assert errors[-2] < 0.1 < errors[-1] < 7


@pytest.mark.parametrize("row", [0, 399], ids=["training", "test"])
def test_a_stray_target_is_named_and_left_out(row):
    frame = table()
    frame.loc[row, "y"] = 9999
    data = load(frame)
    assert f"label is far from the rest: The DataFrame, row {row} (9999)" in data.description
    assert len(every_row(data)[1]) == 399
    assert np.abs(every_row(data)[1]).max() < 5
    assert data.target_scale == pytest.approx(load(table()).target_scale, rel=0.02)


@pytest.mark.parametrize("options", [{"outliers": "keep"}, {"standardize": False}])
def test_outliers_can_be_kept(options):
    frame = table()
    frame.loc[399, ["b", "y"]] = 9999
    data = load(frame, **options)
    assert min(data.test[0].max(), data.test[1].max()) > 1000
    assert data.description.count("kept: The DataFrame, row 399") == 2


def test_arrays_have_outliers_and_images_do_not():
    frame = table()
    x, y = frame[["a", "b"]].to_numpy(copy=True), frame.y.to_numpy(copy=True)
    x[7, 1], y[2] = 9999, np.nan
    assert "row 7, column 1 (9999)" in fed_data.load((x, y)).description
    with pytest.raises(UserError, match="`outliers` has no effect"):
        fed_data.load_dataset("digits", outliers="limit")


@given(st.sampled_from(["normal", "exponential", "lognormal", "poisson"]), st.integers(0, 99))
def test_a_long_tail_is_not_stray(kind, seed):
    values = getattr(np.random.default_rng(seed), kind)(size=2000).astype(float)
    assert not outliers.limits(values, 0.01).is_outlier(values).any()


@pytest.mark.parametrize("flagged", [[7, 4007], range(20)], ids=["two rows", "one client"])
def test_a_rare_flag_is_kept_and_does_not_set_the_rate(flagged):
    frame = table(10_000, 500).assign(flag=0)
    frame.loc[flagged, "flag"] = 1
    data = load(frame)
    assert len(np.unique(every_row(data)[0][:, 2])) == 2
    assert models.choose("linear", data).learning_rate == 0.01
    assert models.choose("linear", load(frame, outliers="keep")).learning_rate <= 0.002


@pytest.mark.parametrize("standardize", [True, False])
def test_the_exported_layers_limit_as_training_does(standardize, tmp_path):
    frame = table()
    frame.loc[0, "b"] = 9999
    encoder = load(frame, outliers="limit", standardize=standardize).encoder
    keras.Model(*stock_layers.encoding(encoder)).save(tmp_path / "m.keras")
    new = pd.DataFrame({"a": [0, 1, 2, 99.0], "b": [9999, -9999, np.nan, 70]})
    found = keras.models.load_model(tmp_path / "m.keras")({n: new[n].to_numpy() for n in new})
    np.testing.assert_allclose(found, encoder(new), rtol=1e-5)
    assert encoder(new)[0, 1] < encoder(new)[3, 1]  # 70 is past the usual values, but not stray.
