"""The flagfiles of DiLoCo and SparseLoCo, against their papers' equations in NumPy."""

from pathlib import Path

import numpy as np
import pytest
from command_line import config

import compression
from experiments.fingerprints import Cache
from experiments.methods import schedule
from experiments.runs import training
from experiments.runs.run import Run

STUDIES = Path(__file__).parents[2] / "studies" / "diloco"
ROUNDS, CLIENTS, WIDTH = 4, 3, 256
MODEL_BYTES = 4 * (WIDTH + 1)


@pytest.fixture
def prepare(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, WIDTH)).astype("f")
    np.savez(tmp_path / "rows.npz", x=x, y=x[:, :9] @ np.arange(9.0))
    usual = f"--data={tmp_path}/rows.npz --task=regression --model=linear --num_clients={CLIENTS}"
    usual += f" --client_steps_per_round=5 --total_rounds={ROUNDS} --noprogress --partition=iid"
    return lambda *flags: Run(config(*flags[:1], *usual.split(), *flags[1:]))


def trained(run):
    """Returns the first and the last weights as vectors, and the rounds' records."""
    process, records = training.build_process(run.parts, Cache()), []
    scorer = training.build_scorer(run.parts, Cache(), process)
    trainer = training.build_trainer(run.parts, process, scorer, sinks=[records.append])
    first = trainer.state
    ends = (state.global_model_weights.trainable for state in (first, trainer.run()))
    return *(np.append(*pair) for pair in ends), records[1:]


def updates(run, start, number, memory):
    """Yields each client's change by AdamW, which goes on from its `memory`."""
    rate = run.plan.client_learning_rate
    for id_, batches in schedule.Schedule(run.plan, run.data).cohort(number).items():
        w, (m, v, t) = start.copy(), memory.get(id_, (0, 0, 0))
        for x, y in batches:
            x = np.c_[x, np.ones(len(x))]
            g, t = 2 * x.T @ (x @ w - y.ravel()) / len(x), t + 1
            m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g**2
            w -= rate * (m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.95**t)) + 0.1 * w)
        memory[id_] = m, v, t
        yield start - w


def test_diloco(prepare):
    w, found, _ = trained(run := prepare(f"--flagfile={STUDIES}/diloco.flags"))
    velocity, memory = 0, {}
    for number in range(1, ROUNDS + 1):
        mean = np.mean([*updates(run, w, number, memory)], 0)
        velocity = 0.9 * velocity + mean
        w = w - 0.7 * (mean + 0.9 * velocity)
    np.testing.assert_allclose(found, w, atol=1e-4)


def top_of_chunk(values, count):
    """Keeps the largest values, each as its sign times the mean of the larger or smaller ones."""
    best, sent = np.argsort(-abs(values))[:count], np.zeros_like(values)
    is_large = abs(values[best]) >= abs(values[best]).mean()
    for group in (best[is_large], best[~is_large]):
        sent[group] = np.sign(values[group]) * abs(values[group]).sum() / max(len(group), 1)
    return sent


def test_sparseloco_and_its_relay(prepare):
    run = prepare(f"--flagfile={STUDIES}/sparseloco.flags", "--density=0.25")
    (w, found, records), errors, memory = trained(run), np.zeros((CLIENTS, WIDTH + 1)), {}
    for number in range(1, ROUNDS + 1):
        errors = 0.95 * errors + [*updates(run, w, number, memory)]
        # The kernel is a column, so its chunks have 64 values. They share its two levels.
        tops = [np.argsort(-abs(e[:-1].reshape(-1, 64)))[:, :16] for e in errors]
        kept = np.zeros((CLIENTS, 4, 64))
        np.put_along_axis(kept, np.array(tops), 1, 2)
        sparse = kept.reshape(CLIENTS, -1) * errors[:, :-1]
        sent = np.c_[[top_of_chunk(row, 64) for row in sparse], errors[:, -1]]
        errors, w = errors - sent, w - run.plan.server_learning_rate * sent.mean(0)
    np.testing.assert_allclose(found, w, atol=1e-4)
    up, down = (
        [r.metrics["clients"][f"{way}link_bytes"] for r in records] for way in ("up", "down")
    )
    np.testing.assert_array_equal(down, 4 + np.array([0 * up[0], *(a.sum() - a for a in up[:-1])]))


@pytest.mark.parametrize("server", ["sgd", "nesterov"])
def test_a_relay_sends_the_model_where_that_is_shorter(prepare, server):
    flags = "--train_clients_per_round=1", "--total_rounds=14", f"--server_optimizer={server}"
    flags += "--compression=float16", "--recent_average"
    _, relayed, records = trained(prepare("--downlink=relay", *flags))
    np.testing.assert_allclose(relayed, trained(prepare(*flags))[1], atol=1e-3)
    missed, behind, kinds = dict.fromkeys((r.ids[0] for r in records), 0), set(), set()
    for record in records:
        [id_] = record.ids
        if takes_model := missed[id_] > MODEL_BYTES or (id_ in behind and server != "sgd"):
            behind.add(id_)
        kinds.add(expected := MODEL_BYTES if takes_model else missed[id_])
        assert record.row["downlink_bytes"] == 4 + expected
        missed = {i: (n + record.row["uplink_bytes"]) * (i != id_) for i, n in missed.items()}
    assert len(kinds) == 3


def test_a_matrix_has_square_chunks_of_64_values_at_2_bits():
    x, codec = (
        np.random.default_rng(0).normal(size=(128, 96)).astype("f"),
        compression.ChunkedTopK(),
    )
    payload = codec.encode([x], [0, 0])
    [found] = np.array(codec.decode(payload, [x]))
    for place, count in [(np.s_[64:, :64], 64), (np.s_[:64, 64:], 32)]:
        best = np.argsort(-abs(x[place]).ravel())[:count]
        assert set(np.flatnonzero(found[place])) == set(best)
    assert len(np.unique(found)) == 5 and 8 * len(payload) < 192 * 10 + 8 * 32
