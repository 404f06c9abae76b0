"""Local layers, Ditto and fine-tuning, against NumPy, on unequal clients that take turns."""

import functools

import numpy as np
import pytest

import block_replay
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg.clients import personal
from simple_fedavg.clients.local_layers import LocalLayers
from simple_fedavg.keras_model.pure_model import PureModel

rng = np.random.default_rng(0)
ARRAYS = [
    (rng.normal(shift, size=(n, 3)).astype("f"), rng.normal(shift, size=(n, 1)).astype("f"))
    for n, shift in [(5, 0), (1, 1), (9, -1), (4, 0.5), (7, 0), (3, 1)]
]
CLIENTS = [fed_runtime.batched(client, 2) for client in ARRAYS]
BROKEN = fed_runtime.batched((ARRAYS[0][0] * np.inf, ARRAYS[0][1]), 2)
EMPTY = fed_runtime.batched((ARRAYS[0][0][:0], ARRAYS[0][1][:0]), 2)
SIZES = np.array([len(x) for x, _ in ARRAYS])
COHORTS = [[0, 1], [1, 2, 3], [0, 3], [4, 2], [1], [0, 2, 4]]  # Client 5 is never drawn.
START = [rng.normal(0, 0.5, shape).astype("f") for shape in [(3, 2), (2, 1)]]
SPEC = (tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1]))
RATE, MU, PULL = 0.05, 0.3, 2.0
SGD = tff.learning.optimizers.build_sgdm(RATE)
METHODS = {"local_layers": {"local_layers": 1}, "ditto": {"ditto_strength": PULL}}


def model_fn():
    def dense(start):
        first = keras.initializers.Constant(start.tolist())
        return keras.layers.Dense(start.shape[1], use_bias=False, kernel_initializer=first)

    return keras.Sequential([keras.Input([3]), *map(dense, START)])


def build(**options):
    return simple_fedavg.build_fed_avg(model_fn, "mse", SPEC, client_optimizer=SGD, **options)


@functools.cache
def process(name):
    return build(proximal_strength=MU, **METHODS[name])


def cohort(number):
    return {i: CLIENTS[i] for i in COHORTS[number - 1]}


def train(name, cohort=cohort, rounds=6, **options):
    records = []
    trainer = simple_fedavg.Trainer(
        process(name), cohort, rounds, sinks=[records.append], progress=False, **options
    )
    trainer.run()
    return trainer, records[-1].metrics


def steps(start, batches, pulls=(0, 0), anchor=START):
    """Returns the two kernels after SGD, with a pull on each towards the anchor's."""
    body, head = (np.array(kernel, float) for kernel in start)
    for x, y in batches:
        error = 2 * (x @ body @ head - y) / len(x)
        body, head = (
            body - RATE * (x.T @ error @ head.T + pulls[0] * (body - anchor[0])),
            head - RATE * ((x @ body).T @ error + pulls[1] * (head - anchor[1])),
        )
    return [body, head]


def numpy_local_layers():
    body, heads = START[0], [START[1]] * len(CLIENTS)
    for ids in COHORTS:
        bodies = []
        for i in ids:
            own, heads[i] = steps([body, heads[i]], CLIENTS[i], (MU, 0), [body, 0])
            bodies.append(own)
        body = np.average(bodies, 0, SIZES[ids])
    return [body, START[1]], [[body, head] for head in heads]


def numpy_ditto():
    w, own = START, {}
    for ids in COHORTS:
        own |= {i: steps(own.get(i, w), CLIENTS[i], (PULL, PULL), w) for i in ids}
        ends = [steps(w, CLIENTS[i], (MU, MU), w) for i in ids]
        w = [np.average(kernels, 0, SIZES[ids]) for kernels in zip(*ends)]
    return w, [own.get(i, w) for i in range(len(CLIENTS))]


REFERENCES = {"local_layers": numpy_local_layers, "ditto": numpy_ditto}


def flat(nest):
    return np.concatenate([np.ravel(leaf) for leaf in tf.nest.flatten(nest)])


def own_models(name, trainer):
    given = trainer.state, trainer.client_states, range(len(CLIENTS))
    return list(simple_fedavg.personal_weights(process(name), *given))


def assert_as_in_numpy(name, trainer):
    shared, own = REFERENCES[name]()
    np.testing.assert_allclose(flat(trainer.state.global_model_weights), flat(shared), atol=1e-5)
    np.testing.assert_allclose(flat(own_models(name, trainer)), flat(own), atol=1e-5)


@pytest.mark.parametrize(("name", "floats"), [("local_layers", 6), ("ditto", 8)])
def test_it_agrees_with_numpy_and_pays_for_the_shared_weights_alone(name, floats):
    trainer, metrics = train(name)
    assert_as_in_numpy(name, trainer)
    assert metrics["uplink_bytes"] == 3 * (4 * floats + 4)
    assert metrics["downlink_bytes"] == 3 * 4 * floats
    assert metrics["client_setup_bytes"] == 4 * (8 - floats)  # No seed makes this model's start.


