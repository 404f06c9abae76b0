import numpy as np
import pytest

import compression
from compression import weights
from fed_core.errors import UserError
from fed_core.imports import tf

W = {"kernel": np.float32([[1, 2], [3, 4.001]]), "rest": [np.float32(5)]}


@pytest.mark.parametrize(
    ("dtype", "size", "last"),
    [(None, 4, 4.001), ("float64", 8, 4.001), (tf.float16, 2, 4), ("bfloat16", 2, 4)],
)
def test_round_trip_at_each_precision(dtype, size, last):
    data = compression.to_bytes(W, dtype)
    assert len(data) == 8 + 5 * size
    back = compression.from_bytes(data, W)
    np.testing.assert_array_equal(back["kernel"], np.float32([[1, 2], [3, last]]))
    assert back["rest"] == [5]


def test_the_default_precision_loses_nothing():
    mixed = [np.float16([1]), np.float64([1 + 1e-12])]
    assert compression.from_bytes(compression.to_bytes(mixed), mixed)[1] == mixed[1]


def test_running_sum_is_unchanged_by_a_bad_payload():
    running, data = compression.RunningSum(W), compression.to_bytes(W)
    running.add(data, 1)
    running.add(compression.to_bytes(weights.scale(W, 3), "float64"), 3)
    for bad in (
        data[:-1],
        compression.to_bytes(W["rest"]),
        compression.to_bytes(weights.scale(W, np.nan)),
    ):
        with pytest.raises(UserError):
            running.add(bad, 7)
    assert (running.weight, running.total()["rest"], running.mean()["rest"]) == (4, [50], [12.5])


def test_running_sum_of_a_codecs_payloads():
    x, codec = [np.float32([0, 2, 2])], compression.Binary()
    running = compression.RunningSum(x, codec)
    running.add(codec.encode(x, [0, 0]), 0.5)
    np.testing.assert_array_equal(running.total(), [[0, 1, 1]])


def test_a_copy_stays_as_it_was(capfd):
    original = [tf.Variable([1.0, 2.0]), np.ones(64)]
    copied = weights.copy(original)
    original[0].assign([0, 0])
    original[1][:] = 0
    assert float(weights.norm(copied)) ** 2 == pytest.approx(69)
    weights.show(copied[:1])
    assert capfd.readouterr().out == "0: float32[2]\n[1 2]\n"
