"""Robust rules and attacks inside a round: who votes, what is sent, and BatchNorm."""

import numpy as np
import pytest

import compression
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import Attackers, Cohort, RobustFactory, combinations
from simple_fedavg.attacks.kinds import Knowledge

WIDTH = 40
SPEC = tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None, 1])
SGD = tff.learning.optimizers.build_sgdm


def linear():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    return keras.Sequential([keras.Input([WIDTH]), dense])


def build(model_fn=linear, **options):
    """With the loss mean(output) and a rate of 1, a linear client's update is its rows' mean."""
    return simple_fedavg.build_fed_avg(
        model_fn, lambda _, output: output, SPEC, client_optimizer=SGD(1.0), seed=0, **options
    )


def client(update, examples=1):
    return [(np.float32([update] * examples), np.zeros((examples, 1), np.float32))]


def kernel(state):
    return state.global_model_weights.trainable[0].ravel()


def test_a_rule_follows_a_codec_and_neither_weight_nor_a_dropped_client_sways_it():
    codec = compression.CompressedMeanFactory(compression.Float("float16"), measure_error=True)
    vector, weight = tff.TensorType(np.float32, [3]), tff.TensorType(np.float32)
    robust = RobustFactory(simple_fedavg.TrimmedMean(), codec).create(vector, weight)
    mean = codec.create(vector, weight)
    rows = list(
        np.float32([[1, 2, 3], [np.nan, 0, 0], [4, 5, 6], [7, 8, 9], [-4, -5, -6], [9] * 3])
    )
    weights = [1.0, 1.0, 2.0, 1.0, 1e9, 0.0]
    output = robust.next(robust.initialize(), rows, weights)
    assert output.result.tolist() == [2.5, 3.5, 4.5]
    measured = dict(output.measurements)
    assert measured.pop("attackers_tolerated") == 1 and measured["clients_dropped"] == 2
    np.testing.assert_equal(
        measured, dict(mean.next(mean.initialize(), rows, weights).measurements)
    )
    assert not robust.next(output.state, rows[1:2], [1.0]).result.any()


