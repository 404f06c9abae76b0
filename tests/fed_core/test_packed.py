import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fed_core import packed
from fed_core.imports import tf


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=4))
def test_a_loop_sees_each_matrix_of_a_stack_of_vectors(shapes):
    rng, layout = np.random.default_rng(0), packed.Matrices(shapes)
    stacks = [rng.random((2, *shape), np.float32) for shape in shapes]
    vectors = tf.stack([packed.join([stack[row] for stack in stacks]) for row in (0, 1)])
    transposed = lambda i: [tf.transpose(layout.take(vectors, i)[1])]
    (joined,) = packed.for_each(len(layout), transposed, [layout.size])
    found = packed.split(joined, [tf.TensorShape(shape[::-1]) for shape in shapes])
    for matrix, stack in zip(found, stacks, strict=True):
        np.testing.assert_array_equal(matrix, stack[1].T)
