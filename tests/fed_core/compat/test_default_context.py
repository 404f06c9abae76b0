"""Each case needs a process in which nothing has been imported or chosen."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil

def current():
    import tensorflow_federated as tff
    return tff.framework.get_context_stack().current

def total():
    import tensorflow_federated as tff
    clients = tff.FederatedType(np.int32, tff.CLIENTS)
    return tff.federated_computation(tff.federated_sum, clients)([1, 2, 3])

def in_thread(fn):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()
"""


@pytest.fixture
def run(run_as_user, tmp_path):
    def run(script):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        return run_as_user(tmp_path / "script.py").splitlines()

    return run


def test_a_package_that_knows_no_runtime_runs_on_the_local_one_in_every_thread(run):
    found = run("""
        import block_replay
        import tensorflow as tf, tensorflow_federated as tff
        me = psutil.Process()
        others = threading.enumerate()[1:]  # Importing TFF itself starts an idle one.
        ours = [t for t in others if "tensorflow_federated" not in t._target.__module__]
        print(len(ours), len(me.children()), "fed_runtime" in sys.modules)
        tf.config.threading.set_inter_op_parallelism_threads(2)  # It raises once TF has started.
        print(in_thread(total), total(), current().describe().split()[0])
        print(len(me.children()), len(me.net_connections()))

        import fed_runtime
        default = current()
        with fed_runtime.set_local_context(threads=1) as chosen:
            print(current() is chosen, in_thread(current) is default)
        print(current() is default, total())

        def choose_stock():
            chosen = tff.backends.native.create_sync_local_cpp_execution_context()
            tff.framework.set_default_context(chosen)
            return current() is chosen
        print(in_thread(choose_stock), choose_stock())
        tff.framework.set_default_context(default)
    """)
    assert found == ["0 0 False", "6 6 local", "0 0", "True True", "True 6", "True True"]


def test_choices_made_before_the_import_stay_and_tff_s_defaults_go(run):
    found = run("""
        import tensorflow_federated as tff

        class Own(tff.framework.SyncContext):
            def invoke(self, comp, arg):
                return "own"

        native = tff.backends.native
        choices = [
            lambda: tff.framework.set_default_context(Own()),
            lambda: native.set_sync_local_cpp_execution_context(default_num_clients=3),
            lambda: native.set_sync_local_cpp_execution_context(max_concurrent_computation_calls=2),
            native.set_async_local_cpp_execution_context,
            tff.backends.test.set_sync_test_cpp_execution_context,
            tff.test.set_no_default_context,
            lambda: None,
        ]
        threads = [ThreadPoolExecutor(1) for _ in choices]
        for thread, choose in zip(threads, choices):
            thread.submit(choose).result()
        contexts = lambda: [thread.submit(current).result() for thread in threads]
        before = contexts()

        with tff.framework.get_context_stack().install(Own()):
            in_thread(lambda: __import__("compression").Drive)
            print(total())
        print(*(a is b for a, b in zip(before, contexts())))
        print(total(), threads[-1].submit(total).result())
    """)
    assert found == ["own", "True " * 6 + "False", "6 6"]


def test_the_binaries_answer_help_without_tensorflow():
    script = """
import contextlib, sys
from experiments import compare, report, train
for binary in (compare, report, train):
    with contextlib.suppress(SystemExit):
        binary.main(["--help"])
sys.exit("tensorflow" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("--flagfile\n")) == (0, 3), done.stderr
