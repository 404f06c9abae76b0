import numpy as np
import pytest
import sklearn.datasets

import fed_data
from fed_core.errors import UserError

RNG = np.random.default_rng(0)
IDS, Y = RNG.integers(1, 900, (200, 12)), np.arange(200) % 2
PADDED = np.where(np.arange(12) < RNG.integers(3, 13, (200, 1)), IDS % 40 + 1, 0)


def rows(data):
    return sorted(row for x, _ in (*data.clients.values(), data.test) for row in x.tolist())


def test_ids_reach_the_model_as_they_are(tmp_path):
    np.savez(tmp_path / "a.npz", input_ids=IDS, y=Y)
    for data in (fed_data.load(tmp_path / "a.npz"), fed_data.load((IDS, Y), numeric_ids="ids")):
        assert (data.kind, data.test[0].dtype, data.setup_bytes) == ("text", np.int32, 4)
        assert rows(data) == sorted(IDS.tolist())
        assert len(data.encoder.characters) + 2 == IDS.max() + 1
    following = fed_data.load((IDS[:, :-1], IDS[:, 1:]), numeric_ids="ids")
    assert following.num_classes == IDS.max() + 1
    np.testing.assert_array_equal(following.test[0][:, 1:], following.test[1][:, :-1])
    with pytest.raises(UserError, match="whole numbers from 0"):
        fed_data.load((IDS - 5, Y), numeric_ids="ids")


@pytest.mark.parametrize("x", [IDS, PADDED, PADDED[:, ::-1]])
def test_what_may_be_ids_is_not_standardized_unasked(x):
    with pytest.raises(UserError, match="It loads with `numeric_ids='ids'`"):
        fed_data.load((x, Y))
    assert fed_data.load((x, Y), numeric_ids="amounts").kind == "table"
    assert rows(fed_data.load((x, Y), standardize=False)) == sorted(x.tolist())


def test_pixels_measurements_and_signals_are_amounts():
    pixels = sklearn.datasets.load_digits().data[:200].astype(int)
    for x in (pixels, IDS + 500 * np.arange(12), IDS[:, :1] + IDS // 20):
        assert fed_data.load((x, Y)).kind == "table"
