import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import compression
import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg import ByteBudget, Trainer

SPEC = tf.TensorSpec([None, 30]), tf.TensorSpec([None, 1])
ROWS = np.random.default_rng(0).normal(size=(12, 5, 31)).astype(np.float32)
CLIENTS = {f"c{i}": fed_runtime.batched((x[:, 1:], x[:, :1]), 5) for i, x in enumerate(ROWS)}
SETUP = 50


def build(**options):
    model_fn = lambda: keras.Sequential([keras.Input([30]), keras.layers.Dense(1)])
    return simple_fedavg.build_fed_avg(model_fn, "mse", SPEC, seed=0, **options)


@pytest.fixture(scope="module")
def varying():
    """Its messages differ in length by client and by round."""
    codec = compression.build_aggregator("qsgd", seed=0)
    return build(aggregator=simple_fedavg.ImportanceSamplingFactory(2, codec, seed=0))


def cohort(number):
    return {id_: CLIENTS[id_] for id_ in np.random.default_rng(number).choice([*CLIENTS], 4, False)}


def train(process, budget, rounds=500, **options):
    records = []
    options |= {"budget": budget, "client_setup_bytes": SETUP, "progress": False}
    evaluate = lambda state: {"test_loss": 1.0}
    trainer = Trainer(process, cohort, rounds, sinks=[records.append], evaluate=evaluate, **options)
    trainer.run()
    return trainer, [record for record in records if record.row["round"]]


def by_client(records):
    spent = collections.defaultdict(lambda: SETUP)
    for record in records:
        each = record.metrics["clients"]
        for id_, size in zip(record.ids, each["uplink_bytes"] + each["downlink_bytes"]):
            spent[id_] += int(size)
    return spent


def test_a_plain_run_has_the_rounds_that_fit_and_then_an_empty_one():
    visit = 2 * 31 * 4 + 4
    trainer, records = train(build(), ByteBudget(12 * SETUP + 17 * 4 * visit + 5))
    assert [len(record.ids) for record in records] == [4] * 17 + [0]
    assert trainer.budget_spent and trainer.stopped_early
    assert records[-1].row["total_bytes"] == 12 * SETUP + 17 * 4 * visit
    assert "test_loss" in records[-1].row


@hypothesis.settings(max_examples=8)
@hypothesis.given(st.integers(1500, 15_000), st.integers(300, 1500))
def test_neither_budget_is_exceeded_and_one_is_nearly_spent(varying, total, each):
    trainer, records = train(varying, ByteBudget(total, each))
    spent = by_client(records)
    assert trainer.budget_spent and max(spent.values()) <= each
    assert sum(spent.values()) == records[-1].row["total_bytes"] <= total
    most_visit = 250
    assert sum(spent.values()) > min(total - 4 * most_visit, 0.7 * 12 * (each - most_visit))


def test_a_resumed_run_remembers_what_each_client_has_spent(varying, tmp_path):
    whole, records = train(varying, budget := ByteBudget(each_client=1000))
    train(varying, budget, rounds=9, checkpoints=tmp_path)
    resumed, rest = train(varying, budget, checkpoints=tmp_path)
    assert [record.ids for record in rest] == [record.ids for record in records[9:]] != []
    np.testing.assert_equal(resumed.state.global_model_weights, whole.state.global_model_weights)
    assert train(varying, budget, checkpoints=tmp_path)[1] == []


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (ByteBudget(100), "The budget is 100 B, and set-up alone takes 200 B"),
        (ByteBudget(210), "The budget is 210 B, and the first round takes"),
        (ByteBudget(each_client=60), "a client's first round takes"),
        (10**6, "must be a ByteBudget"),
    ],
)
def test_refusals(varying, budget, message):
    with pytest.raises(UserError, match=message):
        train(varying, budget)


def test_clients_need_ids(varying):
    trainer = Trainer(varying, lambda _: [CLIENTS["c0"]], 2, budget=ByteBudget(999), progress=False)
    with pytest.raises(UserError, match="a budget of its own"):
        trainer.run()
