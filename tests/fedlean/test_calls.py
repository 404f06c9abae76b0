"""`fedlean.train`, `compare` and `load` give the commands' numbers, from things in memory."""

import functools
import inspect
import json

import numpy as np
import pandas as pd
import pytest

import compression
import fedlean
import simple_fedavg
from experiments import compare, predict, train
from experiments.config.settings import OPTIONS
from experiments.reporting import report_page
from fed_core.imports import keras, tff

X = np.random.default_rng(0).normal(size=(300, 2)).round(3)
FRAME = pd.DataFrame(
    {
        "site": np.array(["007", "=a", "c"] * 100),
        "u": X[:, 0],
        "v": X[:, 1],
        "kind": ["p", "q"] * 150,
    }
).assign(label=(X.sum(1) > 0).astype(int))
TABLE = {"data": FRAME, "client_column": "site", "total_rounds": 3, "progress": False}
FLAGS = ["--data=t.csv", "--client_column=site", "--total_rounds=3", "--noprogress"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report_page, "write", lambda *_, **__: None)
    FRAME.to_csv("t.csv", index=False)


def assert_same(first, second):
    untimed = [each.history.drop(columns="seconds") for each in (first, second)]
    pd.testing.assert_frame_equal(*untimed, check_exact=True)
    pd.testing.assert_frame_equal(first.clients, second.clients, check_exact=True)
    np.testing.assert_equal(first.model.get_weights(), second.model.get_weights())


def of_width(width):
    def model(input_shape, num_outputs):
        layers = keras.layers.Dense(width, "tanh"), keras.layers.Dense(num_outputs)
        return keras.Sequential([keras.Input(input_shape), *layers])

    return model


def test_a_run_equals_the_command_s_and_each_extends_the_other_s_folder(capsys):
    run = fedlean.train(**TABLE, lean=True, server_learning_rate=1)
    assert capsys.readouterr() == ("", "")
    train.main([*FLAGS, "--lean", "--server_learning_rate=1", "--output_dir=command"])
    assert_same(run, fedlean.load("command"))
    assert set(run.clients["id"]) == {"007", "=a", "c"} and len(run.history) == 4
    assert run.summary["total_bytes"] == run.history["total_bytes"].iloc[-1]

    predict.main(["command", "--data=t.csv", "--output=out.csv"])
    rows = FRAME.drop(columns=["label", "site"]).set_axis(FRAME.index[::-1])
    found, written = run.predict(rows), pd.read_csv("out.csv")
    assert list(found.index) == list(rows.index)
    assert list(found["prediction"]) == list(written["prediction"])
    np.testing.assert_array_equal(found["probability_1"], np.float32(written["probability_1"]))

    longer = TABLE | {"total_rounds": 5, "lean": True, "server_learning_rate": 1}
    assert fedlean.train(**longer).folder == run.folder
    assert_same(fedlean.load(run.folder), fedlean.train(**longer, output_dir="command"))


def test_parts_that_are_built_equal_those_that_flags_name():
    speeds = pd.DataFrame({"id": ["007", "=a", "c"], "uplink_mbps": [1, 2, 3]})
    speeds.to_csv("speeds.csv", index=False)
    built = {
        "compression": compression.Eden(2),
        "downlink_codec": functools.partial(compression.Uniform, 16),
        "algorithm": simple_fedavg.FedProx(0.5),
        "client_optimizer": tff.learning.optimizers.build_sgdm(0.1),
        "loss": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "client_speeds": speeds,
    }
    named = {"compression": "eden", "bits": 2, "downlink_codec": "uniform"}
    named |= {"proximal_strength": 0.5, "client_learning_rate": 0.1, "client_speeds": "speeds.csv"}
    run = fedlean.train(**TABLE, model="linear", **built)
    assert_same(run, fedlean.train(**TABLE, model="linear", **named))
    assert fedlean.train(**TABLE, model="linear", **built).folder == run.folder
    with pytest.raises(fedlean.UserError, match="the codec's source has changed"):
        other = built | {"compression": compression.Eden(3)}
        fedlean.train(**TABLE, model="linear", **other, output_dir=run.folder)


