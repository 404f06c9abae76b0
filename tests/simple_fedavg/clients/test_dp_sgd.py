import functools

import numpy as np
import pytest

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from fed_runtime.backends.xla import hlo
from simple_fedavg.keras_model import example_gradients
from simple_fedavg.keras_model.pure_model import PureModel

layers = keras.layers
SPEC = tf.TensorSpec([None, 100]), tf.TensorSpec([None, 3])
RNG = np.random.default_rng(0)
X = np.float32(RNG.standard_normal((6, 100)) * np.logspace(-2, 1, 6)[:, None])
Y = np.float32(RNG.standard_normal((6, 3)) * np.logspace(-2, 1, 6)[:, None])
CLIP, NOISE, BATCH, RATE = 2.0, 1.5, 4, 0.1


def dense():
    return keras.Sequential([layers.Dense(8, "tanh"), layers.Dense(3)])


def mixing():
    centered = layers.Lambda(lambda rows: rows - 0.5 * tf.reduce_mean(rows, 0))
    return keras.Sequential([layers.Dense(8, "tanh"), centered, layers.Dense(3)])


def mixing_by_an_operation():
    x = layers.Input([100])
    hidden = layers.Dense(8, "tanh")(x)
    return keras.Model(x, layers.Dense(3)(hidden - 0.5 * keras.ops.mean(hidden, 0, keepdims=True)))


def clipped_by_hand(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x[None]) - y) ** 2)
    gradients = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), CLIP)[0]
    return np.concatenate([np.ravel(g) for g in gradients])


@pytest.mark.parametrize(
    ("model_fn", "loops"), [(dense, False), (mixing, True), (mixing_by_an_operation, True)]
)
def test_each_row_adds_its_own_clipped_gradient_and_changes_no_other(model_fn, loops):
    model = PureModel(model_fn, "mse", SPEC, seed=0)
    clipped = example_gradients.trace(model, model.trace(training=True)[0], CLIP)
    start = tf.nest.map_structure(tf.constant, model.initial_weights), model.empty_tally()
    traced = tf.function(lambda *batch: clipped(*start, batch, tf.zeros(2, tf.int64)).gradients)
    traced = traced.get_concrete_function(*SPEC)
    total = lambda x, y: np.concatenate([np.ravel(g) for g in traced(x, y)])
    assert ("While" in str(traced.graph.as_graph_def())) == loops

    each = np.array([clipped_by_hand(model.keras_model, *row) for row in zip(X, Y)])
    norms = np.linalg.norm(each, axis=1)
    assert norms.min() < CLIP / 2 and norms.max() == pytest.approx(CLIP)
    for row in range(len(X)):
        others = total(np.delete(X, row, 0), np.delete(Y, row, 0))
        np.testing.assert_allclose(total(X, Y) - others, each[row], atol=1e-5)
    for bad in (np.nan, np.inf, 1e30):
        spoiled = total(np.vstack([X, X[:1] * bad]), np.vstack([Y, Y[:1] * bad]))
        assert np.linalg.norm(spoiled - total(X, Y)) < CLIP + 1e-5
    assert not total(X[:0], Y[:0]).any()


@pytest.mark.parametrize(
    ("loss", "labels"),
    [
        (keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1), [1, 0, 0, -1, -1, -1]),
        (keras.losses.Dice(), np.abs(Y)),
        (keras.losses.CategoricalCrossentropy(True, axis=0), np.abs(Y)),
    ],
)
def test_under_a_loss_that_pools_its_rows_one_row_changes_no_other(loss, labels):
    labels = np.float32(labels)
    spec = SPEC[0], tf.TensorSpec([None, *labels.shape[1:]])
    model = PureModel(dense, loss, spec, seed=0)
    clipped = example_gradients.trace(model, model.trace(training=True)[0], CLIP)
    start = tf.nest.map_structure(tf.constant, model.initial_weights), model.empty_tally()

    def total(rows):
        batch = tf.constant(X[rows]), tf.constant(labels[rows])
        found = clipped(*start, batch, tf.zeros(2, tf.int64)).gradients
        return np.concatenate([np.ravel(g) for g in found])

    np.testing.assert_allclose(total(np.s_[:]) - total(np.s_[1:]), total(np.s_[:1]), atol=1e-5)


