import csv
import errno
import logging
import os
import signal
import threading
import types

import hypothesis
import numpy as np
import pytest
import stock_models
from hypothesis import strategies as st

import fed_runtime
import simple_fedavg
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import Checkpoints, CsvSink, DivergedError, Trainer


class Adder:
    """A process in plain Python, whose state depends on every round and on their order."""

    def __init__(self, metrics=lambda state: {}):
        self.metrics = metrics

    def initialize(self):
        return {"rounds": np.int64(0), "hash": np.int64(1)}

    def next(self, state, clients):
        state = {"rounds": state["rounds"] + 1, "hash": (state["hash"] * 31 + sum(clients)) % 99991}
        metrics = {"train": {"loss": 1.0}, "vector": np.zeros(2)} | self.metrics(state)
        return types.SimpleNamespace(state=state, metrics=metrics)


def trainer(total_rounds=6, process=None, **options):
    cohort = lambda number: {"a": number, "=b": 2}
    return Trainer(process or Adder(), cohort, total_rounds, **{"progress": False} | options)


def read(path):
    with open(path, newline="") as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


def test_evaluates_the_start_the_end_and_every_few_rounds():
    records = []
    evaluate = lambda state: {"test_loss": float(state["rounds"])}
    state = trainer(7, evaluate=evaluate, rounds_per_eval=3, sinks=[records.append]).run()
    assert state["rounds"] == 7
    assert [r.row.get("test_loss") for r in records] == [0, None, None, 3, None, None, 6, 7]
    assert list(records[1].row) == ["round", "train_loss", "seconds"]
    assert records[1].ids == ["a", "=b"]


def test_before_round_and_reduce_metrics():
    records = []
    reset = lambda state, number: state | {"rounds": 10 * number}
    reduce = lambda metrics: {"size": len(metrics["vector"])}
    state = trainer(2, before_round=reset, reduce_metrics=reduce, sinks=[records.append]).run()
    assert state["rounds"] == 21
    assert list(records[2].row.items())[:2] == [("round", 2), ("size", 2)]


def test_progress_shows_loss_accuracy_and_bytes(capsys):
    process = Adder(lambda state: {"total_uplink_bytes": 250_000, "total_bytes": 1_250_000})
    trainer(2, process, evaluate=lambda _: {"test_accuracy": 0.5}, progress=True).run()
    assert "loss 1, accuracy 50.0%, 1.25 MB up + down" in capsys.readouterr().err


def test_a_thread_stops_saves_and_carries_on(tmp_path):
    reached, release = threading.Event(), threading.Event()

    def wait_in_round_3(state, number):
        if number == 3:
            reached.set()
            release.wait()
        return state

    run = trainer(before_round=wait_in_round_3, checkpoints=tmp_path)
    run.start()
    reached.wait()
    with pytest.raises(TimeoutError):
        run.join(timeout=0.01)
    with pytest.raises(UserError, match="already running"):
        run.start()
    with pytest.raises(UserError, match="Another run is using"):
        trainer(checkpoints=tmp_path).run()
    run.stop()
    release.set()
    assert run.join()["rounds"] == run.round == Checkpoints(tmp_path).rounds()[-1] == 3
    assert run.run() == trainer().run()


def test_join_raises_what_the_thread_raised():
    run = trainer(before_round=lambda state, number: 1 / 0)
    with pytest.raises(UserError, match="start"):
        run.join()
    run.start()
    with pytest.raises(ZeroDivisionError):
        run.join()


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_the_last_whole_round(tmp_path, number, raised):
    process = Adder(lambda state: state["rounds"] == 4 and signal.raise_signal(number) or {})
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised):
            trainer(process=process, checkpoints=tmp_path).run()
    finally:
        signal.signal(signal.SIGINT, before)
    assert Checkpoints(tmp_path).rounds() == [0, 3]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert trainer(checkpoints=tmp_path).run() == trainer().run()


@hypothesis.given(
    crashes=st.lists(st.tuples(st.integers(0, 3), st.floats(0, 1)), max_size=4),
    name=st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1),
)
def test_no_row_is_lost_or_repeated_after_any_crash(tmp_path_factory, crashes, name):
    """A kill leaves some checkpoint, and a file that is cut anywhere after that one's rows."""

    def run(folder, sizes):
        rows = lambda record: [{"round": record.row["round"], "id": f"x{name}"}] * 2
        note = lambda record: sizes.update({record.row["round"]: os.path.getsize(folder / "c.csv")})
        sinks = [CsvSink(folder / "c.csv", ["id"], rows), CsvSink(folder / "m.csv"), note]
        return trainer(12, sinks=sinks, checkpoints=Checkpoints(folder, keep=4, seconds=0)).run()

    whole, folder, sizes = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("cut"), {}
    expected = run(whole, {})
    for lost, share in [(0, 1), *crashes]:
        for path in sorted(folder.glob("*.npz"))[4 - lost :]:
            path.unlink()
        if sizes:
            synced = sizes[12 - lost]
            os.truncate(folder / "c.csv", synced + int(share * (sizes[12] - synced)))
        assert run(folder, sizes) == expected
    assert (folder / "c.csv").read_bytes() == (whole / "c.csv").read_bytes()
    assert read(folder / "m.csv") == read(whole / "m.csv")


