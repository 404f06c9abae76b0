"""An IterativeProcess of one's own: the first principal component by federated power iteration."""

import numpy as np

import compression
import fed_runtime
import simple_fedavg
from fed_core.imports import tf, tff

SIZE = 256
vector = tff.TensorType(np.float32, [SIZE])
batch = tff.TensorType(np.float32, [None, SIZE])
inner = compression.CompressedMeanFactory(compression.Eden(bits=4), seed=0)
sampler = simple_fedavg.ImportanceSamplingFactory(10, inner, seed=0)
aggregation = sampler.create(vector, tff.TensorType(np.float32))


@tff.tensorflow.computation((vector, vector), batch)
def step(progress: tuple, rows: tf.Tensor) -> tuple:
    """Adds XᵀXv for one batch. A step with no variables is what the runtime lowers best."""
    v, total = progress
    return v, total + tf.linalg.matvec(rows, tf.linalg.matvec(rows, v), transpose_a=True)


@tff.federated_computation(vector, tff.SequenceType(batch))
def client_product(v: tff.Value, data: tff.Value) -> tff.Value:
    start = tff.tensorflow.computation(lambda v: (v, tf.zeros_like(v)))(v)
    return tff.sequence_reduce(data, start, step)[1]


@tff.federated_computation
def initialize() -> tff.Value:
    v = tff.federated_value(np.ones(SIZE, np.float32), tff.SERVER)
    return tff.federated_zip((v, aggregation.initialize()))


@tff.federated_computation(
    initialize.type_signature.result, tff.FederatedType(tff.SequenceType(batch), tff.CLIENTS)
)
def next_round(state: tff.Value, data: tff.Value) -> tuple:
    products = tff.federated_map(client_product, (tff.federated_broadcast(state[0]), data))
    mean = aggregation.next(state[1], products, tff.federated_value(1.0, tff.CLIENTS))
    v = tff.federated_map(tff.tensorflow.computation(lambda v: v / tf.norm(v)), mean.result)
    return tff.federated_zip((v, mean.state)), mean.measurements


process = tff.templates.IterativeProcess(initialize, next_round)
spread = np.r_[10, np.ones(SIZE - 1)]  # The first axis is the answer.
clients = np.random.default_rng(0).normal(0, spread, (30, 50, SIZE))
state = process.initialize()
for _ in range(8):
    state, measured = process.next(state, [fed_runtime.batched(rows, 25) for rows in clients])
print(f"cosine with the answer {abs(state[0][0]):.3f}; {measured['uplink_bytes']} bytes a round")
