import sys

import pandas as pd
import pytest
from command_line import config, planned

from experiments.config import plugins
from experiments.fingerprints import Cache
from experiments.runs import run
from fed_core.errors import UserError

SOURCE = """
import compression
from fed_core.imports import keras, tf, tff


class Step(tff.learning.optimizers.Optimizer):
    def __init__(self, learning_rate, factor=1.0):
        self.change = lambda gradient: learning_rate * factor * gradient

    def initialize(self, specs):
        return ()

    def next(self, state, weights, gradients):
        return state, tf.nest.map_structure(lambda w, g: w - self.change(g), weights, gradients)


def normalized(learning_rate):
    made = Step(learning_rate)
    made.change = lambda gradient: gradient / tf.norm(gradient)
    return made


def scaled(from_logits, factor):
    usual = keras.losses.sparse_categorical_crossentropy
    return lambda labels, outputs: factor * usual(labels, outputs, from_logits)


def loose(inner):
    return compression.declare_bytes(tff.aggregators.clipping_factory(1e9, inner), uplink=4)


def model(width):
    layers = keras.layers
    return keras.Sequential([layers.Flatten(), layers.Dense(width), layers.Dense(10)])


class OwnLoss(keras.Sequential):
    def __init__(self):
        super().__init__([keras.layers.Flatten(), keras.layers.Dense(10)])

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return tf.reduce_mean(y_pred**2)


class Unweighted(tff.aggregators.WeightedAggregationFactory):
    def create(self, value_type, weight_type):
        mean = tff.aggregators.MeanFactory().create(value_type, weight_type)

        @tff.federated_computation(*mean.next.type_signature.parameter)
        def aggregate(state, value, weight):
            return mean.next(state, value, tff.federated_value(1.0, tff.CLIENTS))

        return tff.templates.AggregationProcess(mean.initialize, aggregate)


unweighted = lambda: compression.declare_bytes(Unweighted())
uncounted = lambda: tff.aggregators.MeanFactory()
of_keras = lambda learning_rate: keras.optimizers.SGD(learning_rate)
on_probabilities = lambda: keras.losses.SparseCategoricalCrossentropy()
flat = lambda: lambda labels, outputs: tf.cast(tf.argmax(outputs, -1), tf.float32)
broken = lambda: 1 / 0
"""
REUSE = Cache()


@pytest.fixture(autouse=True)
def own_module(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SOURCE)


def job(command):
    return run.Run(
        config(*f"--model=linear --total_rounds=2 --noprogress {command}".split()), REUSE
    )


def test_plug_ins_whose_factors_cancel_train_as_fedavg_does(tmp_path, monkeypatch):
    usual = job("--output_dir=usual").train()
    own = job(
        "--output_dir=own --aggregator=own.py:loose "
        "--loss=own.py:scaled --client_optimizer=own.py:Step --server_optimizer=own.py:Step "
        "--option=factor=0.5 --option=loss.factor=2 --server_learning_rate=2"
    ).train()
    assert own["test_loss"] == pytest.approx(usual["test_loss"], rel=1e-5)
    assert own["train_loss"] == pytest.approx(2 * usual["train_loss"], rel=1e-5)
    assert own["uplink_bytes"] == usual["uplink_bytes"] + 2 * 32 * 4
    assert len(pd.read_csv("own/clients.csv").dropna()) == 2 * 32

    again = "--flagfile=own/flags.txt --output_dir=own"
    assert job(again).folder.summary()
    with pytest.raises(UserError, match="--option was .*factor=0.5.* and is now .*factor=3"):
        job(f"{again} --option=factor=3")
    (tmp_path / "own.py").write_text(SOURCE + "# Changed.")
    with pytest.raises(UserError, match="the source of --loss has changed"):
        job(again)


def test_an_option_reaches_a_model_even_when_runs_share_their_work():
    for width in (2, 3):
        model = job(f"--model=own.py:model --option=width={width}").model.model_fn()
        assert model.count_params() == 65 * width + (width + 1) * 10


@pytest.mark.parametrize(
    "command, message",
    [
        ("--aggregator=mode", "must be median, .*, mean or module:function"),
        ("--aggregator=own.py:broken", "own.py:broken cannot be built: ZeroDivisionError"),
        ("--aggregator=own.py:flat", "aggregator must be a tff.aggregators factory"),
        ("--aggregator=own.py:uncounted", "must count its bytes"),
        ("--aggregator=own.py:unweighted", "must leave out the clients whose weight is 0"),
        (
            "--aggregator=own.py:unweighted --compression=drive",
            "must be a function with a parameter inner",
        ),
        ("--aggregator=own.py:loose --compression=topk --error_feedback=ef21", "keeps a state"),
        ("--aggregator=own.py:loose --baseline=centralized", "needs a server"),
        ("--client_optimizer=own.py:of_keras", "must be a tff.learning.optimizers.Optimizer"),
        ("--client_optimizer=own.py:flat", "must be a function with a parameter learning_rate"),
        ("--server_optimizer=own.py:normalized", "even when the gradient is zero"),
        ("--server_optimizer=own.py:Step --option=factor=-1", "must step against the gradient"),
        ("--server_optimizer=own.py:Step --option=factor=x", "must work in a graph"),
        ("--server_optimizer=own.py:Step --option=facter=2", "has learning_rate, factor"),
        ("--server_optimizer=own.py:Step --option=learning_rate=2", "by the run; remove it"),
        ("--loss=own.py:scaled", "missing a required argument: 'factor'. Give it as --option"),
        ("--loss=own.py:on_probabilities", "must have from_logits=True"),
        ("--loss=own.py:flat", "must have a gradient"),
        ("--loss=keras.losses:huber --option=delta=2", "must return a loss, not be one"),
        ("--loss=hinge", "must be module:function"),
        ("--loss=own.py:scaled --option=factor=1 --model=own.py:OwnLoss", "would be ignored"),
        ("--option=factor=2", "--option needs a function of your own"),
        ("--loss=own.py:scaled --option=factor", "needs a name and a value"),
    ],
)
def test_a_wrong_plug_in_gets_one_line_and_nothing_is_written(command, message, tmp_path):
    with pytest.raises(UserError, match=message) as caught:
        job(command)
    assert "\n" not in str(caught.value) and not (tmp_path / "runs").exists()


def test_values_of_options():
    given = ["a=3", "b=1e-3", "c=False", "d=none", "e=(1, 2)", "f=relu", "g=x=y", "a=-inf"]
    expected = [-float("inf"), 0.001, False, None, (1, 2), "relu", "x=y"]
    assert list(plugins.option_values(plugins.canonical_options(given)).values()) == expected


def test_a_grid_varies_each_option_and_a_variant_s_own_value_replaces_it():
    base = "--loss=own.py:scaled --seeds=0 --option=c=0 --grid=option=a=1,2 --grid=option=b=3,b=4"
    entries = planned([*base.split(), "--variant=all:", "--variant=one: --option=a=9"])
    found = [" ".join(entry.config.option) for entry in entries]
    assert found == [f"a={a} b={b} c=0" for a in (1, 2, 9) for b in (3, 4)]
