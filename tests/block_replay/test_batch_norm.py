"""Under a replay, BatchNorm trains and predicts with the moments of all the blocks."""

import functools

import numpy as np
import pytest

import block_replay
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

rng = np.random.default_rng(0)
rows = lambda n, shift: rng.normal(shift, 1 + abs(shift), (n, 2, 2, 3)).astype("f")
BLOCKS = [[rows(5, -2), rows(8, 0)], [rows(3, 4), rows(1, 1), rows(2, 3)]]
EPSILON = 1e-3


def build(**options):
    layers = keras.layers
    norm = lambda: layers.BatchNormalization(epsilon=EPSILON, input_shape=(2, 2, 3), **options)
    return simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([norm()]),
        "mse",
        (tf.TensorSpec([None, 2, 2, 3]),) * 2,
        client_optimizer=tff.learning.optimizers.build_sgdm(0.0),
        server_optimizer=block_replay.CycleAverage(2, block_replay.GaussianReplay(2, seed=0)),
    )


process = functools.cache(build)


def visit(state, block, batch_size=3, clients=None):
    state = block_replay.change_block(process(), state, block, sum(map(len, BLOCKS[block])))
    data = [fed_runtime.batched((x, 0 * x), batch_size) for x in clients or BLOCKS[block]]
    return process().next(state, data)


def moments(*clients):
    x = np.concatenate(clients).reshape(-1, 3)
    return x.mean(0), x.var(0)


def assert_holds(state, expected):
    np.testing.assert_allclose(state.global_model_weights.non_trainable, expected, 1e-4, 1e-5)


def test_the_model_holds_the_moments_of_all_the_rows_seen():
    state = visit(process().initialize(), 0).state
    assert_holds(state, moments(*BLOCKS[0]))
    for block in (1, 1, 0):
        state, metrics = visit(state, block)
        assert_holds(state, moments(*BLOCKS[0], *BLOCKS[1]))
    assert metrics["uplink_bytes"] == 2 * (4 * 6 + 4)  # At a rate of 0, no update is sent.
    assert metrics["downlink_bytes"] == 2 * (4 * 12 + 4)  # The block's share goes down too.
    state = visit(state, 1, clients=[BLOCKS[1][0] * np.nan]).state
    assert_holds(state, moments(*BLOCKS[0], *BLOCKS[1]))


def test_a_batch_is_normalized_as_if_the_other_block_were_in_it():
    x = np.concatenate(BLOCKS[1])
    metrics = visit(visit(process().initialize(), 0).state, 1, len(x), [x]).metrics
    mean, variance = moments(*BLOCKS[0], x)
    expected = np.mean((x - mean) ** 2 / (variance + EPSILON))
    assert metrics["train"]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_checkpoint_from_before_the_blocks_had_statistics_resumes(tmp_path):
    state, checkpoints = visit(process().initialize(), 0).state, simple_fedavg.Checkpoints(tmp_path)
    del state.client_work["block_statistics"]
    checkpoints.save(simple_fedavg.training.checkpoints.Checkpoint(1, state, {}))
    state = checkpoints.load(process().initialize()).state
    assert_holds(state, moments(*BLOCKS[0]))
    assert_holds(visit(visit(state, 1).state, 0).state, moments(*BLOCKS[0], *BLOCKS[1]))


def test_renorm_is_refused():
    with pytest.raises(UserError, match="cannot do with renorm"):
        build(renorm=True)
