"""Rules that see each step, keep their optimizer or learn what was sent, with known answers."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import compression
import fed_runtime
import simple_fedavg
from experiments import contracts
from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import ClientRule, FedProx, Outcome

SGD, RATE = tff.learning.optimizers.build_sgdm, 0.05
# Client i has the loss a(w - b)²/2, and their mean is least at w = 0.8.
QUADRATICS = {"flat": (1, 0), "steep": (4, 1)}


def example(file, name):
    path = Path(__file__).parents[3] / "examples" / file
    assert len(path.read_text().splitlines()) < 30
    return runpy.run_path(path)[name]


def build(algorithm, width=1, **options):
    def model_fn():
        return keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    spec = tf.TensorSpec([None, width]), tf.TensorSpec([None, 1])
    options = {"client_optimizer": SGD(RATE), "seed": 0} | options
    return simple_fedavg.build_fed_avg(model_fn, "mse", spec, algorithm=algorithm, **options)


def quadratics(steps):
    roots = {name: (np.float32([[np.sqrt(a / 2)]]), b) for name, (a, b) in QUADRATICS.items()}
    return {name: fed_runtime.batched((x, b * x), 1, steps=steps) for name, (x, b) in roots.items()}


def trained(process, clients, rounds):
    trainer = simple_fedavg.Trainer(process, clients, rounds, progress=False)
    return trainer.run().global_model_weights.trainable[0].ravel()


def by_hand(direction, steps, rounds, momentum=0.0):
    """FedAvg on the quadratics. With momentum, each client keeps its velocity between rounds."""
    start, velocities = 0.0, dict.fromkeys(QUADRATICS, 0.0)
    for _ in range(rounds):
        ends = []
        for name, (a, b) in QUADRATICS.items():
            w = start
            for _ in range(steps):
                velocities[name] = momentum * velocities[name] + direction(a, b, w, start)
                w -= RATE * velocities[name]
            ends.append(w)
        start = np.mean(ends)
    return start


def test_feddyn_finds_the_optimum_from_which_fedavg_drifts():
    rule = example("fed_dyn.py", "FedDyn")(num_clients=2, alpha=1.0)
    contracts.check_rule(rule)
    assert trained(build(rule), quadratics(10), 60) == pytest.approx(0.8, abs=1e-4)
    assert by_hand(lambda a, b, w, _: a * (w - b), 10, 60) == pytest.approx(0.69, abs=1e-3)


def test_fedsam_descends_the_gradient_at_the_worst_point_nearby_also_with_fedprox():
    def direction(a, b, w, start):
        return a * (w + 0.3 * np.sign(w - b) - b) + 2 * (w - start)

    rule = example("fed_sam.py", "FedSam")(rho=0.3)
    contracts.check_rule(rule)
    found = trained(build([rule, FedProx(2)]), quadratics(3), 4)
    assert found == pytest.approx(by_hand(direction, 3, 4), rel=1e-5)
    with pytest.raises(UserError, match="second gradient"):
        build(rule, dp_sgd=simple_fedavg.DpSgd(1, 1, 1))


class KeepsOptimizer(ClientRule):
    keeps_optimizer = True


def test_a_client_s_momentum_can_outlast_the_round():
    found = trained(build(KeepsOptimizer(), client_optimizer=SGD(RATE, 0.5)), quadratics(2), 3)
    assert found == pytest.approx(by_hand(lambda a, b, w, _: a * (w - b), 2, 3, 0.5), rel=1e-5)


class Feedback(ClientRule):
    """Error feedback: the state is what the client has not yet got across."""

    def client_specs(self, trainable):
        return trainable

    def finish(self, result, message, state):
        total = weights.add(result.update, state)
        return Outcome(total, state=total)

    def after_upload(self, sent, state):
        return weights.subtract(state, sent)


def test_a_rule_that_learns_what_was_sent_gives_error_feedback():
    rng = np.random.default_rng(0)
    rows = [
        (rng.normal(size=(n, 6)).astype("f"), rng.normal(size=(n, 1)).astype("f")) for n in (4, 7)
    ]
    clients, codec = (
        {i: fed_runtime.batched(r, 2) for i, r in enumerate(rows)},
        compression.TopK(0.3),
    )
    own = build(Feedback(), 6, aggregator=compression.CompressedMeanFactory(codec))
    built_in = build(None, 6, aggregator=compression.ErrorFeedbackFactory(codec))
    np.testing.assert_allclose(trained(own, clients, 5), trained(built_in, clients, 5), atol=1e-5)
    with pytest.raises(UserError, match="what the server decoded .* leaves most updates out"):
        build(Feedback(), aggregator=simple_fedavg.UniformSamplingFactory(1))


def test_only_one_rule_of_a_list_may_do_more_than_steer():
    with pytest.raises(UserError, match="FedNova and Feedback both override"):
        build([simple_fedavg.FedNova(), FedProx(1), Feedback()])
