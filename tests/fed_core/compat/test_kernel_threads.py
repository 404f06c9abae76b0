import contextlib
import os

from fed_core.compat import kernel_threads
from fed_core.imports import tf


def test_the_stand_in_has_a_pool_of_one_thread_and_changes_nothing_else():
    cores, confined = os.sched_getaffinity(0), 0
    with tf.device(kernel_threads.with_one_thread("CPU:0")):
        assert (tf.ones(2) + 1).device.endswith("CPU:1")
    assert len(tf.config.list_logical_devices("CPU")) == 1 and os.sched_getaffinity(0) == cores
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            confined += os.sched_getaffinity(int(thread)) != cores
    assert confined == (len(cores) > 1)  # That pool's thread has the one core that sized it.
