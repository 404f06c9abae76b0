import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fed_core import seeds

derive = lambda *args: tuple(seeds.derive(*args).numpy())


def test_each_part_of_the_key_counts():
    x = np.arange(8144, dtype="f")
    keys = [(0, "a", 0, x), (1, "a", 0, x), (0, "b", 0, x), (0, "a", 1, x)]
    keys += [(0, "a", 0, -x), (0, "a", 0, x[::-1]), (0, "a", 0, "text"), (0, "a", 0, True)]
    assert len({derive(*key) for key in keys}) == len(keys)
    assert derive(*keys[0]) == derive(0, "a", 0, x.copy())
    assert derive(None, "a", 0, x) != derive(None, "a", 0, x)


@given(st.integers(1, 20000), st.floats(0, 1, exclude_max=True))
def test_any_one_element_changes_the_seed(size, where):
    x = np.zeros(size, "f")
    before = derive(0, "a", x)
    x[int(where * size)] = 1e-30
    assert derive(0, "a", x) != before
