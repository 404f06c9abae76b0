import numpy as np
import pytest

from fed_core import weights
from fed_core.errors import UserError


def test_a_list_and_a_tuple_add_up_but_other_shapes_do_not():
    ones = np.ones([2, 2], "f")
    np.testing.assert_array_equal(weights.add([ones], (ones,))[0], 2 * ones)
    with pytest.raises(UserError, match="same shapes"):
        weights.subtract([ones], [ones[0]])


@pytest.mark.parametrize("value", [0.0, 1e-30, -1e-30, 1.0, 1e30, np.inf, np.nan])
def test_the_norm_neither_vanishes_nor_overflows(value):
    norm = weights.norm([np.full(3, value, "f"), np.full([], value, "f"), np.zeros(0, "f")])
    np.testing.assert_allclose(norm, 2 * abs(value), rtol=1e-6)


@pytest.mark.parametrize("value", [1e-200, 1e200])
def test_nor_does_that_of_float64(value):
    np.testing.assert_allclose(weights.norm([np.full(4, value)]), 2 * value)
