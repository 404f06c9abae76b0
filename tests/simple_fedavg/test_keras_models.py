"""One client's round must be what Keras's own `train_on_batch` does, for any kind of model."""

import collections
import random

import numpy as np
import pytest

import fed_runtime
import simple_fedavg
from fed_core.imports import tf, tff

layers = tf.keras.layers
MSE = tf.keras.losses.MeanSquaredError()
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=(7, *shape)).astype("f")
TOKENS = rng.integers(0, 9, (7, 4)).astype(np.int32)


def build(model_fn, arrays, loss=MSE, **options):
    spec = tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), arrays)
    optimizer = tff.learning.optimizers.build_sgdm(0.1)
    return simple_fedavg.build_fed_avg(model_fn, loss, spec, client_optimizer=optimizer, **options)


def everything():
    words, numbers = layers.Input([4], dtype=tf.int32), layers.Input([3])
    text = layers.Embedding(9, 3, mask_zero=True)(words)
    text = layers.LSTM(3)(layers.GRU(3, return_sequences=True)(text))
    table = layers.BatchNormalization()(layers.Dense(4, trainable=False)(numbers))
    both = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(
        layers.concatenate([text, table])
    )
    outputs = [layers.Dense(1, name="z")(both), layers.Dense(2, name="a")(both)]
    return tf.keras.Model({"words": words, "numbers": numbers}, outputs)


def convolutions():
    stack = [layers.Conv2D(4, 3, padding="same", activation="relu"), layers.MaxPool2D(3, 2, "same")]
    stack += [
        layers.Conv2D(4, 2, strides=2, groups=2, kernel_constraint="non_neg"),
        layers.Conv2DTranspose(2, 2),
        layers.AvgPool2D(),
    ]
    return tf.keras.Sequential([layers.Input([9, 8, 2]), *stack, layers.Flatten(), layers.Dense(1)])


class Branching(layers.Layer):
    def build(self, shape):
        self.highest = self.add_weight(shape=[], initializer="zeros", trainable=False)

    def call(self, x):
        if tf.reduce_max(x) > self.highest:
            self.highest.assign(tf.reduce_max(x))
        self.add_metric(tf.reduce_mean(x), name="seen")
        return x / self.highest


def preprocessing():
    scale = layers.Normalization(mean=np.arange(200.0), variance=np.full(200, 1e4))
    stack = [layers.Input([1], dtype=tf.string), layers.StringLookup(vocabulary=["a", "b"])]
    return tf.keras.Sequential(
        [*stack, layers.Embedding(3, 200), layers.Flatten(), scale, layers.Dense(1)]
    )


