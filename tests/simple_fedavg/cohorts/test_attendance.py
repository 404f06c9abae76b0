import numpy as np
import pytest

import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import Checkpoints, Cohort, CohortSampler, Network, Trainer
from simple_fedavg.clients.local_training import ClientSums
from simple_fedavg.cohorts import attendance
from simple_fedavg.keras_model.pure_model import Tally

SIZES = dict(zip("abcdef", [1, 20, 2, 6, 3, 8]))
rng = np.random.default_rng(0)
ROWS = {
    i: (rng.normal(size=(n, 3)).astype("f"), np.full((n, 1), n / 9, "f")) for i, n in SIZES.items()
}
CLIENTS = {id_: fed_runtime.batched(rows, 4) for id_, rows in ROWS.items()}
UNEQUAL = Cohort(CLIENTS, dict(zip(CLIENTS, [0.25, 1, 0.5, 1, 0.5, 1])))
REPEATED = [CLIENTS[id_] for id_ in "aaaabccdeef"]  # Each client 1/q times.
# A frozen Dense(2) and BatchNorm; then a live BatchNorm, with its statistics, and Dense(1).
FROZEN, STATISTICS, TRAINABLE = 4 * (8 + 8), 4 * 4, 4 * (4 + 3)


def model_fn():
    layers = keras.layers
    base = [layers.Dense(2, trainable=False), layers.BatchNormalization(trainable=False)]
    return keras.Sequential([*base, layers.BatchNormalization(), layers.Dense(1)])


def build(model_fn=lambda: keras.Sequential([keras.layers.Dense(1)]), **options):
    spec = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
    return simple_fedavg.build_fed_avg(model_fn, "mse", spec, seed=0, **options)


@pytest.fixture(scope="module")
def process():
    mae = lambda: [keras.metrics.MeanAbsoluteError("mae")]
    return build(model_fn, algorithm=simple_fedavg.FedNova(), metrics_fn=mae)


def flat(nest):
    return np.concatenate([np.ravel(leaf) for leaf in tf.nest.flatten(nest)])


def rows(process, cohort, rounds, **options):
    records = []
    Trainer(process, cohort, rounds, sinks=[records.append], progress=False, **options).run()
    return [record.row for record in records if record.row["round"]]


def check_weights_and_absences(process, expected):
    lost = Cohort(UNEQUAL | {"x": CLIENTS["b"]}, UNEQUAL.probabilities | {"x": 0.1}, {"x": 7})
    state, metrics = process.next_for(process.initialize(), lost)
    weights = expected.state.global_model_weights
    np.testing.assert_allclose(flat(state.global_model_weights), flat(weights), atol=1e-5)
    for name in ("loss", "mae"):
        assert metrics["train"][name] == pytest.approx(expected.metrics["train"][name], rel=1e-4)
    assert metrics["train"]["num_examples"] == sum(SIZES.values())
    assert [metrics[f"clients_{kind}"] for kind in ("uploaded", "dropped", "absent")] == [6, 0, 1]
    assert list(metrics["clients"]["uplink_bytes"]) == [TRAINABLE + STATISTICS + 8] * 6 + [7]
    assert list(metrics["clients"]["downlink_bytes"]) == [TRAINABLE + STATISTICS] * 7
    assert metrics["total_downlink_bytes"] == 7 * (TRAINABLE + STATISTICS)
    assert metrics["client_setup_bytes"] == FROZEN
    for empty in (Cohort({}, {}), Cohort(CLIENTS, absent=dict.fromkeys(CLIENTS, 0))):
        after, metrics = process.next_for(state, empty)
        np.testing.assert_equal(after.global_model_weights, state.global_model_weights)
        assert metrics["uplink_bytes"] == 0 and after.client_work["round"] == 2


@pytest.mark.parametrize("runtime", ["local", "native", "xla"])
def test_a_client_counts_1_over_q_times_and_an_absent_one_only_downloads(process, runtime, request):
    expected = process.next(process.initialize(), REPEATED)
    with tff.framework.get_context_stack().install(
        request.getfixturevalue(runtime if runtime == "xla" else f"{runtime}_context")
    ):
        check_weights_and_absences(process, expected)


