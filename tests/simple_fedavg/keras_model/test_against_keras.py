"""A round must be the mean of what Keras's own `train_on_batch` does at each client."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytest

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

layers, losses = keras.layers, keras.losses
MSE = losses.MeanSquaredError()
SIZES = [5, 5, 5, 5, 2]  # Four clients are computed together where that is possible.
ROWS = sum(SIZES)
rng = np.random.default_rng(0)
normal = lambda *shape: rng.normal(size=(ROWS, *shape)).astype("f")
classes = lambda count, *shape: rng.integers(0, count, (ROWS, *shape), np.int32)
PADDED = (classes(8, 4) + 1) * (np.arange(4) <= classes(4, 1))


class Case(NamedTuple):
    model_fn: Callable
    arrays: Any
    loss: Any = MSE  # None takes what the model is compiled with.
    error: float = 1e-4  # Relative to how far Keras moves each tensor.


def stack(*parts, kind=keras.Sequential):
    return kind([layers.Input([3]), *parts])


def dense(width=1, activation=None):
    return lambda: stack(layers.Dense(4, "tanh"), layers.Dense(width, activation))


def everything():
    words, numbers = layers.Input([4], dtype="int32"), layers.Input([3])
    text = layers.Embedding(9, 3, mask_zero=True)(words)
    text = layers.LSTM(3)(layers.GRU(3, return_sequences=True)(text))
    table = layers.BatchNormalization()(layers.Dense(4, trainable=False)(numbers))
    both = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")(
        layers.concatenate([text, table])
    )
    outputs = [layers.Dense(1, name="z")(both), layers.Dense(2, name="a")(both)]
    return keras.Model({"words": words, "numbers": numbers}, outputs)


def convolutions():
    parts = [layers.Conv2D(4, 3, padding="same", activation="relu"), layers.MaxPool2D(3, 2, "same")]
    parts += [
        layers.Conv2D(4, 2, strides=2, groups=2, kernel_constraint="non_neg"),
        layers.Conv2DTranspose(2, 2),
        layers.AvgPool2D(2),
    ]
    return keras.Sequential([layers.Input([9, 8, 2]), *parts, layers.Flatten(), layers.Dense(1)])


class Branching(layers.Layer):
    def build(self, shape):
        self.highest = self.add_weight(shape=[], initializer="zeros", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if tf.reduce_max(x) > self.highest:
            self.highest.assign(tf.reduce_max(x))
        return x / self.highest


def preprocessing():
    scale = layers.Normalization(mean=np.arange(200.0), variance=np.full(200, 1e4))
    parts = [layers.Input([1], dtype="string"), layers.StringLookup(vocabulary=["a", "b"])]
    return keras.Sequential(
        [*parts, layers.Embedding(3, 200), layers.Flatten(), scale, layers.Dense(1)]
    )


def unsorted_inputs():
    inputs = collections.OrderedDict((name, layers.Input([3], name=name)) for name in "ba")
    return keras.Model(inputs, layers.Dense(1)(inputs["b"]) + 0 * inputs["a"][:, :1])


def pooled_embedding():
    parts = [layers.Embedding(9, 3), layers.GlobalAvgPool1D()]
    return keras.Sequential([*parts, layers.Dense(1, "tanh")])


def tagger():
    embedding = layers.Embedding(9, 3, mask_zero=True)
    return keras.Sequential([embedding, layers.Dense(9, "softmax")])


def two_heads(as_dict=False, **compiled):
    x = layers.Input([3])
    heads = {"z": layers.Dense(1, name="z")(x), "a": layers.Dense(2, name="a")(x)}
    model = keras.Model(x, heads if as_dict else list(heads.values()))
    if compiled:
        model.compile(**compiled)
    return model


class Reconstruction(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seen = keras.metrics.Mean("seen")

    def call(self, x, decoded):
        self.add_loss(keras.ops.mean(keras.ops.square(decoded - x)))
        self.seen.update_state(decoded)
        return decoded


def autoencoder():
    x = layers.Input([3])
    model = keras.Model(x, Reconstruction()(x, layers.Dense(3)(layers.Dense(2)(x))))
    model.compile()
    return model


class Traced(layers.Layer):
    """Reads its weight in a `tf.function`, which TensorFlow would trace apart and cache."""

    def build(self, shape):
        self.gain = self.add_weight(shape=[], initializer="ones")

    @tf.function
    def call(self, x):
        return x * self.gain


class Quartic(losses.Loss):
    def call(self, y_true, y_pred):
        return (y_pred - y_true) ** 4 / 20


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        loss = super().compute_loss(x, y, y_pred, sample_weight)
        if tf.reduce_mean(x) > 0:
            loss += tf.reduce_mean(y_pred * x)
        return loss


def with_policy(policy, model_fn):
    def build():
        keras.mixed_precision.set_global_policy(policy)
        try:
            return model_fn()
        finally:
            keras.mixed_precision.set_global_policy("float32")

    return build


def strided():
    parts = [layers.Conv2D(4, 3), layers.Conv2D(4, 2, strides=2), layers.Flatten(), layers.Dense(1)]
    last = layers.Activation("linear", dtype="float32")
    return keras.Sequential([layers.Input([9, 8, 2]), *parts, last])


def many_classes():
    small = keras.initializers.RandomNormal(stddev=1e-4)
    parts = [layers.Dense(4), layers.Dense(4000, kernel_initializer=small)]
    return stack(*parts, layers.Rescaling(0.01), layers.Activation("softmax", dtype="float32"))


FLAT, COLUMN = (normal(3), normal()), (normal(3), normal(1))
BINARY = normal(3), classes(2)
HEADS = normal(3), {"z": normal(), "a": classes(2)}
IMAGES = normal(9, 8, 2), normal(1) / 10
SPARSE = losses.SparseCategoricalCrossentropy
CASES = {
    "everything": Case(
        everything,
        (
            collections.OrderedDict(words=PADDED, numbers=normal(3)),
            {"z": normal(1), "a": normal(2)},
        ),
    ),
    "convolutions": Case(convolutions, IMAGES),
    "branching": Case(lambda: stack(Branching(), layers.Dense(1)), (abs(normal(3)), normal(1))),
    "preprocessing": Case(preprocessing, (np.array([*"abc"], object)[classes(3, 1)], normal(1))),
    "tf.function": Case(lambda: stack(Traced(), layers.Dense(1)), COLUMN),
    "embedding": Case(pooled_embedding, (PADDED, normal(1))),
    "function on flat labels": Case(dense(), FLAT, lambda y, p: tf.abs(y - p)),
    "subclass on flat float64 labels": Case(dense(), (FLAT[0], np.float64(FLAT[1])), Quartic()),
    "name, on a sigmoid": Case(dense(1, "sigmoid"), BINARY, "binary_crossentropy"),
    "function with a mask": Case(tagger, (PADDED, PADDED), losses.sparse_categorical_crossentropy),
    "ignored class": Case(dense(3), (normal(3), classes(3)), SPARSE(True, ignore_class=0)),
    "no reduction": Case(dense(), COLUMN, losses.Huber(reduction="none")),
    "sum": Case(dense(3), (normal(3), classes(3)), SPARSE(True, reduction="sum")),
    "compute_loss": Case(lambda: stack(layers.Dense(1), kind=OwnLoss), COLUMN),
    "add_loss alone": Case(autoencoder, COLUMN, None),
    "compiled, with weights": Case(
        lambda: two_heads(loss=["mae", SPARSE(True)], loss_weights=[0.5, 3.0]),
        HEADS,
        None,
    ),
    "an output without a loss": Case(lambda: two_heads(as_dict=True), HEADS, {"z": "mse"}),
    "float16": Case(
        with_policy("mixed_float16", many_classes), (normal(3), classes(4000)), SPARSE(), 0.02
    ),
    "bfloat16": Case(with_policy("mixed_bfloat16", strided), IMAGES, MSE, 0.1),
}


def specs(arrays):
    return tf.nest.map_structure(lambda a: tf.TensorSpec((None, *a.shape[1:]), a.dtype), arrays)


def build(model, arrays, loss=MSE):
    optimizer = tff.learning.optimizers.build_sgdm(0.05)
    return simple_fedavg.build_fed_avg(
        lambda: model, loss, specs(arrays), client_optimizer=optimizer
    )


def split(arrays):
    ends = np.cumsum(SIZES)
    rows = [slice(end - size, end) for size, end in zip(SIZES, ends)]
    return [tf.nest.map_structure(lambda a, part=part: a[part], arrays) for part in rows]


def in_keras(model, loss, clients, optimizer=None):
    """Returns the mean of the clients' last weights, and of their losses as they trained."""
    variables = [*model.trainable_weights, *model.non_trainable_weights]
    start, ends, total = [v.numpy() for v in variables], [], 0
    given = {"loss": loss} if loss else model._compile_config.config
    given = {name: given.get(name) for name in ("loss", "loss_weights")}
    model.compile(optimizer or keras.optimizers.SGD(0.05), **given, run_eagerly=True)
    for client in clients:
        for variable, value in zip(variables, start):
            variable.assign(value)
        for batch in client:
            model.reset_metrics()
            features, labels = batch
            features = dict(features) if isinstance(features, dict) else features
            if isinstance(loss, Quartic):  # Keras would broadcast flat labels against a column.
                labels = labels[:, None]
            metrics = model.train_on_batch(features, labels, return_dict=True)
            total += metrics["loss"] * len(tf.nest.flatten(batch)[0])
        ends.append([np.float64(v.numpy()) for v in variables])
    return [np.average(each, 0, SIZES) for each in zip(*ends)], total / ROWS


