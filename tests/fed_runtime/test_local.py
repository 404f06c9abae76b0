import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from fed_runtime.backends.tf_graph import client_loop
from fed_runtime.backends.tf_graph.compiler import Sizes

at_clients = lambda type_: tff.FederatedType(type_, tff.CLIENTS)
TOTAL = tff.federated_computation(tff.federated_sum, at_clients(np.int32))


def clients(sizes, seed=0):
    rng = np.random.default_rng(seed)
    arrays = [(rng.normal(size=(n, 4)).astype("f"), rng.integers(0, 3, n)) for n in sizes]
    return [fed_runtime.batched(client, 3) for client in arrays]


@pytest.fixture(scope="module")
def process():
    return simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.layers.Dense(256, "relu"), keras.layers.Dense(3)]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64)),
        client_optimizer=tff.learning.optimizers.build_adam(0.01),
        metrics_fn=lambda: [keras.metrics.SparseCategoricalAccuracy()],
        seed=0,
    )


def test_compiles_once_and_keeps_nothing_whatever_the_sizes(process):
    rng = np.random.default_rng(0)
    tensors = lambda: sum(type(x).__name__ == "EagerTensor" for x in gc.get_objects())
    state = process.initialize()
    with fed_runtime.LocalContext() as context:
        for round_num in range(60):
            state = process.next(state, clients(rng.integers(0, 30, rng.integers(0, 20)))).state
            if round_num == 9:
                before = tensors()
        assert context.compilations == 1
        assert tensors() <= before


def test_clients_computed_together_get_what_each_would_alone(process, monkeypatch):
    data = clients([4, 7, 4, 0, 4, 7, 1, 4, 0, 4, 7, 4])
    data[4].leaves[0][0, 0] = np.nan
    state = process.initialize()
    with fed_runtime.LocalContext(sizes=Sizes(group_bytes=0)):
        expected = process.next(state, data)
    monkeypatch.delattr(client_loop.ClientLoop, "_one_by_one")  # Nothing may need it.
    with fed_runtime.LocalContext():
        found = process.next(state, data)
    assert list(found.metrics["clients"]["examples"]) == [client.bounds[-1] for client in data]
    for a, b in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_a_failure_names_the_client_and_the_cause(process):
    data = clients([4] * 6)
    data[3].leaves[1][2] = 9
    with pytest.raises(fed_runtime.ClientError, match="Client 3 .* label value of 9"):
        process.next(process.initialize(), data)


@pytest.mark.parametrize(
    ("client", "message"),
    [
        (fed_runtime.batched((np.zeros([2, 5]), np.zeros(2, int)), 2), r"shape \(None, 4\)"),
        (fed_runtime.batched((np.zeros([2, 4]), np.full(2, 0.5)), 2), "int64 values"),
        (fed_runtime.batched(np.zeros([2, 4]), 2), "structure"),
        (np.zeros([2, 4]), "A sequence is"),
        (tf.data.Dataset.from_tensor_slices((np.zeros([2, 4], "f"), [0, 1])), "Expected elements"),
    ],
)
def test_data_that_does_not_fit_is_refused(process, client, message):
    with pytest.raises(UserError, match=f"Client 1 of the cohort: .*{message}"):
        process.next(process.initialize(), [*clients([3]), client])


def test_secure_sums_are_simulated_with_their_range_checks():
    @tff.federated_computation(at_clients(np.int32))
    def sums(x):
        return tff.federated_secure_sum(x, 9), tff.federated_secure_sum_bitwidth(x, 3)

    with pytest.warns(UserWarning, match="simulates secure aggregation"):
        assert sums([7, 7, 0]) == (14, 14)
    for bad in (8, -1):
        with pytest.raises(fed_runtime.ClientError, match="Client 1 .* takes values from 0 to"):
            sums([1, bad])


@pytest.mark.filterwarnings("ignore:fedlean simulates")
def test_a_secure_modular_sum_wraps():
    wrapped = lambda x: tff.backends.mapreduce.federated_secure_modular_sum(x, 5)
    assert tff.federated_computation(wrapped, at_clients(np.int32))([4, 9, -1]) == 2


