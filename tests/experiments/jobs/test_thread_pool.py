import subprocess
import sys

TRAIN = """
import sys
from experiments import train
from experiments.runs import runtimes, single
from fed_core.imports import tf

def started(settings):
    tf.constant(1) + 1
    other = settings.with_values({"threads": 5})
    size = tf.config.threading.get_intra_op_parallelism_threads()
    sys.exit(f"{size} {runtimes.fit_thread_pool(settings)} {runtimes.fit_thread_pool(other)}")

single.Run = started
train.main(["--threads=3"])
"""


def test_a_run_s_threads_size_the_pool_before_tensorflow_starts(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", TRAIN], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.stderr.splitlines()[-1] == "3 True False"