@functools.cache
def prepared(name):
    case = CASES[name]
    keras.utils.set_random_seed(0)
    model = case.model_fn()
    clients = [fed_runtime.batched(client, 3) for client in split(case.arrays)]
    process = build(model, case.arrays, case.loss)
    return process, clients, *in_keras(model, case.loss, clients)


def assert_same_step(start, found, expected, error):
    for before, ours, theirs in zip(start.trainable, found.trainable, expected):
        assert np.linalg.norm(ours - theirs) <= error * np.linalg.norm(
            theirs - before
        ) + 3e-7 * np.linalg.norm(before)


def check(name, clients=None):
    process, batched, expected, loss = prepared(name)
    start = process.initialize()
    state, metrics = process.next(start, clients or batched)
    found = state.global_model_weights
    assert_same_step(start.global_model_weights, found, expected, CASES[name].error)
    for ours, theirs in zip(found.non_trainable, expected[len(found.trainable) :], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert metrics["train"]["loss"] == pytest.approx(loss, rel=CASES[name].error)


@pytest.mark.parametrize("name", CASES)
def test_a_round_is_keras_training(name):
    check(name)


@pytest.mark.parametrize("name", [*list(CASES)[:5], "float16"])
def test_a_round_is_keras_training_on_the_native_executor(name, on_native):
    clients = prepared(name)[1]
    dataset = tf.data.Dataset.from_tensor_slices(split(CASES[name].arrays)[0]).batch(3)
    with on_native():
        check(name, [dataset, *clients[1:]])


def test_named_features_reach_their_own_inputs_in_any_order():
    model, arrays = unsorted_inputs(), ({"a": normal(3), "b": normal(3)}, normal(1))
    evaluate = simple_fedavg.build_fed_eval(lambda: model, MSE, specs(arrays))
    weights = tff.learning.models.ModelWeights.from_model(model)
    found = evaluate(weights, [fed_runtime.batched(arrays, ROWS)])["pooled"]["loss"]
    kernel, bias = model.get_weights()
    assert found == pytest.approx(np.mean((arrays[0]["b"] @ kernel + bias - arrays[1]) ** 2))


def test_a_float16_step_that_overflows_is_repeated_at_a_lower_scale():
    keras.utils.set_random_seed(0)
    model, arrays = with_policy("mixed_float16", dense())(), (FLAT[0], FLAT[1] + 10)
    clients = [fed_runtime.batched(client, 3) for client in split(arrays)]
    process = build(model, arrays)
    start = process.initialize()
    state, metrics = process.next(start, clients)
    # Keras's first scale overflows on this data, and this one is where it would settle.
    settled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), 128)
    expected, _ = in_keras(model, MSE, clients, settled)
    assert metrics["clients_dropped"] == 0
    assert_same_step(start.global_model_weights, state.global_model_weights, expected, 0.02)
    broken = fed_runtime.batched((arrays[0] * np.nan, arrays[1]), 3)
    assert process.next(start, [*clients, broken]).metrics["clients_dropped"] == 1


