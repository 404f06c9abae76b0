import sys

from fed_core.imports import tf


def test_eager_tensors_leave_nothing_behind_and_still_take_attributes():
    one = tf.constant(1.0)

    def blocks_after(count):
        for _ in range(count):
            one + tf.constant(2.0)
        return sys.getallocatedblocks()

    before = blocks_after(100)
    assert blocks_after(2000) - before < 400  # TensorFlow alone leaves 4,000.
    one.note = "kept"
    assert vars(one) == {"note": "kept"}
