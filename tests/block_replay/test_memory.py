"""A round frees what it used at once: the garbage collector may run seldom, or be off."""

import gc
import weakref

import numpy as np
import pytest

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

SPEC = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1]))


def model_fn():
    return keras.Sequential([keras.layers.Dense(1, input_dim=2)])


def test_a_thousand_rounds_with_every_feature_leave_nothing_to_the_collector(tmp_path):
    codec = compression.build_aggregator("uniform", measure_error=True, seed=0)
    adam = tff.learning.optimizers.build_adam(0.01)
    process = simple_fedavg.build_fed_avg(
        model_fn,
        "mse",
        SPEC,
        server_optimizer=block_replay.CycleAverage(2, block_replay.CovarianceReplay(2, adam)),
        aggregator=simple_fedavg.ImportanceSamplingFactory(1, codec, seed=0),
        distributor=compression.build_downlink(8, seed=0),
        proximal_strength=0.1,
        clip_norm=1.0,
        seed=0,
    )
    rows = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("f")
    clients = [fed_runtime.batched((r[:, :2], r[:, 2:]), 4, shuffle_seed=0) for r in rows]
    evaluation = simple_fedavg.build_fed_eval(model_fn, "mse", SPEC)
    memories, alive, garbage = [], [], []

    def evaluate(state):
        weights = block_replay.averaged_weights(process, state)
        return {"test_loss": evaluation(weights, clients)["pooled"]["loss"]}

    def before_round(state, number):
        memories.append(weakref.ref(state.finalizer.inner.active.update))
        if number in (200, 1000):
            alive.append(sum(memory() is not None for memory in memories))
            garbage.append(gc.collect())  # The first clears what compiling has left.
            while gc.collect():  # Collecting an earlier test's computation frees its program.
                pass
        return block_replay.change_block(process, state, number % 2, 4)

    gc.disable()
    try:
        simple_fedavg.Trainer(
            process,
            clients,
            1000,
            evaluate=evaluate,
            rounds_per_eval=50,
            before_round=before_round,
            sinks=[simple_fedavg.CsvSink(tmp_path / "metrics.csv")],
            checkpoints=simple_fedavg.Checkpoints(tmp_path, seconds=0.5),
        ).run()
    finally:
        gc.enable()
    assert garbage[1] == 0 and alive[1] <= 3


def test_a_replay_inside_another_is_still_seen():
    twice = block_replay.GaussianReplay(2, block_replay.GaussianReplay(2))
    with pytest.raises(UserError, match="holds 2"):
        block_replay.change_block(None, twice.initialize([tf.TensorSpec([1])]), 0, 1)


def test_successive_states_share_the_memories_that_did_not_change():
    process = simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.layers.Dense(10_000, input_dim=2)]),
        "mse",
        SPEC,
        server_optimizer=block_replay.GaussianReplay(3),
    )
    clients = [fed_runtime.batched((np.ones((2, 2), "f"), np.ones((2, 1), "f")), 2)]
    state = process.initialize()
    state.global_model_weights.trainable[0][...] = 0  # The graph's constant is not reached.
    assert process.initialize().global_model_weights.trainable[0].any()
    for block, shared in [(0, [True, True, True]), (2, [False, True, True])]:
        before = block_replay.change_block(process, state, block, 1)
        state = process.next(before, clients).state
        pairs = zip(before.finalizer.stored.vectors, state.finalizer.stored.vectors)
        assert [np.shares_memory(*pair) for pair in pairs] == shared
    assert state.finalizer.stored.vectors[0].any()
    kernel = process.get_model_weights(state).trainable[0]
    assert not np.shares_memory(kernel, state.global_model_weights.trainable[0])
