"""What holds for both replays."""

import collections
import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from block_replay import CovarianceReplay, CycleAverage, GaussianReplay, change_block
from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

optimizers = tff.learning.optimizers
SPEC = tf.TensorSpec([2])


@pytest.fixture(
    scope="module",
    params=[functools.partial(GaussianReplay, seed=0), CovarianceReplay],
    ids=["gaussian", "covariance"],
)
def replay(request):
    return request.param


@pytest.fixture(scope="module")
def four_blocks(replay, drive):
    return drive(replay(4), [0.0, 0.0])


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(0.5, 1e6)), min_size=1, max_size=10))
def test_constant_updates_mix_by_the_latest_sizes_in_any_order(four_blocks, schedule):
    four_blocks.reset()
    updates, sizes = np.array([[1, -1], [2, 0], [-4, 3], [8, 5]]), np.zeros(4)
    for block, size in schedule:
        sizes[block] = size
        step = four_blocks.step(updates[block], block, size)
        np.testing.assert_allclose(step, sizes @ updates / sizes.sum(), atol=1e-4)


def test_naming_the_active_block_again_or_one_without_rounds_changes_nothing(four_blocks):
    ends = []
    for noisy in (False, True):
        four_blocks.reset()
        for done, update in enumerate(np.random.default_rng(0).normal(size=(12, 2))):
            if noisy:
                four_blocks.state = change_block(None, four_blocks.state, 3, 1000)
            four_blocks.step(update, done // 3 % 2 if noisy or done % 3 == 0 else None)
        ends.append(four_blocks.weights)
    np.testing.assert_array_equal(*ends)


@pytest.mark.parametrize("name", ["sgdm", "adam", "adamw", "yogi", "adagrad", "rmsprop"])
def test_within_one_block_it_is_the_inner_optimizer(replay, drive, name):
    inner = getattr(optimizers, f"build_{name}")(0.1)
    wrapped, bare = drive(replay(2, inner), [1.0, 2.0]), drive(inner, [1.0, 2.0])
    for update in ([1, -2], [0, 0], [3, 1]):
        np.testing.assert_allclose(wrapped.step(update), bare.step(update), atol=1e-6)


def test_any_structure_shape_and_float_type(replay):
    optimizer = replay(2)
    model = {
        "scalar": tf.constant(0, tf.float64),
        "rest": (tf.zeros([3], tf.float16), tf.zeros([2, 2, 5, 3])),
    }
    state = optimizer.initialize(tf.nest.map_structure(tf.TensorSpec.from_tensor, model))
    moved = model
    for block, value in [(0, 1), (0, 1), (1, 3), (0, 1)]:
        state = change_block(None, state, block, 1)
        state, moved = optimizer.next(
            state, moved, tf.nest.map_structure(lambda t, v=value: t + v, model)
        )
    for before, after in zip(*map(tf.nest.flatten, (model, moved)), strict=True):
        np.testing.assert_array_equal(after.numpy(), before.numpy() - 6, strict=True)


def test_hyperparameters_include_the_inner_optimizers(replay):
    optimizer = CycleAverage(4, replay(3, optimizers.build_sgdm(0.5, momentum=0.9)))
    state = change_block(None, optimizer.initialize(SPEC), 2, 30)
    hparams = optimizer.get_hparams(state)
    assert hparams == {"learning_rate": 0.5, "momentum": 0.9, "block": 2, "block_size": 30}
    hparams.update(learning_rate=0.25, block=1)
    assert optimizer.get_hparams(optimizer.set_hparams(state, hparams)) == hparams


@pytest.mark.parametrize("num_blocks", [2, 20])
def test_memory_is_as_documented(replay, num_blocks):
    spec = tf.TensorSpec([300, 200])
    state = tf.nest.map_structure(np.asarray, replay(num_blocks).initialize(spec))
    floats = (2 * num_blocks + 4) * 300 * 200
    if replay is CovarianceReplay:
        floats = (2 * num_blocks + 3) * 300 * 200 + 16 * (
            (3 * num_blocks + 2) * 300 + num_blocks * 200
        )
    assert weights.num_bytes(state) == pytest.approx(4 * floats, rel=1e-3)


@pytest.mark.parametrize(
    ("block", "size", "message"),
    [
        *[(block, 1, "block must be a whole number from 0 to 2") for block in (-1, 3, 1.0, "1")],
        *[(0, size, "size must be a positive") for size in (0, -5, np.nan, np.inf, 1e39, None)],
    ],
)
def test_change_block_refuses_bad_values(replay, block, size, message):
    with pytest.raises(UserError, match=message):
        change_block(None, replay(3).initialize(SPEC), block, size)


@pytest.mark.parametrize("hparams", [{"block": 3}, {"block": -1}, {"block_size": 0.0}])
def test_bad_values_from_set_hparams_stop_the_round(replay, hparams):
    optimizer = replay(3)
    state = optimizer.set_hparams(optimizer.initialize(SPEC), collections.OrderedDict(hparams))
    with pytest.raises(tf.errors.InvalidArgumentError, match="block must be from 0 to 2"):
        optimizer.next(state, tf.zeros([2]), tf.ones([2]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: GaussianReplay(1), "num_blocks must be a whole number from 2"),
        (lambda: CovarianceReplay(1001), "num_blocks must be a whole number from 2 to 1,000"),
        (lambda: CovarianceReplay(2, rank=0), "rank must be"),
        (lambda: GaussianReplay(2, seed=0.5), "seed must be"),
        (lambda: CovarianceReplay(2, keras.optimizers.SGD()), "inner must be a TFF optimizer"),
        (lambda: CycleAverage(0), "cycle_rounds must be"),
        (lambda: change_block(None, CycleAverage(2).initialize(SPEC), 0, 1), "one GaussianReplay"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(UserError, match=message):
        build()


@pytest.mark.parametrize("shape", [[0], [0, 3], [3, 0]])
def test_a_weight_without_elements_changes_nothing(replay, shape):
    def train(values):
        optimizer = CycleAverage(2, replay(2))
        state = optimizer.initialize([tf.TensorSpec(t.shape) for t in values])
        for block in (0, 0, 1, 1, 0):
            state = change_block(None, state, block, 1)
            state, values = optimizer.next(state, values, [t / 3 + block for t in values])
        return values

    empty, beside = train([tf.zeros(shape), tf.constant([1.0, 2.0])])
    assert empty.shape == shape
    np.testing.assert_array_equal(beside, train([tf.constant([1.0, 2.0])])[0])
