"""SCAFFOLD and FedNova, against known answers and against NumPy."""

import functools

import numpy as np
import pytest

import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import FedNova, Scaffold, Scallion

SGD = tff.learning.optimizers.build_sgdm
rng = np.random.default_rng(0)
ARRAYS = [
    (rng.normal(shift, size=(n, 3)).astype("f"), rng.normal(shift, size=(n, 1)).astype("f"))
    for n, shift in [(5, 0), (1, 1), (9, -1), (4, 0.5), (7, 0)]
]
CLIENTS = [fed_runtime.batched(client, 2, epochs=2) for client in ARRAYS]
BROKEN = fed_runtime.batched((ARRAYS[0][0] * np.inf, ARRAYS[0][1]), 2)
EMPTY = fed_runtime.batched((ARRAYS[0][0][:0], ARRAYS[0][1][:0]), 2)
WEIGHTS = np.array([2.0 * len(x) for x, _ in ARRAYS])
COHORTS = [[0, 1], [1, 2, 3], [0, 3], [4, 2], [1], [0, 1, 2, 3, 4]]
RATE, MOMENTUM, MU = 0.02, 0.5, 0.3
MODEL_BYTES = 4 * 3


def build(algorithm, width=3, **options):
    layer = lambda: keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    spec = (tf.TensorSpec([None, width]), tf.TensorSpec([None, 1]))
    model_fn = lambda: keras.Sequential([layer()])
    return simple_fedavg.build_fed_avg(model_fn, "mse", spec, algorithm=algorithm, **options)


@functools.cache
def process(name):
    algorithm = Scaffold(len(CLIENTS)) if name == "scaffold" else FedNova()
    return build(algorithm, client_optimizer=SGD(RATE, MOMENTUM), proximal_strength=MU)


def train(process, cohort, rounds):
    records = []
    trainer = simple_fedavg.Trainer(process, cohort, rounds, sinks=[records.append], progress=False)
    return trainer.run().global_model_weights.trainable[0].ravel(), trainer, records[-1].metrics


def cohort(number):
    return {i: CLIENTS[i] for i in COHORTS[number - 1]}


def local_steps(start, batches, correction=0.0):
    """Returns the update, and the sum of the coefficients that the gradients have in it."""
    w, velocity, batches = start.copy(), 0.0, list(batches)
    shares, share_velocity = np.zeros(len(batches)), 0.0
    for step, (x, y) in enumerate(batches):
        gradient = 2 * x.T @ (x @ w - y[:, 0]) / len(x) + correction
        velocity = MOMENTUM * velocity + gradient + MU * (w - start)
        w -= RATE * velocity
        share_velocity = MOMENTUM * share_velocity + np.eye(len(batches))[step] - MU * shares
        shares += RATE * share_velocity
    return start - w, shares.sum()


def numpy_scaffold():
    w, c, variates, seen = np.zeros(3), np.zeros(3), np.zeros((5, 3)), set()
    for ids in COHORTS:
        updates, taus = zip(*(local_steps(w, CLIENTS[i], c - variates[i]) for i in ids))
        variates[ids] += np.array(updates) / np.array(taus)[:, None] - c
        seen.update(ids)
        c = WEIGHTS @ variates / (5 * WEIGHTS[list(seen)].mean())
        w -= np.average(updates, 0, WEIGHTS[ids])
    return w, variates


def numpy_fed_nova():
    w = np.zeros(3)
    for ids in COHORTS:
        updates, taus = map(np.array, zip(*(local_steps(w, CLIENTS[i]) for i in ids)))
        mean = functools.partial(np.average, axis=0, weights=WEIGHTS[ids])
        w -= mean(taus) * mean(updates / taus[:, None])
    return w


def test_scaffold_agrees_with_numpy_and_counts_its_bytes():
    w, trainer, metrics = train(process("scaffold"), cohort, len(COHORTS))
    expected, variates = numpy_scaffold()
    np.testing.assert_allclose(w, expected, atol=1e-5)
    found = [trainer.client_states[i].algorithm.variate[0].ravel() for i in range(5)]
    np.testing.assert_allclose(found, variates, atol=1e-4)
    assert metrics["uplink_bytes"] == 5 * (MODEL_BYTES + 4 + 8)
    assert metrics["downlink_bytes"] == 5 * 2 * MODEL_BYTES


def test_fed_nova_agrees_with_numpy_and_counts_its_bytes():
    assert isinstance(process("fednova"), tff.learning.templates.LearningProcess)
    w, _, metrics = train(process("fednova"), cohort, len(COHORTS))
    np.testing.assert_allclose(w, numpy_fed_nova(), atol=1e-5)
    assert metrics["uplink_bytes"] == 5 * (MODEL_BYTES + 4 + 4)
    assert metrics["downlink_bytes"] == 5 * MODEL_BYTES


def test_the_native_executor_carries_the_states(on_native):
    datasets = [tf.data.Dataset.from_tensor_slices(rows).batch(2).repeat(2) for rows in ARRAYS]
    of_datasets = lambda number: {i: datasets[i] for i in cohort(number)}
    with on_native():
        w = train(process("scaffold"), of_datasets, len(COHORTS))[0]
    np.testing.assert_allclose(w, numpy_scaffold()[0], atol=1e-5)


