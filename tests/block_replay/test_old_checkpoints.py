"""`checkpoints_v1/` holds what `train(name, ROUNDS)` gave in release 0.1.0, as it saved that."""

import json
import pathlib

import numpy as np
import pytest

import block_replay
import simple_fedavg
from fed_core.imports import tf
from simple_fedavg.training.checkpoints import Checkpoint

SAMPLES = pathlib.Path(__file__).parent / "checkpoints_v1"
SHAPES = [(2, 2, 3), (3,), (3, 5), ()] + [(1,)] * 7  # Past ten, names do not sort as numbers do.
BLOCKS = [0, 0, 2, 2, 1, 1, 0, 0, 2]
ROUNDS = len(BLOCKS)
REPLAYS = {
    "covariance": lambda: block_replay.CovarianceReplay(3, rank=2),
    "gaussian": lambda: block_replay.GaussianReplay(3, seed=0),
}


def train(name, rounds):
    optimizer, rng = block_replay.CycleAverage(2, REPLAYS[name]()), np.random.default_rng(0)
    draw = lambda: [tf.constant(rng.normal(size=shape), tf.float32) for shape in SHAPES]
    state = optimizer.initialize(list(map(tf.TensorSpec, SHAPES)))
    for block in BLOCKS[:rounds]:
        state = block_replay.change_block(None, state, block, block + 1)
        state, _ = optimizer.next(state, draw(), draw())
    return tf.nest.map_structure(np.asarray, {"finalizer": state})


@pytest.mark.parametrize("name", REPLAYS)
def test_a_released_checkpoint_gives_the_state_of_the_same_rounds_today(name, tmp_path):
    loaded = simple_fedavg.Checkpoints(SAMPLES / name).load(train(name, 0)).state
    found, expected = (state["finalizer"].inner for state in (loaded, train(name, ROUNDS)))
    if name == "gaussian":
        assert expected.others[1].any()
    else:
        assert expected.others.anchors.any()
    for old, new in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(old, new, atol=1e-4)
        assert old.dtype == new.dtype

    again = simple_fedavg.Checkpoints(tmp_path)
    again.save(Checkpoint(ROUNDS, loaded, {}))
    np.testing.assert_equal(again.load(train(name, 0)).state, loaded)
    assert json.loads(np.load(next(tmp_path.iterdir()))["fedlean"].item())["format"] == 4
