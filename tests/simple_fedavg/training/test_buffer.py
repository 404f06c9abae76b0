"""FedBuff, against a simulation in NumPy that trains one client at a time."""

import functools
import heapq

import numpy as np
import pytest
import tree

import block_replay
import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import Buffer, Network, Speeds, Trainer

RATE, WIDTH = 0.05, 6
rng = np.random.default_rng(0)
ARRAYS = [
    (rng.normal(size=(n, WIDTH)).astype("f"), rng.normal(n / 4, size=(n, 1)).astype("f"))
    for n in (5, 2, 9, 4, 7)
]
CLIENTS = {i: fed_runtime.batched(rows, 10) for i, rows in enumerate(ARRAYS)}
SECONDS = [1.0, 1.7, 2.3, 0.45, 6.1]
SPEEDS = {i: Speeds(examples_per_second=len(ARRAYS[i][0]) / SECONDS[i]) for i in CLIENTS}
UNEQUAL = Network(client_speeds=SPEEDS)
MODEL_BYTES = 4 * WIDTH


@functools.cache
def process(name="plain"):
    feedback = compression.ErrorFeedbackFactory(compression.Drive(), seed=0)
    options = {
        "plain": {},
        "coded": {
            "aggregator": feedback,
            "distributor": compression.build_downlink(4, change=True, last_copy=True, seed=0),
            "ditto_strength": 0.1,
        },
        "replay": {"server_optimizer": block_replay.GaussianReplay(2, seed=0)},
        "sampled": {"aggregator": simple_fedavg.UniformSamplingFactory(2)},
        "joint": {"aggregator": compression.build_aggregator("shared_step")},
        "scaffold": {"algorithm": simple_fedavg.Scaffold(5)},
    }[name]
    return simple_fedavg.build_fed_avg(
        lambda: keras.Sequential(
            [keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")]
        ),
        "mse",
        (tf.TensorSpec([None, WIDTH]), tf.TensorSpec([None, 1])),
        client_optimizer=tff.learning.optimizers.build_sgdm(RATE),
        seed=0,
        **options,
    )


def train(name, rounds, cohort=CLIENTS, network=UNEQUAL, **options):
    records = []
    trainer = Trainer(
        process(name),
        cohort,
        rounds,
        network=network,
        sinks=[records.append],
        progress=False,
        **options,
    )
    trainer.run()
    return trainer, [record for record in records if record.row["round"]]


def kernel(trainer):
    return trainer.state.global_model_weights.trainable[0].ravel()


def numpy_fedbuff(rounds, size, exponent):
    """Returns the weights, and each round's clients, mean staleness and time."""
    w, pending, log = np.zeros(WIDTH), [], []

    def start(i, now, version):
        x, y = ARRAYS[i]
        update = RATE * 2 * x.T @ (x @ w - y[:, 0]) / len(x)
        heapq.heappush(pending, (now + SECONDS[i], i, version, update))

    for i in CLIENTS:
        start(i, 0, 0)
    for version in range(rounds):
        total, ids, stale = 0, [], []
        for place in range(size):
            now, i, began, update = heapq.heappop(pending)
            total += len(ARRAYS[i][0]) * update * (1 + version - began) ** -exponent
            ids.append(i), stale.append(version - began)
            if place < size - 1:
                start(i, now, version)
        w = w - total / sum(len(ARRAYS[i][0]) for i in ids)
        start(i, now, version + 1)
        log.append((ids, np.mean(stale), now))
    return w, log


@pytest.mark.parametrize(("size", "exponent"), [(1, 0.5), (3, 1.0), (7, 0.0)])
def test_it_agrees_with_a_simulation_of_one_client_at_a_time(size, exponent):
    rounds = 14 // size
    trainer, records = train("plain", rounds, buffer=Buffer(size, exponent))
    expected, log = numpy_fedbuff(rounds, size, exponent)
    np.testing.assert_allclose(kernel(trainer), expected, atol=1e-6)
    assert [record.ids for record in records] == [ids for ids, _, _ in log]
    found = [(record.row["staleness"], record.row["simulated_seconds"]) for record in records]
    np.testing.assert_allclose(found, [entry[1:] for entry in log])
    last = records[-1].row  # The downloads of the four that are still at work count too.
    assert last["total_uplink_bytes"] == rounds * size * (MODEL_BYTES + 4)
    assert last["total_downlink_bytes"] == (rounds * size + 4) * MODEL_BYTES
    assert sum(record.row["downlink_bytes"] for record in records) == last["total_downlink_bytes"]


@pytest.mark.parametrize("name", ["plain", "coded"])
def test_a_buffer_of_the_whole_cohort_at_equal_durations_is_fedavg(name):
    equal = Network(client_speeds={i: Speeds(None, None, len(ARRAYS[i][0])) for i in CLIENTS})
    (ours, ends), (theirs, others) = (
        train(name, 4, network=equal, buffer=b) for b in (Buffer(5), None)
    )
    for found, expected in [
        (ours.state, theirs.state),
        ({**ours.client_states}, {**theirs.client_states}),
    ]:
        for pair in zip(tree.flatten(found), tree.flatten(expected), strict=True):
            np.testing.assert_allclose(*pair, atol=1e-5)
    for column in ("total_bytes", "simulated_seconds", "train_loss"):
        assert ends[-1].row[column] == pytest.approx(others[-1].row[column], 1e-5)


def test_every_runtime_gives_the_same(on_native, on_xla):
    datasets = {
        i: tf.data.Dataset.from_tensor_slices(rows).batch(10) for i, rows in enumerate(ARRAYS)
    }
    expected = kernel(train("coded", 2, buffer=Buffer(2))[0])
    for runtime, cohort in [(on_native, datasets), (on_xla, CLIENTS)]:
        with runtime():
            found = kernel(train("coded", 2, cohort, buffer=Buffer(2))[0])
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_run_resumes_bit_for_bit_with_its_clients_at_work(tmp_path):
    network = Network(uplink_mbps=1e-3, client_speeds=SPEEDS, client_dropout=0.3, deadline=5)
    options = {"network": network, "buffer": Buffer(2)}
    whole, records = train("coded", 9, **options)
    for rounds in (1, 4, 9):
        resumed, last = train("coded", rounds, checkpoints=tmp_path, **options)
    np.testing.assert_equal(tree.flatten(resumed.state), tree.flatten(whole.state))
    np.testing.assert_equal({**resumed.client_states}, {**whole.client_states})
    assert last[-1].row | {"seconds": 0} == records[-1].row | {"seconds": 0}
    with pytest.raises(UserError, match="has clients at work"):
        train("coded", 10, checkpoints=tmp_path)


def test_a_client_at_work_is_held_as_its_payload(tmp_path):
    train("coded", 1, checkpoints=tmp_path, buffer=Buffer(1))
    saved = simple_fedavg.Checkpoints(tmp_path)
    with np.load(tmp_path / f"round_{saved.rounds()[-1]:08d}.npz") as archive:
        assert archive["at_work/0"].dtype == np.uint8


def test_lost_clients_are_replaced_and_their_bytes_count():
    network = Network(uplink_mbps=1e-3, client_speeds=SPEEDS, client_dropout=0.3, deadline=2.4)
    trainer, records = train("coded", 12, network=network, buffer=Buffer(2))
    rows = [
        (id_, absent, sent)
        for record in records
        for id_, absent, sent in zip(
            record.ids, *(record.metrics["clients"][name] for name in ("absent", "uplink_bytes"))
        )
    ]
    assert all(record.row["clients_uploaded"] == 2 for record in records)
    assert {id_ for id_, absent, _ in rows if not absent} == set(trainer.client_states) == {0, 1, 3}
    assert {sent for id_, _, sent in rows if id_ == 2} == {0, 12}  # It has 0.1 s of 125 B/s.
    assert sum(sent for *_, sent in rows) == records[-1].row["total_uplink_bytes"]


def test_a_round_ends_though_no_upload_ever_comes():
    network = Network(client_speeds=SPEEDS, deadline=0.1)
    trainer, records = train("plain", 1, network=network, buffer=Buffer(1))
    assert records[0].row["clients_uploaded"] == 0 and not kernel(trainer).any()


def test_idle_clients_take_turns_and_staleness_is_the_clients_at_work_over_the_buffer():
    population = {i: CLIENTS[i % 5] for i in range(60)}
    sampler = simple_fedavg.CohortSampler(dict.fromkeys(population, 1), 21)
    network = Network(examples_per_second=1, speed_skew=0.3)
    cohort = functools.partial(sampler.draw, population.get)
    _, records = train("plain", 60, cohort, network, buffer=Buffer(5))
    assert {id_ for record in records for id_ in record.ids} == population.keys()
    assert np.mean([record.row["staleness"] for record in records[20:]]) == pytest.approx(4, 0.1)


def test_a_round_goes_beyond_its_cohort_before_a_client_starts_again():
    asked = []

    def data(id_):
        asked.append(id_)
        return CLIENTS[0]

    sampler = simple_fedavg.CohortSampler(dict.fromkeys(range(9), 1), 2)
    cohort, network = functools.partial(sampler.draw, data), Network(examples_per_second=1)
    _, (record,) = train("plain", 1, cohort, network, buffer=Buffer(12))
    assert sorted(record.ids[:9]) == list(range(9))
    assert asked[2:] == record.ids[2:]  # Each visit has batches of its own.


def test_a_replay_gets_no_update_of_another_block():
    def switch(state, number):
        return block_replay.change_block(process("replay"), state, int(number > 2), 1)

    def cohort(number):
        return {i: CLIENTS[i] for i in ((0, 1) if number > 2 else (2, 3, 4))}

    _, records = train("replay", 4, cohort, buffer=Buffer(2), before_round=switch)
    arrived = [set(np.array(r.ids)[~r.metrics["clients"]["absent"]]) for r in records]
    assert arrived == [{3}, {3}, {0, 1}, {0}] and records[2].row["clients_absent"] == 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("plain", {"network": None}, "needs a network with a speed"),
        ("plain", {"budget": simple_fedavg.ByteBudget(999)}, "goes by whole cohorts"),
        ("plain", {"cohort": lambda _: list(CLIENTS.values())}, "must return a dict"),
        ("sampled", {}, "stale messages.*leaves most updates out"),
        ("joint", {}, "no message that can be read by itself"),
        ("scaffold", {}, "start from the server's current state"),
    ],
)
def test_what_would_be_wrong_is_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        train(name, 1, buffer=Buffer(2), **options)