class OwnSteps(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data[0], -data[1]))

    def test_step(self, data):
        return super().test_step((data[0], -data[1]))


def patched():
    model = dense()()
    model.train_step = lambda data: {}
    return model


@pytest.mark.parametrize(
    ("model_fn", "loss", "message"),
    [
        (lambda: stack(layers.Dense(1), kind=OwnSteps), MSE, "OwnSteps overrides train_step"),
        (patched, MSE, "overrides train_step"),
        (dense(), None, "not compiled"),
        (dense(), "squares", "not 'squares'"),
        (dense(), losses.Huber, "an instance"),
        (two_heads, ["mse"] * 3, "found 3"),
        (two_heads, {"b": "mse"}, r"found \['b'\]"),
        (
            lambda: stack(layers.Dense(1, kernel_regularizer="l2")),
            losses.Huber(reduction="none"),
            "reduction='none'",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model_fn, loss, message):
    with pytest.raises(UserError, match=message):
        build(model_fn(), COLUMN, loss)


def test_evaluation_refuses_a_test_step_and_matches_labels_for_a_metric():
    with pytest.raises(UserError, match="overrides test_step"):
        simple_fedavg.build_fed_eval(
            lambda: stack(layers.Dense(1), kind=OwnSteps), MSE, specs(FLAT)
        )

    class Distance(keras.metrics.Mean):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(tf.abs(y_true - y_pred))

    model = dense()()
    metrics = lambda: [Distance("distance")]
    evaluate = simple_fedavg.build_fed_eval(
        lambda: model, Quartic(), specs(FLAT), metrics_fn=metrics
    )
    weights = tff.learning.models.ModelWeights.from_model(model)
    found = evaluate(weights, [fed_runtime.batched(FLAT, ROWS)])["pooled"]
    model.compile(loss=Quartic(), metrics=metrics(), run_eagerly=True)
    expected = model.test_on_batch(FLAT[0], FLAT[1][:, None])
    assert [found["loss"], found["distance"]] == pytest.approx(expected, 1e-5)


def test_our_metrics_leave_masked_positions_out():
    model, kept = tagger(), PADDED > 0
    labels = classes(9, 4)
    arrays = PADDED, labels
    metrics = lambda: simple_fedavg.classification_metrics(9, tf.identity)
    evaluate = simple_fedavg.build_fed_eval(
        lambda: model, SPARSE(), specs(arrays), metrics_fn=metrics
    )
    weights = tff.learning.models.ModelWeights.from_model(model)
    found = evaluate(weights, [fed_runtime.batched(arrays, 5)])["pooled"]
    for metric in metrics():
        metric.update_state(labels[kept], model(PADDED).numpy()[kept])
        assert found[metric.name] == pytest.approx(metric.result().numpy())