MODELS = {
    "everything": (
        everything,
        (
            collections.OrderedDict(words=TOKENS, numbers=normal(3)),
            {"z": normal(1), "a": normal(2)},
        ),
    ),
    "convolutions": (convolutions, (normal(9, 8, 2), normal(1))),
    "branching": (
        lambda: tf.keras.Sequential([layers.Input([3]), Branching(), layers.Dense(1)]),
        (normal(3), normal(1)),
    ),
    "preprocessing": (preprocessing, (np.array([[c] for c in "abcabba"], object), normal(1))),
    "embedding": (
        lambda: tf.keras.Sequential(
            [
                layers.Embedding(9, 3, input_length=4),
                layers.GlobalAvgPool1D(),
                layers.Dense(1, "tanh"),
            ]
        ),
        (TOKENS, normal(1)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_round_is_keras_training(name, on_native):
    model_fn, arrays = MODELS[name]
    model = model_fn()
    process, data = build(lambda: model, arrays), fed_runtime.batched(arrays, 4)
    # Five clients with the same data act as one, and are computed together where that is possible.
    results = [process.next(process.initialize(), [data] * 5).state.global_model_weights]
    with on_native():
        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(4)
        results.append(
            process.next(process.initialize(), [data, dataset]).state.global_model_weights
        )
    model.compile(tf.keras.optimizers.SGD(0.1), MSE, run_eagerly=True)
    for batch in data:
        model.train_on_batch(*batch)
    expected = [*model.trainable_weights, *model.non_trainable_weights]
    for result in results:
        for found, wanted in zip(tf.nest.flatten(result), expected, strict=True):
            np.testing.assert_allclose(found, wanted.numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("policy", "error"), [("mixed_float16", 0.02), ("mixed_bfloat16", 0.1)])
def test_mixed_precision_trains_as_keras_does_within_its_rounding(policy, error):
    def model_fn():
        seeded = lambda seed: {
            "dtype": policy,
            "kernel_initializer": tf.keras.initializers.GlorotUniform(seed),
        }
        stack = [layers.Conv2D(4, 3, **seeded(1)), layers.Conv2D(4, 2, strides=2, **seeded(2))]
        stack += [layers.Flatten(), layers.Dense(1, **seeded(3)), layers.Activation("linear")]
        return tf.keras.Sequential([layers.Input([9, 8, 2]), *stack])

    model, (_, arrays) = model_fn(), MODELS["convolutions"]
    process, data = build(lambda: model, arrays), fed_runtime.batched(arrays, 4)
    before = model.get_weights()
    result = process.next(process.initialize(), [data] * 5).state.global_model_weights
    model.compile(tf.keras.optimizers.SGD(0.1), MSE, run_eagerly=True)
    for batch in data:
        model.train_on_batch(*batch)
    for start, found, wanted in zip(before, result.trainable, model.get_weights(), strict=True):
        assert np.linalg.norm(found - wanted) < error * np.linalg.norm(wanted - start)


def test_statistics_are_averaged_and_counted_and_frozen_weights_are_untouched():
    stack = lambda: [layers.BatchNormalization(momentum=0.0), layers.Dense(1, trainable=False)]
    clients = [(normal(2)[:n] + n, normal(1)[:n]) for n in (2, 6)]
    process = build(lambda: tf.keras.Sequential(stack()), clients[0])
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
    tf.keras.utils.set_random_seed(0)
    same = (np.ones([2, 1], "f"), np.ones([2, 1], "f"))
    process = build(lambda: tf.keras.Sequential([Masks(), layers.Dense(1)]), same, seed=seed)
    run = lambda state, arrays: process.next(state, [fed_runtime.batched(arrays, 1)]).state
    masks = lambda state: state.global_model_weights.non_trainable[0].reshape(6, 64)
    first = run(process.initialize(), same)
    others = run(first, same), run(process.initialize(), (same[0] * 2, same[1]))
    assert len(np.unique(np.concatenate([masks(first), *map(masks, others)]), axis=0)) == 18
    assert np.array_equal(masks(first), masks(run(process.initialize(), same))) == (
        seed is not None
    )


def test_the_seed_fixes_the_starting_weights_and_nothing_else():
    model_fn = lambda: tf.keras.Sequential([layers.Dense(1)])
    before = random.getstate(), np.random.get_state()
    starts = [build(model_fn, (normal(3), normal(1)), seed=s).initialize() for s in (1, 1, 2)]
    first, again, other = (state.global_model_weights.trainable[0] for state in starts)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)


def test_augmentation_layers_draw_from_the_seed():
    stack = lambda: [
        layers.RandomFlip(),
        layers.GaussianNoise(0.1),
        layers.Flatten(),
        layers.Dense(1),
    ]
    arrays = normal(3, 3, 1), normal(1)
    process = build(lambda: tf.keras.Sequential(stack()), arrays, seed=0)
    runs = [process.next(process.initialize(), [fed_runtime.batched(arrays, 4)]) for _ in range(2)]
    assert runs[0].metrics["model_updated"]
    np.testing.assert_equal(runs[0].state, runs[1].state)


def test_metrics_follow_masks_and_may_be_built_late():
    def scores(stack, arrays, metric):
        model = tf.keras.Sequential(stack)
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
        lambda: tf.keras.metrics.MeanAbsoluteError("score"),
    )
    scores(
        [layers.Dense(1)], (normal(3), normal(1)), lambda: tf.keras.metrics.R2Score(name="score")
    )