def test_a_majority_vote_sends_a_bit_each_way_and_absence_is_paid_for():
    process = build(aggregator=RobustFactory(simple_fedavg.MajorityVote(), seed=0))
    updates = np.random.default_rng(0).normal(size=(4, WIDTH))
    data = dict(zip("abcd", map(client, updates, [1, 1, 9, 1])))
    cohorts = ["abc", "abc", "abd", "abd", "abc", *["abd"] * 20, "abc", "abc", "abc"]
    rounds, states = [], []

    def before_round(state, number):
        states.append(state)
        moved = state.global_model_weights._replace(trainable=(np.float32(updates[:1].T),))
        return process.set_model_weights(state, moved) if number == 27 else state

    simple_fedavg.Trainer(
        process,
        lambda number: {id_: data[id_] for id_ in cohorts[number - 1]},
        len(cohorts),
        before_round=before_round,
        sinks=[lambda record: rounds.append(record.metrics.get("clients"))],
        progress=False,
    ).run()
    votes = np.sign(np.sign(updates[:3]).sum(0))
    np.testing.assert_allclose(kernel(states[2]), -2 * 0.003 * votes, rtol=1e-6)
    assert all((each["uplink_bytes"] == WIDTH // 8 + 4).all() for each in rounds[1:])
    step, whole, seed = WIDTH // 8 + 4, 4 * WIDTH, 4
    down = [(each["downlink_bytes"] - seed).tolist() for each in rounds[1:]]
    assert down[:3] == [[0, 0, 0], [step] * 3, [step, step, 2 * step]]
    assert down[4] == [step, step, 3 * step]
    assert down[25:] == [[step, step, whole], [whole] * 3, [step] * 3]
    # A client's loss is its row times the weights that it decoded.
    np.testing.assert_allclose(rounds[25]["loss"][0], updates[0] @ kernel(states[24]), rtol=1e-5)


def test_attackers_forge_from_the_valid_honest_updates_alone():
    process = build(attack=simple_fedavg.Alie(2.0))
    updates = np.random.default_rng(0).normal(size=(5, WIDTH))
    data = dict(enumerate(map(client, [*updates, updates[0] * np.nan, updates[0]])))
    cohort = Cohort(data, absent={6: 0}, attackers={0: 1, 3: 2, 6: 3})
    state, metrics = process.next_for(process.initialize(), cohort)
    honest = updates[[1, 2, 4]]
    forged = honest.mean(0) - 2 * honest.std(0)
    np.testing.assert_allclose(-kernel(state), (honest.sum(0) + 2 * forged) / 5, atol=1e-4)
    assert metrics["clients"]["uplink_bytes"][:5].tolist() == [4 * WIDTH + 4] * 5
    with pytest.raises(UserError, match=r"Attackers\.mark"):
        process.next_for(state, data)


def normalized():
    norm = keras.layers.BatchNormalization(momentum=0.0, input_shape=[WIDTH])
    return keras.Sequential([norm, keras.layers.Dense(1)])


@pytest.mark.parametrize(
    ("aggregator", "attack"),
    [
        (lambda: RobustFactory(simple_fedavg.Median()), simple_fedavg.GaussianNoise(1e6)),
        (tff.learning.robust_aggregator, None),
    ],
)
def test_two_bad_clients_of_twenty_do_not_move_the_statistics(aggregator, attack):
    process = build(normalized, aggregator=aggregator(), attack=attack)
    rows = np.random.default_rng(0).normal(3, 2, (20, 50, WIDTH)).astype(np.float32)
    rows[:2] *= 1 if attack else 1e4
    data = {i: [(x, x[:, :1])] for i, x in enumerate(rows)}
    cohort = Cohort(data, attackers={0: 1, 1: 2} if attack else None)
    state = process.next_for(process.initialize(), cohort).state
    for found, own in zip(state.global_model_weights.non_trainable, (rows.mean(1), rows.var(1))):
        ranks = np.sort(own[2:], 0)  # Two outliers move the median by at most one place.
        assert (ranks[7] - 1e-4 <= found).all() and (found <= ranks[10] + 1e-4).all()
        assert not np.allclose(found, np.median(own if attack else own[2:], 0), rtol=1e-3)


def test_each_attack_sends_what_it_says():
    own = tf.ones([20_000])
    known = Knowledge(own, 2 * own, 3 * own, tf.constant([0, 1], tf.int64))
    sent = {name: make().forge(known).numpy() for name, make in simple_fedavg.ATTACKS.items()}
    noise = sent.pop("gaussian")
    assert abs(noise.mean()) < 4 / 141 and abs(noise.std() - 1) < 4 / 200
    expected = {"sign_flip": -5, "label_flip": 1, "alie": -2.5, "ipm": -4}
    assert {name: set(values) for name, values in sent.items()} == {
        name: {value} for name, value in expected.items()
    }


def test_attackers_are_a_seeded_set_of_the_right_size():
    ids = [f"client {i}" for i in range(50)]
    chosen = lambda *args, **options: set(Attackers(*args, **options).numbers)
    assert len(chosen(ids, 0.2)) == 10 and chosen(ids, 0.2) == chosen(ids[::-1], 0.2)
    assert chosen(ids, 0.1) < chosen(ids, 0.2) != chosen(ids, 0.2, seed=1)
    for share in (0.001, 1):
        with pytest.raises(UserError, match="at least one"):
            Attackers(ids, share)
    attackers = Attackers("ab", 0.5)
    clients = {"a": (None, np.int32([0, 1])), "b": (None, np.int32([2, 9]))}
    for id_, (_, labels) in attackers.relabel(simple_fedavg.LabelFlip(), clients, 10).items():
        assert (labels == (9 - clients[id_][1] if id_ in attackers else clients[id_][1])).all()


def coded(name, rule=simple_fedavg.Median, mixing=None, **options):
    return RobustFactory(rule(), compression.build_aggregator(name, **options), mixing=mixing)


@pytest.mark.parametrize(
    ("aggregator", "message"),
    [
        (lambda: coded("topk"), "mostly zeros"),
        (lambda: coded("eden", simple_fedavg.Krum, bits=0.25), "mostly noise"),
        (lambda: coded("shared_step"), "only as a sum"),
        (lambda: coded("powersgd"), "only as a sum"),
        (lambda: coded("drive", simple_fedavg.MajorityVote), "its own code"),
        (
            lambda: simple_fedavg.UniformSamplingFactory(3, coded("drive")),
            "leaves most updates out",
        ),
        (
            lambda: RobustFactory(simple_fedavg.Krum(), simple_fedavg.UniformSamplingFactory(3)),
            "1/p",
        ),
        (
            lambda: RobustFactory(
                simple_fedavg.Krum(), compression.Ef21Factory(compression.Drive())
            ),
            "feedback",
        ),
    ],
)
def test_uplinks_that_a_rule_cannot_follow_are_refused(aggregator, message):
    with pytest.raises(UserError, match=message):
        build(aggregator=aggregator())


def test_averaging_first_allows_any_codec_of_one_client():
    for allowed in (
        coded("eden"),
        coded("topk", mixing=simple_fedavg.NearestNeighbours()),
        coded("topk", simple_fedavg.GeometricMedian),
    ):
        assert combinations.check(combinations.Methods(aggregator=allowed)) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {
                "algorithm": simple_fedavg.FedNova(),
                "aggregator": RobustFactory(simple_fedavg.Median()),
            },
            "send a report.*robust vote",
        ),
        (
            {"algorithm": simple_fedavg.Scaffold(5), "attack": simple_fedavg.SignFlip()},
            "forges updates",
        ),
        (
            {
                "aggregator": simple_fedavg.PrivateMeanFactory(1, 1, 5),
                "attack": simple_fedavg.Ipm(),
            },
            "read the others",
        ),
        ({"attack": simple_fedavg.LabelFlip()}, r"Attackers\.relabel"),
    ],
)
def test_methods_that_would_be_wrong_together_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        build(**options)
