"""`--model` trains with the loss that the model was compiled with."""

import numpy as np
import pytest

import fed_data
import fed_runtime
import simple_fedavg
from experiments import models
from experiments.config import plugins
from experiments.folders import judging
from experiments.runs import constant_loss
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

layers, losses = keras.layers, keras.losses
X = np.random.default_rng(0).normal(size=(60, 2, 2))
LABELS = {"three": np.arange(60) % 3, "two": np.arange(60) % 2, "numbers": X[:, 0, 0] + 0.5}


def load(labels):
    task = "regression" if labels == "numbers" else "classification"
    return fed_data.load((X, LABELS[labels]), task=task, partition="iid", num_clients=2)


def compiled(width, loss, kind=keras.Sequential, **options):
    """It takes flat examples, so they are reshaped for it."""
    model = kind([layers.Dense(width, input_dim=4)])
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


@pytest.fixture
def choose(monkeypatch):
    def choose(model, data):
        monkeypatch.setattr(plugins, "resolve", lambda name: lambda: model)
        return models.choose("os:model", data)

    return choose


def cubic(y_true, y_pred):
    return tf.abs(tf.cast(y_true, y_pred.dtype) - y_pred) ** 3


@pytest.mark.parametrize(
    ("labels", "width", "loss", "as_file", "for_keras"),
    [
        ("numbers", 1, losses.LogCosh(), True, np.float32),
        ("three", 3, losses.CategoricalCrossentropy(True, 0.3), False, lambda y: np.eye(3)[y]),
        ("two", 1, cubic, False, np.float32),
    ],
)
def test_a_step_is_that_of_the_compiled_model(
    choose, tmp_path, labels, width, loss, as_file, for_keras
):
    data, model = load(labels), compiled(width, loss, loss_weights=[2.0], metrics=[cubic])
    if as_file:
        model.save(tmp_path / "m.keras")
    choice = models.choose(str(tmp_path / "m.keras"), data) if as_file else choose(model, data)
    sgd = tff.learning.optimizers.build_sgdm(0.1)
    process = simple_fedavg.build_fed_avg(
        choice.model_fn, choice.loss, data.input_spec, client_optimizer=sgd
    )
    x, y = data.test
    state = process.next(process.initialize(), [fed_runtime.batched((x, y), len(y))]).state
    model.train_on_batch(x.reshape(-1, 4), for_keras(y))
    for found, wanted in zip(
        state.global_model_weights.trainable, model.get_weights(), strict=True
    ):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    models.exportable(choice.model_fn(), data).save(tmp_path / "out.keras")
    assert keras.models.load_model(tmp_path / "out.keras")(X).shape[0] == len(X)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        return {}


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight):
        return tf.reduce_mean(x * y_pred)


@pytest.mark.parametrize(
    ("labels", "model_fn", "message"),
    [
        ("numbers", lambda: compiled(1, "msle"), "logarithmic_error.*--nostandardize"),
        ("two", lambda: compiled(1, "sparse_categorical_crossentropy"), "an output for each"),
        ("three", lambda: compiled(3, cubic), "cubic, which fails on int32 labels"),
        ("three", lambda: compiled(3, "squares"), "not 'squares'"),
        ("two", lambda: compiled(1, "mse", OwnStep), "overrides train_step"),
        ("two", lambda: compiled(1, "mse", OwnLoss), "compute_loss of its own"),
    ],
)
def test_refusals(choose, labels, model_fn, message):
    with pytest.raises(UserError, match=message):
        choose(model_fn(), load(labels))


def test_a_file_whose_loss_is_unknown_is_refused(tmp_path):
    compiled(1, cubic).save(tmp_path / "m.keras")
    with pytest.raises(UserError, match="a loss that Keras cannot load"):
        models.choose(str(tmp_path / "m.keras"), load("two"))


def entropy(shares):
    return -np.sum(shares * np.log(shares))


def shares(labels):
    return np.bincount(labels) / len(labels)


def penalized_softmax():
    model = keras.Sequential([layers.Dense(3, "softmax", kernel_regularizer="l1", input_dim=4)])
    model.compile(loss="mse")
    return model


class AbsoluteError(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight):
        return tf.reduce_mean(tf.abs(tf.reshape(y, [-1, 1]) - y_pred))


@pytest.mark.parametrize(
    ("labels", "model_fn", "best"),
    [
        (
            "numbers",
            lambda: compiled(1, "mae", loss_weights=[20.0]),
            lambda y: 20 * np.abs(y - np.median(y)).mean(),
        ),
        (
            "numbers",
            lambda: AbsoluteError([layers.Flatten(input_shape=(2, 2)), layers.Dense(1)]),
            lambda y: np.abs(y - np.median(y)).mean(),
        ),
        (
            "numbers",
            lambda: compiled(1, losses.MeanSquaredError("sum")),
            lambda y: y.var() * len(y),
        ),
        ("two", lambda: compiled(1, "hinge"), lambda y: 2 * shares(y).min()),
        (
            "three",
            lambda: compiled(3, losses.CategoricalCrossentropy(True, 0.3)),
            lambda y: entropy(0.7 * shares(y) + 0.1),
        ),
        ("three", penalized_softmax, lambda y: np.mean(shares(y) * (1 - shares(y)))),
    ],
)
def test_chance_is_the_best_constant_under_the_model_s_own_loss(choose, labels, model_fn, best):
    data = load(labels)
    found = constant_loss.chances(data, choose(model_fn(), data))
    assert found["loss"] == pytest.approx(best(data.test[1]), rel=2e-3)


def test_a_loss_that_is_negative_is_judged_by_its_distance_from_the_perfect_one(choose):
    counts = np.round(1000 + 50 * X[:, 0, 0])
    data = fed_data.load((X, counts), task="regression", partition="iid", standardize=False)
    chances = constant_loss.chances(data, choose(compiled(1, "poisson"), data))
    y = np.float64(data.test[1])
    constant, perfect = (np.mean(rate - y * np.log(rate)) for rate in (y.mean(), y))
    manifest = {"score": "loss", "chance": chances["loss"], "chances": chances}
    at_chance = lambda loss: judging.at_chance(manifest, {"test_loss": loss})
    assert at_chance(constant) and at_chance(constant + 9) and at_chance(np.nan)
    assert not at_chance((constant + perfect) / 2)


def test_a_compute_loss_can_be_set_aside_for_the_last_layer_s_loss(monkeypatch, tmp_path):
    make = lambda: AbsoluteError([layers.Flatten(input_shape=(2, 2)), layers.Dense(1)])
    monkeypatch.setattr(plugins, "resolve", lambda name: make)
    data = load("numbers")
    choice = models.choose("os:model", data, own_loss=False)
    model, (x, y) = choice.model_fn(), data.test
    evaluate = simple_fedavg.build_fed_eval(lambda: model, choice.loss, data.input_spec)
    weights = tff.learning.models.ModelWeights.from_model(model)
    found = evaluate(weights, [fed_runtime.batched((x, y), 5)])["pooled"]["loss"]
    assert found == pytest.approx(np.mean((np.ravel(model(x)) - y.ravel()) ** 2), rel=1e-5)
    models.exportable(model, data).save(tmp_path / "out.keras")