def test_cohorts_by_size_are_unbiased(process):
    start, sampler, count = process.initialize(), CohortSampler(SIZES, 3, "by_size"), 120

    def estimates(cohort):  # FedNova's step is a product of two means, and these are single ones.
        state, metrics = process.next_for(start, cohort)
        return np.r_[metrics["train"]["loss"], state.global_model_weights.non_trainable[-2]]

    cohorts = [sampler.draw(CLIENTS.get, seed) for seed in range(count)]
    for unbiased, form in ((True, lambda c: c), (False, dict)):
        found = np.array([estimates(form(cohort)) for cohort in cohorts])
        errors = abs(found.mean(0) - estimates(CLIENTS)) / (found.std(0) / np.sqrt(count))
        assert (errors.max() < 4) == unbiased


def test_ef21_remembers_clients_by_their_own_weights_and_an_absent_one_keeps_its_state():
    process = build(aggregator=compression.Ef21Factory(compression.Float("float16"), seed=0))
    first = process.next_for(process.initialize(), UNEQUAL, [process.initial_client_state()] * 6)
    assert [kept.aggregator.weight for kept in first.client_states] == list(SIZES.values())
    lost = process.next_for(first.state, UNEQUAL.with_absent({"b": 0}), first.client_states)
    same = [np.array_equal(*map(flat, p)) for p in zip(lost.client_states, first.client_states)]
    assert same == [id_ == "b" for id_ in CLIENTS]


def test_scaffold_adds_up_unscaled_changes_and_divides_by_the_populations_weight():
    rule, one = simple_fedavg.Scaffold(6, total_weight=80), np.float32(1)
    sums = ClientSums(one, (), Tally(np.int64(1), np.float64(1), ()), one)
    member = ClientSums(np.float32, (), Tally(np.int64, np.float64, ()), np.float32)
    types = tff.FederatedType(member, tff.CLIENTS), attendance.TYPE
    divide = tff.federated_computation(lambda s, a: attendance.weighted_sums(s, a, rule), *types)
    (found,) = divide([sums], attendance.arguments(Cohort({"a": []}, {"a": 0.25}))[1])
    assert (found.weight, found.report) == (4, 1)
    seen = rule.server_specs(())._make(tf.constant([20, 40, 1], tf.float64))
    assert rule.message(seen) == 20 / 80


def test_probabilities_are_refused_where_weights_do_not_count():
    process = build(aggregator=tff.aggregators.UnweightedMeanFactory())
    with pytest.raises(UserError, match="takes no weights"):
        process.next_for(process.initialize(), UNEQUAL)
    with pytest.raises(UserError, match="does not count them"):
        rows(process, CLIENTS, 1, network=Network(uplink_mbps=1))


def cohort(number):
    return {id_: CLIENTS[id_] for id_ in ["ab", "bc", "", "ad", "cd"][number - 1]}


def test_set_up_is_charged_once_for_each_client_across_resumes(process, tmp_path):
    options = {"checkpoints": tmp_path, "network": Network(examples_per_second=2)}
    found = rows(process, cohort, 2, **options) + rows(process, cohort, 5, **options)
    assert [row["setup_bytes"] / FROZEN for row in found] == [2, 3, 3, 4, 4]
    assert [row["simulated_seconds"] for row in found] == [10, 20, 20, 23, 26]
    assert rows(process, REPEATED[:2], 3)[-1]["setup_bytes"] == 2 * FROZEN
    assert rows(process, lambda _: REPEATED[:2], 3)[-1]["setup_bytes"] == 6 * FROZEN  # No ids.


def test_a_checkpoint_from_before_set_up_charges_every_client_once_more(process, tmp_path, caplog):
    rows(process, cohort, 2, checkpoints=tmp_path)
    saves = Checkpoints(tmp_path)
    saved = saves.load(process.initialize())
    saves.save(saved._replace(notes={"user": {}, "first_losses": saved.notes["first_losses"]}))
    found = rows(process, cohort, 5, checkpoints=tmp_path)
    assert [row["setup_bytes"] / FROZEN for row in found] == [0, 2, 3]
    assert caplog.text.count("counted frozen weights as downlink") == 1


def test_lost_clients_are_not_taken_for_diverged_ones(process, caplog):
    found = rows(process, CLIENTS, 12, network=Network(client_dropout=1))
    assert found[-1]["total_downlink_bytes"] == 12 * 6 * (TRAINABLE + STATISTICS)
    assert caplog.text.count("every client was late or dropped out") == 1
    broken = fed_runtime.batched((ROWS["a"][0] * np.nan, ROWS["a"][1]), 4)
    network = Network(examples_per_second=1, deadline=7)
    (row,) = rows(process, CLIENTS | {"x": broken}, 1, network=network)
    assert (row["clients_absent"], row["clients_dropped"], row["simulated_seconds"]) == (2, 1, 7)
    assert "not finite: 'x'." in caplog.text
