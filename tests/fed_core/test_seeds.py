import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fed_core import seeds
from fed_core.imports import tf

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


def checksum(batch, previous=0):
    return int(seeds.checksum(tf.constant(previous, tf.int64), batch))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8"])
def test_batches_of_few_values_have_different_checksums(dtype):
    batches = [np.array(v, dtype) for v in itertools.product([-1, 0, 1], repeat=4)]
    found = {checksum(b.reshape(2, 2)) for b in batches}
    found |= {checksum((b[:2], b[2:]), previous=1) for b in batches}
    assert len(found) == 2 * len(batches)


def test_a_checksum_takes_text_flags_scalars_and_rows_of_unknown_length():
    rest = [(["a"], [True], 1.0), (["b"], [True], 1.0), (["a"], [False], 1.0), (["a"], [True], 2.0)]
    assert len({checksum(tuple(map(np.array, batch))) for batch in rest}) == 4
    any_length = tf.function(
        lambda x: seeds.checksum(tf.constant(0, tf.int64), x),
        [tf.TensorSpec([None, None], tf.int32)],
    )
    assert len({int(any_length([row])) for row in itertools.permutations(range(5))}) == 120
