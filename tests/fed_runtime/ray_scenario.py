"""Run by test_ray.py in a network namespace. Prints what it found as JSON."""

import json
import logging
import os
import signal
import sys
import time
import types
from unittest import mock

import numpy as np
import psutil
import ray
from ray.cluster_utils import Cluster

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff
from fed_runtime.contexts.ray import context as ray_context

rng = np.random.default_rng(0)
arrays = [(rng.normal(size=(n, 5)).astype("f"), rng.integers(0, 3, n)) for n in range(3, 30, 3)]
clients = [fed_runtime.batched(client, 4) for client in arrays]


def build(**options):
    return simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(3)]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int64)),
        seed=0,
        **options,
    )


def train(process, data=clients):
    state = process.initialize()
    for _ in range(3):
        state = process.next(state, data).state
    return np.concatenate([w.ravel() for w in state.global_model_weights.trainable])


def kill_a_worker_at_phase(context, phase):
    advance = ray_context._RemoteShard.advance
    pid = ray.get(context._pool.members[0].actor.__ray_call__.remote(lambda _: os.getpid()))

    def advance_after_kill(shard, history):
        if len(history) == phase:
            ray_context._RemoteShard.advance = advance
            os.kill(pid, signal.SIGKILL)
        advance(shard, history)

    ray_context._RemoteShard.advance = advance_after_kill
    return pid


def run_out_of_memory(worker):
    """Ray's memory monitor makes every later call of the actor raise this error."""

    def fail(*_):
        raise ray.exceptions.OutOfMemoryError("The node is low on memory.")

    worker._backend = types.SimpleNamespace(shard=fail)


@ray.remote(num_cpus=1)
class OtherJob:
    def ping(self):
        pass


class Warnings(logging.Handler):
    """Records them, and ends one of the other jobs once it is told that fedlean waits."""

    def emit(self, record):
        found.setdefault("warnings", []).append(record.getMessage())
        if record.getMessage().startswith("Waiting") and others:
            ray.kill(others.pop())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def descendants():
    alive = lambda child: child.status() != psutil.STATUS_ZOMBIE
    return list(filter(alive, psutil.Process().children(recursive=True)))


plain = build()
inner = compression.CompressedMeanFactory(compression.Drive(), seed=0)
combined = build(
    aggregator=simple_fedavg.ImportanceSamplingFactory(4, inner, seed=0),
    server_optimizer=block_replay.GaussianReplay(2, seed=0),
)
with fed_runtime.set_local_context(threads=2):
    expected, expected_combined = train(plain), train(combined)

found = {}
cluster = Cluster()
for gpus in range(2):  # Ray counts a GPU that it is told of, though nobody can use it.
    cluster.add_node(
        num_cpus=1, num_gpus=gpus, node_ip_address="127.0.0.1", object_store_memory=100 << 20
    )
logging.getLogger("fed_runtime").addHandler(Warnings())
others = []
with fed_runtime.set_ray_context(cluster.address) as context:
    found["describe"] = context.describe()
    found["plain_gap"] = float(abs(train(plain) - expected).max())
    datasets = [tf.data.Dataset.from_tensor_slices(a).batch(4).prefetch(1) for a in arrays]
    found["dataset_gap"] = float(abs(train(plain, datasets) - expected).max())
    undisturbed = train(combined)
    found["combined_gap"] = float(abs(undisturbed - expected_combined).max())
    found["times_sent"] = context.data.bytes_sent / sum(x.nbytes + y.nbytes for x, y in arrays)
    try:
        train(plain, [*clients, fed_runtime.batched((arrays[0][0], arrays[0][1] + 7), 4)])
    except fed_runtime.ClientError as error:
        found["failed_client"] = error.client
    absent = tf.data.Dataset.from_tensor_slices(["/absent"]).flat_map(tf.data.TextLineDataset)
    try:
        train(plain, [absent.map(lambda _: arrays[0])])
    except ValueError as error:
        found["absent_file"] = str(error)
    killed = kill_a_worker_at_phase(context, 3)
    found["gap_after_loss"] = float(abs(train(combined) - undisturbed).max())
    found["worker_died"] = killed not in [child.pid for child in descendants()]
    for member in context._pool.members:
        ray.get(member.actor.__ray_call__.remote(run_out_of_memory))
    found["gap_out_of_memory"] = float(abs(train(combined) - undisturbed).max())
found["gpu_warning"] = found.pop("warnings")[0]

ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
others += [OtherJob.remote(), OtherJob.remote()]
ray.get([job.ping.remote() for job in others])
wait_until(lambda: "CPU" not in ray.available_resources())
only_cores = mock.patch.object(ray, "cluster_resources", lambda: {"CPU": 2})
with only_cores, fed_runtime.set_ray_context() as context:
    found["gap_when_busy"] = float(abs(train(combined) - undisturbed).max())
    ray.kill(others.pop())
    wait_until(lambda: context._pool.member(0) is not context._pool.member(1))
    with mock.patch.object(ray, "cluster_resources", lambda: {"CPU": 3}):
        found["gap_when_grown"] = float(abs(train(plain) - expected).max())
        found["grown"] = context.num_shards
found["busy_warnings"] = found.pop("warnings")
ray.shutdown()
cluster.shutdown()
psutil.wait_procs(descendants(), timeout=20)

os.environ.update(
    json.loads(sys.argv[1])
)  # From here on, a GPU that XLA's processor stands in for.
ray.init(num_cpus=1, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1")
with fed_runtime.set_ray_context() as context:
    found["gpu_gap"] = float(abs(train(combined) - expected_combined).max())
    found["gpu_describe"] = context.describe()
    steps = lambda actor: actor._backend.device.busy_steps
    found["gpu_steps"] = ray.get(context._pool.members[0].actor.__ray_call__.remote(steps))
ray.shutdown()
psutil.wait_procs(descendants(), timeout=20)

with fed_runtime.set_ray_context(workers=1):
    total = tff.federated_computation(tff.federated_sum, tff.FederatedType(np.int32, tff.CLIENTS))
    found["private_sum"] = int(total([1, 2, 3]))
    listening = [c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    found["addresses"] = sorted({address.removeprefix("::ffff:") for address in listening})
    started = descendants()
found["left_behind"] = [
    child.cmdline()
    for child in psutil.wait_procs(started, timeout=20)[1]
    if child.status() != psutil.STATUS_ZOMBIE
]
print(json.dumps(found))