@functools.cache
def private_process():
    return simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([layers.Dense(201, None, False, "zeros")]),
        "mse",
        (SPEC[0], tf.TensorSpec([None, 201])),
        client_optimizer=tff.learning.optimizers.build_sgdm(RATE),
        dp_sgd=simple_fedavg.DpSgd(CLIP, NOISE, BATCH),
        seed=0,
    )


def client(value, *sizes):
    return [(np.full((n, 100), value, "f"), np.zeros((n, 201), "f")) for n in sizes]


def test_every_step_of_every_client_has_the_account_s_noise():
    """Rows of zeros or NaN have no gradient, so a step is the noise alone."""
    process = private_process()
    steps, twins = client(0, 0, 0, 3, 3), [client(0, 2)] * 4
    cohorts = [[steps], [steps], [client(np.nan, 1)], [client(0, 0)], twins]
    cohorts.append([client(0, 0), client(0, 4)])  # Equal weights, whatever rows were drawn.
    outputs = [process.next(process.initialize(), cohort) for cohort in cohorts]
    moves = np.array([out.state.global_model_weights.trainable[0].ravel() for out in outputs])
    expected = RATE * NOISE * CLIP / BATCH * np.sqrt([4, 4, 1, 1, 1 / 4, 1 / 2])
    error = moves.shape[1] ** -0.5  # The noise has no seed, so the bounds are 6 standard errors.
    np.testing.assert_allclose(moves.std(1), expected, rtol=6 * error / 2**0.5)
    np.testing.assert_allclose(np.corrcoef(moves), np.eye(6), atol=6 * error)
    assert np.mean((moves[2] / expected[2]) ** 4) == pytest.approx(3, abs=6 * 96**0.5 * error)
    assert outputs[0].metrics["train"]["num_examples"] == 6


def test_so_it_has_on_xla_where_no_tf32_product_sums_the_clipped_rows(on_xla, monkeypatch):
    process, modules, lower = private_process(), [], hlo.lower
    monkeypatch.setattr(hlo, "lower", lambda *args: modules.append(lower(*args)) or modules[-1])
    with on_xla():
        state = process.next(process.initialize(), [client(np.nan, 0, 0, 3, 3)] * 4).state
    move = state.global_model_weights.trainable[0]
    assert move.std() == pytest.approx(RATE * NOISE * CLIP / BATCH, 6 / (2 * move.size) ** 0.5)
    ops = (op for m in modules for each in m["computations"] for op in each["instructions"])
    products = [op["shapes"][0] for op in ops if op["opcode"] == "dot"]
    assert [dtype for dtype, shape in products if shape == list(move.shape)] == ["float64"]


def test_statistics_of_the_rows_are_refused():
    with pytest.raises(UserError, match="BatchNormalization"):
        simple_fedavg.build_fed_avg(
            lambda: keras.Sequential([layers.BatchNormalization(), layers.Dense(3)]),
            "mse",
            SPEC,
            dp_sgd=simple_fedavg.DpSgd(CLIP, NOISE, BATCH),
        )


def test_each_row_is_in_each_batch_by_its_own_coin():
    data = fed_runtime.poisson_batched(np.arange(20), 2, steps=5000, seed=0)
    drawn = np.array([np.bincount(batch, minlength=20) for batch in data])
    assert drawn.max() == 1 and data.sampling == (0.1, 5000)
    np.testing.assert_allclose(drawn.mean(0), 0.1, atol=4 * 0.3 / 5000**0.5)
    assert drawn.sum(1).var() == pytest.approx(20 * 0.1 * 0.9, rel=0.1)
    assert np.mean(drawn.sum(1) == 0) == pytest.approx(0.9**20, abs=0.02)
    everything = fed_runtime.poisson_batched(np.arange(3), 10, epochs=2)
    assert [list(batch) for batch in everything] == [[0, 1, 2]] * 2