def test_a_full_disk_loses_nothing_older(tmp_path, monkeypatch):
    def run(rounds):
        checkpoints = Checkpoints(tmp_path, keep=1, seconds=0)
        return trainer(rounds, sinks=[CsvSink(tmp_path / "m.csv")], checkpoints=checkpoints).run()

    def fill(path, **arrays):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run(3)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(np, "savez", fill)
        run(6)
    assert sorted(os.listdir(tmp_path)) == [".lock", "m.csv", "round_00000003.npz"]
    assert run(6) == trainer().run()
    assert [row["round"] for row in read(tmp_path / "m.csv")] == list("0123456")


def test_notes_come_back_and_fewer_rounds_are_refused(tmp_path):
    trainer(3, checkpoints=tmp_path, notes={"best": [1.5]}).run()
    trainer(4, checkpoints=tmp_path, notes=(notes := {})).run()
    assert notes == {"best": [1.5]}
    with pytest.raises(UserError, match="at round 4"):
        trainer(2, checkpoints=tmp_path).run()


@pytest.mark.parametrize(
    "fault", [{"model_updated": False}, {"train": {"loss": np.nan}}, {"train": {"loss": 1e9}}]
)
def test_a_diverged_run_stops_at_its_last_good_state(tmp_path, fault):
    process = Adder(lambda state: fault if state["rounds"] > 5 else {})
    run = trainer(100, process, checkpoints=Checkpoints(tmp_path, seconds=0))
    with pytest.raises(DivergedError, match="at round 15"):
        run.run()
    assert run.round == Checkpoints(tmp_path).rounds()[-1] == 4  # Round 5 made the bad weights.


def test_a_few_bad_rounds_pass_but_a_run_of_nothing_else_fails():
    unlucky = Adder(lambda state: {"model_updated": state["rounds"] % 9 == 0})
    assert trainer(40, unlucky).run()["rounds"] == 40
    with pytest.raises(DivergedError, match="no client"):
        trainer(3, unlucky).run()


def test_a_test_loss_that_is_no_longer_finite_stops_the_run():
    evaluate = lambda state: {"test_loss": np.inf if state["rounds"] else 1.0}
    with pytest.raises(DivergedError, match="round 2: the test loss is inf"):
        trainer(evaluate=evaluate, rounds_per_eval=2).run()
    for always in (np.nan, 1e12):  # From the start, so training did not cause it.
        assert trainer(evaluate=lambda _, loss=always: {"test_loss": loss}).run()["rounds"] == 6


def test_a_dropped_client_is_named_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("simple_fedavg"), "propagate", True)
    trainer(3, Adder(lambda _: {"clients_dropped": 1, "clients": {"valid": [True, False]}})).run()
    assert caplog.text.count("'=b'") == 1
    assert "'a'" not in caplog.text


@pytest.mark.parametrize("stock", [False, True])
def test_trains_resumes_and_exports_a_real_process(tmp_path, stock):
    model_fn = lambda: keras.Sequential([keras.layers.Dense(1, input_shape=[2])])
    loss, spec = (
        keras.losses.MeanSquaredError(),
        (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])),
    )
    x = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
    y = x @ np.float32([[1], [-2]])
    clients = [fed_runtime.batched((x[i::2], y[i::2]), 5) for i in range(2)]
    sgd = tff.learning.optimizers.build_sgdm(0.2)
    if stock:
        process = tff.learning.algorithms.build_weighted_fed_avg(stock_models.linear(spec), sgd)
    else:
        process = simple_fedavg.build_fed_avg(model_fn, loss, spec, client_optimizer=sgd, seed=0)
    metrics_fn = simple_fedavg.regression_metrics
    evaluation = simple_fedavg.build_fed_eval(model_fn, loss, spec, metrics_fn=metrics_fn)
    records, evaluate = [], simple_fedavg.scorer(process, evaluation, clients)
    options = {"evaluate": evaluate, "sinks": [records.append], "checkpoints": tmp_path}

    Trainer(process, clients, 3, **options).run()
    resumed = Trainer(process, clients, 8, **options)
    resumed.start()
    model = simple_fedavg.to_keras_model(model_fn, resumed.join())

    last = records[-1].row
    assert [record.row["round"] for record in records] == list(range(9))
    assert last["test_rmse"] <= last["worst_client_rmse"] < 0.01
    np.testing.assert_allclose(model(x), y, atol=0.02)
    wider = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
    with pytest.raises(UserError, match="shapes"):
        simple_fedavg.to_keras_model(lambda: wider, resumed.state)


class Private(Adder):
    """Its losses are infinite, and its weights are multiplied by `growth` in each round."""

    privacy_unit = "client"

    def __init__(self, growth, updated=True):
        self.growth, self.updated = growth, updated

    def initialize(self):
        return types.SimpleNamespace(global_model_weights=[np.ones(2)])

    def next(self, state, clients):
        state = types.SimpleNamespace(
            global_model_weights=[state.global_model_weights[0] * self.growth]
        )
        metrics = {"train": {"loss": np.inf}, "model_updated": self.updated}
        return types.SimpleNamespace(state=state, metrics=metrics)


def test_a_private_run_is_judged_by_its_weights_alone():
    losses = iter([1.0, np.inf, np.inf, np.nan])
    healthy = trainer(25, Private(1.1), evaluate=lambda _: {"test_loss": next(losses)})
    healthy.run()
    assert healthy.round == 25
    with pytest.raises(DivergedError, match=r"round 7: the largest weight is 1e\+07"):
        trainer(25, Private(10)).run()
    for cohort in ({"a": 1}, {}):  # Who was drawn is secret, and changes nothing.
        with pytest.raises(DivergedError, match="round 10"):
            Trainer(Private(1, updated=False), cohort, 25, progress=False).run()