@pytest.mark.parametrize("name", METHODS)
def test_a_bad_client_keeps_the_model_that_it_had(name):
    def with_bad_clients(number):
        known = {0: BROKEN} if number == 2 else {}
        return cohort(number) | known | {"empty": EMPTY, "broken": BROKEN}

    trainer, _ = train(name, with_bad_clients)
    assert_as_in_numpy(name, trainer)
    assert set(trainer.client_states) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("name", METHODS)
def test_it_resumes_bit_for_bit(name, tmp_path):
    train(name, rounds=3, checkpoints=tmp_path)
    resumed, whole = train(name, checkpoints=tmp_path, client_memory=0)[0], train(name)[0]
    np.testing.assert_equal(resumed.state, whole.state)
    np.testing.assert_equal(dict(resumed.client_states), dict(whole.client_states))


def test_fine_tuning_agrees_with_numpy_in_groups(monkeypatch):
    monkeypatch.setattr(personal, "_GROUP_CLIENTS", 4)
    tune = simple_fedavg.build_fine_tuning(model_fn, "mse", SPEC, client_optimizer=SGD)
    own = own_models("local_layers", train("local_layers")[0])
    expected = [*map(steps, numpy_local_layers()[1], CLIENTS), own[0], own[1]]
    found = list(tune([*own, *own[:2]], [*CLIENTS, BROKEN, EMPTY]))
    np.testing.assert_allclose(flat(found), flat(expected), atol=1e-5)
    with pytest.raises(UserError, match="the counts differ"):
        list(tune(own[:4], CLIENTS))


def test_scores_cover_every_client_with_its_own_model(monkeypatch):
    monkeypatch.setattr(personal, "_GROUP_CLIENTS", 4)
    evaluate = simple_fedavg.build_personal_eval(model_fn, "mse", SPEC)
    result = evaluate(own_models("ditto", train("ditto")[0]), CLIENTS)
    losses = [np.mean((x @ a @ b - y) ** 2) for (x, y), (a, b) in zip(ARRAYS, numpy_ditto()[1])]
    np.testing.assert_allclose(result["clients"]["loss"], losses, rtol=1e-4)
    expected = {
        "personal_test_loss": np.average(losses, weights=SIZES),
        "mean_client_personal_loss": np.mean(losses),
        "worst_client_personal_loss": max(losses),
    }
    assert simple_fedavg.personal_scores(result) == pytest.approx(expected, rel=1e-4)


def test_the_mean_of_the_local_layers_is_over_the_clients_that_trained():
    trainer, _ = train("local_layers")
    given = trainer.state, trainer.client_states, dict(enumerate(SIZES))
    found = simple_fedavg.with_mean_local_layers(process("local_layers"), *given)
    (body, _), own = numpy_local_layers()
    head = np.average([head for _, head in own[:5]], 0, SIZES[:5])
    np.testing.assert_allclose(flat(found), flat([body, head]), atol=1e-5)


def test_a_named_batch_norm_stays_at_home_beside_the_other_parts():
    def normalized():
        first, last = model_fn().layers
        return keras.Sequential([first, keras.layers.BatchNormalization(momentum=0), last])

    normalized()  # Keras counts names on from here.
    built = simple_fedavg.build_fed_avg(
        normalized,
        "mse",
        SPEC,
        algorithm=simple_fedavg.Scaffold(2),
        server_optimizer=block_replay.CycleAverage(1),
        local_layers=["batch_normalization"],
    )
    clients = [fed_runtime.batched(ARRAYS[i], 10) for i in (0, 2)]
    state, metrics, kept = built.next(
        built.initialize(), clients, [built.initial_client_state()] * 2
    )
    assert (metrics["uplink_bytes"], metrics["downlink_bytes"]) == (2 * (32 + 12), 2 * 2 * 32)
    mean = kept[1].personal.weights.non_trainable[0]
    np.testing.assert_allclose(mean, (ARRAYS[2][0] @ START[0]).mean(0), atol=1e-5)
    server = state.global_model_weights
    assert flat([server.trainable[1:3], server.non_trainable]).tolist() == [1, 1, 0, 0, 0, 0, 1, 1]
    np.testing.assert_equal(block_replay.averaged_weights(built, state), server)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_layers": 2}, "no trainable weights to share"),
        ({"local_layers": -1}, "a whole number or layers' names"),
        ({"local_layers": "head"}, "names 'head', but .* are dense, dense_1"),
        ({"local_layers": 1, "ditto_strength": 0.1}, "Ditto pulls.*local_layers keeps"),
        ({"ditto_strength": -1}, "0 or more"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(UserError, match=message):
        build(**options)


def test_frozen_local_weights_are_set_up_and_seeded_ones_are_not():
    layers = keras.layers
    stack = lambda: [layers.Dense(2), layers.BatchNormalization(), layers.Dense(1, trainable=False)]
    model = PureModel(lambda: keras.Sequential(stack()), "mse", SPEC, seed=0)
    _, assigned = model.trace(training=True)
    assert LocalLayers(model, 2, 0).setup_bytes(assigned) == 4 * (2 + 1)