def test_sequence_sum():
    assert tff.federated_computation(tff.sequence_sum, tff.SequenceType(np.int32))([1, 2, 4]) == 7


def test_runs_inside_an_event_loop_and_opens_no_port():
    async def total():
        return TOTAL([1, 2, 3])

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        assert loop.run_until_complete(total()) == 6
    assert not [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]


def test_a_with_block_restores_the_context(local_context):
    with fed_runtime.set_local_context(threads=1) as inner:
        assert TOTAL([1]) == 1 and inner.compilations == 1
    assert tff.framework.get_context_stack().current is local_context


def test_unknown_devices_are_refused():
    with pytest.raises(UserError, match="CPU:0"):
        fed_runtime.LocalContext(["GPU:7"])


def test_shards_side_by_side_each_get_their_own_strings():
    spec = tff.TensorType(np.str_, [None])
    weigh = tff.tensorflow.computation(
        lambda words, n: tf.strings.length(words) * n, spec, np.int32
    )
    types = at_clients(spec), at_clients(np.int32)
    each = tff.federated_computation(lambda a, b: tff.federated_map(weigh, (a, b)), *types)
    numbers = range(1, 25)
    words = [np.array(["x" * n] * n, object) for n in numbers]
    with fed_runtime.set_local_context(threads=24):
        for _ in range(300):
            found = each(words, list(numbers))
            assert [list(row) for row in found] == [[n * n] * n for n in numbers]


def test_logical_devices_one_thread_and_ctrl_c():
    script = """
        import os, signal, threading
        import numpy as np
        import fed_runtime
        from fed_core.imports import tf, tff
        from fed_runtime.backends.tf_graph.shard import CpuShard

        tf.config.threading.set_inter_op_parallelism_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        cpu = tf.config.list_physical_devices("CPU")[0]
        parts = [tf.config.LogicalDeviceConfiguration()] * 3
        tf.config.set_logical_device_configuration(cpu, parts)

        @tff.tensorflow.computation(tff.SequenceType(np.int64))
        def count(data):
            zero = tf.constant(0, tf.int64)
            add = lambda n, x: tf.cond(x >= 0, lambda: n + x, lambda: n)
            return tf.cond(tf.random.uniform([]) < 2, lambda: data.reduce(zero, add), lambda: zero)

        total = tff.federated_computation(
            lambda data: tff.federated_sum(tff.federated_map(count, data)),
            tff.FederatedType(tff.SequenceType(np.int64), tff.CLIENTS),
        )
        run, places = CpuShard.run, set()

        def watched(*args):
            outcome = run(*args)
            places.update(total.device[-5:] for total in outcome.totals.values())
            return outcome

        CpuShard.run = watched
        context = fed_runtime.set_local_context(["CPU:1", "CPU:2"], threads=8)
        print(total([tf.data.Dataset.range(n) for n in range(20)]), *sorted(places))
        print(context.describe())
        fed_runtime.set_local_context()
        total([tf.data.Dataset.range(1)])
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            total([tf.data.Dataset.range(1).repeat()])
        except KeyboardInterrupt:
            print("interrupted", total([tf.data.Dataset.range(4)]))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"}  # TensorFlow's own C++ log.
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=quiet)
    assert done.returncode == 0 and not done.stderr, done.stderr[-900:]
    assert done.stdout.splitlines() == [
        "1140 CPU:1 CPU:2",
        "local runtime: 8 shards on CPU:1, CPU:2",
        "interrupted 6",
    ]


def test_a_branch_that_a_client_does_not_take_cannot_fail():
    @tff.tensorflow.computation(np.int32)
    def divide(x):
        return tf.cond(x > 0, lambda: 12 // x, lambda: -1)

    mapped = tff.federated_computation(lambda x: tff.federated_map(divide, x), at_clients(np.int32))
    assert mapped([3, 0, 4, 0]) == [4, -1, 3, -1]