@pytest.mark.parametrize("name", ["scaffold", "fednova"])
def test_a_bad_client_costs_only_itself(name):
    def with_bad_clients(number):
        known = {0: BROKEN} if number == 2 else {}  # It has a state by then, which must stay.
        return cohort(number) | known | {"empty": EMPTY, "broken": BROKEN}

    w, trainer, metrics = train(process(name), with_bad_clients, len(COHORTS))
    expected = numpy_scaffold()[0] if name == "scaffold" else numpy_fed_nova()
    np.testing.assert_allclose(w, expected, atol=1e-5)
    assert metrics["clients_dropped"] == 2 and "broken" not in trainer.client_states


def test_a_rate_of_zero_changes_no_variate():
    scaffold = process("scaffold")
    first = scaffold.next(scaffold.initialize(), CLIENTS, [scaffold.initial_client_state()] * 5)
    hparams = scaffold.get_hparams(first.state)
    hparams["client_work"]["learning_rate"] = 0.0
    after = scaffold.next(scaffold.set_hparams(first.state, hparams), CLIENTS, first.client_states)
    np.testing.assert_equal(after.client_states, first.client_states)
    assert after.metrics["clients_dropped"] == 0


def quadratic(a, b, steps):
    """A client whose loss is a(w - b)²/2."""
    x = np.full((1, 1), np.sqrt(a / 2), "f")
    return fed_runtime.batched((x, b * x), 1, steps=steps)


@pytest.mark.parametrize(
    ("algorithm", "curvatures", "steps", "rates", "answer"),
    [
        (None, (1, 4), (10, 10), (0.05, 1.0), 0.68988),
        (Scaffold(2), (1, 4), (10, 10), (0.05, 1.0), 0.8),
        (Scallion(2), (1, 4), (10, 10), (0.05, 1.0), 0.8),
        # The server's rate moves no fixed point, and a high one reaches it in few rounds.
        (None, (1, 1), (1, 10), (0.001, 100.0), 0.90872),
        (FedNova(), (1, 1), (1, 10), (0.001, 100.0), 0.49888),
    ],
)
def test_known_fixed_points(algorithm, curvatures, steps, rates, answer):
    optimizers = {"client_optimizer": SGD(rates[0]), "server_optimizer": SGD(rates[1])}
    built = build(algorithm, 1, client_weighting="uniform", **optimizers)
    clients = list(map(quadratic, curvatures, (0, 1), steps))
    assert train(built, clients, 30)[0] == pytest.approx([answer], abs=3e-5)


@pytest.mark.parametrize("codec", [compression.Eden(1), compression.TopK(0.25)])
def test_scallion_settles_at_the_optimum_through_a_coarse_codec(codec):
    """Each of four coordinates has the two quadratics above, with its own scale."""
    scales = np.float32([[1], [-2], [3], [0.5]])
    rows = [
        (x := np.sqrt(2 * a) * np.eye(4, dtype="f"), x @ (b * scales)) for a, b in [(1, 0), (4, 1)]
    ]
    clients = [fed_runtime.batched((x.astype("f"), y.astype("f")), 4, steps=10) for x, y in rows]
    aggregator = compression.CompressedMeanFactory(codec, seed=0)
    built = build(Scallion(2, 0.5, codec, 0), 4, client_optimizer=SGD(0.05), aggregator=aggregator)
    np.testing.assert_allclose(train(built, clients, 200)[0], 0.8 * scales.ravel(), atol=1e-3)


def test_scallion_keeps_the_server_s_variate_the_clients_mean_though_their_weights_change():
    def changing(number):
        return {i: fed_runtime.batched(ARRAYS[i], 2, epochs=1 + number % 2) for i in cohort(number)}

    codec = compression.Drive()
    aggregator = compression.CompressedMeanFactory(codec, seed=0)
    built = build(Scallion(5, 0.6, codec, 0), client_optimizer=SGD(RATE), aggregator=aggregator)
    _, trainer, metrics = train(built, changing, len(COHORTS))
    own = [state.algorithm for state in trainer.client_states.values()]
    sums = trainer.state.client_work["algorithm"].sums
    np.testing.assert_allclose(sums.variates[0], sum(a.weight * a.variate[0] for a in own), 1e-4)
    assert sums.weight == sum(a.weight for a in own)
    payload = len(codec.encode(sums.variates, [0, 0]))
    assert metrics["downlink_bytes"] == 5 * (MODEL_BYTES + payload)
    assert metrics["uplink_bytes"] == 5 * (payload + 4 + 16)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        ("scaffold", {}, r"Scaffold\(num_clients\)"),
        (FedNova(), {"client_optimizer": tff.learning.optimizers.build_adam(0.1)}, "clients SGD"),
        (FedNova(), {"aggregator": tff.learning.dp_aggregator(1.0, 100.0)}, "how many steps"),
        (Scaffold(2), {"aggregator": compression.build_aggregator("topk")}, "exact update"),
        (Scaffold(2), {"aggregator": simple_fedavg.UniformSamplingFactory(1)}, "exact update"),
    ],
)
def test_refusals(algorithm, options, message):
    with pytest.raises(UserError, match=message):
        build(algorithm, **options)
