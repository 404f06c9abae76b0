"""What a Keras model keeps, draws and scores in a round. test_against_keras.py has its steps."""

import concurrent.futures
import random

import numpy as np
import pytest

import fed_runtime
import simple_fedavg
from fed_core.imports import keras, tf, tff
from simple_fedavg.keras_model.pure_model import PureModel

layers = keras.layers
MSE = keras.losses.MeanSquaredError()
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=(7, *shape)).astype("f")
TOKENS = rng.integers(0, 9, (7, 4)).astype(np.int32)


def build(model_fn, arrays, loss=MSE, **options):
    spec = tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), arrays)
    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    return simple_fedavg.build_fed_avg(model_fn, loss, spec, client_optimizer=optimizer, **options)


def test_statistics_are_averaged_and_counted_and_frozen_weights_are_untouched():
    stack = lambda: [layers.BatchNormalization(momentum=0.0), layers.Dense(1, trainable=False)]
    clients = [(normal(2)[:n] + n, normal(1)[:n]) for n in (2, 6)]
    process = build(lambda: keras.Sequential(stack()), clients[0])
    start = process.initialize()
    state, metrics = process.next(start, [fed_runtime.batched(client, 8) for client in clients])
    mean, _, *frozen = state.global_model_weights.non_trainable
    np.testing.assert_allclose(mean, np.concatenate([x for x, _ in clients]).mean(0), rtol=1e-6)
    np.testing.assert_equal(frozen, list(start.global_model_weights.non_trainable[2:]))
    assert metrics["uplink_bytes"] == 2 * 4 * (4 + 4 + 1)


class Masks(layers.Layer):
    """Keeps the masks of two steps, each from a plain draw and two turns of a loop."""

    def build(self, shape):
        self.masks = self.add_weight(shape=[2, 3, 64], initializer="zeros", trainable=False)
        self.dropout = layers.Dropout(0.5)

    def call(self, x, training=None):
        draw = lambda _: self.dropout(tf.ones(64), training=training)
        masks = tf.concat([[draw(0)], tf.map_fn(draw, tf.zeros(2))], 0)
        self.masks.assign(tf.stack([self.masks[1], masks]))
        return x


@pytest.mark.parametrize("seed", [None, 3])
def test_dropout_masks_are_fresh_and_follow_the_seed(seed):
    keras.utils.set_random_seed(0)
    same = (np.ones([2, 1], "f"), np.ones([2, 1], "f"))
    process = build(lambda: keras.Sequential([Masks(), layers.Dense(1)]), same, seed=seed)
    run = lambda state, arrays: process.next(state, [fed_runtime.batched(arrays, 1)]).state
    masks = lambda state: state.global_model_weights.non_trainable[0].reshape(6, 64)
    first = run(process.initialize(), same)
    others = run(first, same), run(process.initialize(), (same[0] * 2, same[1]))
    assert len(np.unique(np.concatenate([masks(first), *map(masks, others)]), axis=0)) == 18
    assert np.array_equal(masks(first), masks(run(process.initialize(), same))) == (
        seed is not None
    )


def test_the_seed_fixes_the_starting_weights_and_nothing_else():
    model_fn = lambda: keras.Sequential([layers.Dense(1)])
    before = random.getstate(), np.random.get_state()
    starts = [build(model_fn, (normal(3), normal(1)), seed=s).initialize() for s in (1, 1, 2)]
    first, again, other = (state.global_model_weights.trainable[0] for state in starts)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)


def test_builds_in_threads_give_the_same_round_and_leave_no_switch_on():
    arrays = normal(3), normal(1)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        processes = [*threads.map(lambda s: build(with_dropout, arrays, seed=s), [1, 2, 1])]
    processes.append(build(with_dropout, arrays, seed=2))
    data = [fed_runtime.batched(arrays, 4)]
    ends = [p.next(p.initialize(), data).state.global_model_weights for p in processes]
    np.testing.assert_equal(ends[:2], ends[2:])
    assert not np.array_equal(ends[0].trainable[0], ends[1].trainable[0])
    assert tf.config.functions_run_eagerly() is False


def with_dropout():
    return keras.Sequential([layers.Dense(4), layers.Dropout(0.5), layers.Dense(1)])


def test_a_user_s_model_is_left_as_it_was():
    model = keras.Sequential(
        [layers.Input([4, 2]), layers.LayerNormalization(), layers.GRU(2), layers.Dense(1)]
    )
    before = [set(vars(layer)) for layer in model.layers], model.get_weights()
    build(lambda: model, (normal(4, 2), normal(1)))
    np.testing.assert_equal(
        ([set(vars(each)) for each in model.layers], model.get_weights()), before
    )


def test_augmentation_layers_draw_from_the_seed():
    stack = lambda: [
        layers.RandomFlip(),
        layers.GaussianNoise(0.1),
        layers.Flatten(),
        layers.Dense(1),
    ]
    arrays = normal(3, 3, 1), normal(1)
    process = build(lambda: keras.Sequential(stack()), arrays, seed=0)
    runs = [process.next(process.initialize(), [fed_runtime.batched(arrays, 4)]) for _ in range(2)]
    assert runs[0].metrics["model_updated"]
    np.testing.assert_equal(runs[0].state, runs[1].state)


def test_metrics_follow_masks_and_may_be_built_late():
    def scores(stack, arrays, metric):
        model = keras.Sequential(stack)
        model.compile(loss=MSE, metrics=[metric()], run_eagerly=True)
        expected = model.test_on_batch(*arrays)
        spec = tuple(tf.TensorSpec((None, *a.shape[1:]), a.dtype) for a in arrays)
        evaluate = simple_fedavg.build_fed_eval(
            lambda: model, MSE, spec, metrics_fn=lambda: [metric()]
        )
        weights = tff.learning.models.ModelWeights.from_model(model)
        found = evaluate(weights, [fed_runtime.batched(arrays, 7)])["pooled"]
        assert [found["loss"], found["score"]] == pytest.approx(expected, rel=1e-5)

    padded = TOKENS * np.int32([1, 1, 0, 0]), normal(4, 1)
    scores(
        [layers.Embedding(9, 1, mask_zero=True)],
        padded,
        lambda: keras.metrics.MeanAbsoluteError("score"),
    )
    scores([layers.Dense(1)], (normal(3), normal(1)), lambda: keras.metrics.R2Score(name="score"))


def test_a_model_with_no_input_layer_is_built_for_sequences_of_any_length():
    stack = lambda: [layers.Conv1D(2, 3), layers.GlobalMaxPool1D(), layers.Dense(1, "sigmoid")]
    metrics_fn = lambda: [keras.metrics.AUC(multi_label=True)]  # It is built by its first batch.
    specs = [(tf.TensorSpec([None, length, 2]), tf.TensorSpec([None, 1])) for length in (None, 5)]
    free, fixed = (
        PureModel(lambda: keras.Sequential(stack()), MSE, spec, metrics_fn, 0) for spec in specs
    )
    np.testing.assert_equal(tuple(free.initial_weights), tuple(fixed.initial_weights))
    x, y = normal(9, 2), np.ones((7, 1), "f")
    one_batch, _ = free.trace(training=True)
    result, _ = one_batch(free.initial_weights, free.empty_tally(), (x, y), np.int64([0, 0]), ())
    assert float(result.tally.loss) == pytest.approx(
        7 * float(MSE(y, free.keras_model(x))), rel=1e-5
    )