def test_a_function_resumes_only_its_own_run_and_a_model_stays_as_it_was():
    arrays = {"data": (X, FRAME["label"].to_numpy()), "total_rounds": 1, "progress": False}
    narrow, wide, again = (fedlean.train(**arrays, model=of_width(n)) for n in (2, 3, 2))
    assert narrow.folder == again.folder != wide.folder

    model = of_width(2)((2,), 2)
    before = model.get_weights()
    run = fedlean.train(**arrays, model=model, client_learning_rate=1e-9)
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_allclose(run.model.get_weights()[0], before[0], atol=1e-6)
    assert run.predict(X[:5]).shape == (5, 3)
    with pytest.raises(fedlean.UserError, match="Give the path of its model.keras"):
        fedlean.train(**arrays, model=run.model)


def test_a_comparison_equals_the_command_s(monkeypatch):
    variants = {"plain": {"grid": {"batch_size": [5, 50]}}, "alone": {"baseline": "local_only"}}
    base = {"model": "linear", "train_clients_per_round": 2, "seeds": [0, 1], "jobs": 1}
    study = fedlean.compare(variants, **TABLE, **base, target=0.1, rounds_per_eval=1)
    own = "--variant=plain: --grid=batch_size=5,50", "--variant=alone: --baseline=local_only"
    more = "--model=linear --train_clients_per_round=2 --seeds=0,1 --jobs=1 --target=0.1"
    compare.main([*FLAGS, *own, *more.split(), "--rounds_per_eval=1", "--output_dir=command"])
    other = fedlean.load("command")
    pd.testing.assert_frame_equal(study.table, other.table, check_exact=True)
    pd.testing.assert_frame_equal(study.curves, other.curves, check_exact=True)
    assert list(study.table.index) == ["plain", "alone"] and study.table["target"]["plain"] == 0.1
    assert len(study.curves) == 2 * 2 * 4
    flags = [
        json.loads((runs[0].folder / "run.json").read_text())["flags"]
        for runs in study.runs.values()
    ]
    assert [each["train_clients_per_round"] for each in flags] == [2, None]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epsilon": 1.0}, "`epsilon` needs `dp='client'` or example"),
        (
            {"algorithm": "scaffold", "expected_clients_per_round": 3},
            "`algorithm='scaffold'` needs .* `expected_clients_per_round=3",
        ),
        ({"total_round": 3}, "no option total_round. Use `total_rounds`"),
        ({"batch_size": 2.5}, "`batch_size` must be a whole number, not 2.5"),
        ({"batch_size": "2"}, "must be a whole number, not '2'"),
        ({"lean": "no"}, "must be true or false"),
        ({"cohort": len}, "`cohort` must be text"),
        ({"data": [1, 2]}, "must be a path, a DataFrame"),
        ({"data": FRAME, "label_column": "w"}, "'w'"),
        (
            {"compression": compression.Drive(), "bits": 2},
            "must be a function with a parameter bits",
        ),
        ({"model": of_width(2), "option": {"a": np.ones(2)}}, "must be a literal"),
        (
            {"client_optimizer": tff.learning.optimizers.build_sgdm(1), "client_learning_rate": 2},
            "has its own rate",
        ),
    ],
)
def test_errors_speak_of_keywords(keywords, message, tmp_path):
    with pytest.raises(fedlean.UserError, match=message) as caught:
        fedlean.train(**keywords)
    assert "--" not in str(caught.value) and not (tmp_path / "runs").exists()


def test_an_editor_sees_every_keyword():
    for function in (fedlean.train, fedlean.compare):
        assert inspect.signature(function).parameters.keys() >= OPTIONS.keys()
        assert all(f"\n    {name}: " in function.__doc__ for name in OPTIONS)
    assert next(iter(inspect.signature(fedlean.compare).parameters)) == "variants"


def test_load_names_a_folder_that_has_nothing(tmp_path):
    with pytest.raises(fedlean.UserError, match="There is no run, comparison or search"):
        fedlean.load(tmp_path)
