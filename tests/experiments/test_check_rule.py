"""A user's client rule: its contract, and its bytes."""

import re
from pathlib import Path

import numpy as np
import pytest

import fed_runtime
import simple_fedavg
from experiments.config.plugins import Plugin
from experiments.contracts import check_rule
from experiments.methods import user_parts
from fed_core import weights
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from simple_fedavg import ClientRule, Outcome


def rule(**methods):
    return type("Mine", (ClientRule,), {k: staticmethod(v) for k, v in methods.items()})()


def finishing(outcome, **methods):
    return rule(finish=lambda result, message, state: outcome(result), **methods)


@pytest.mark.parametrize("ours", [ClientRule(), simple_fedavg.FedNova(), simple_fedavg.Scaffold(3)])
def test_our_rules_keep_the_contract(ours):
    check_rule(ours)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (ClientRule, "an instance of simple_fedavg.ClientRule"),
        (rule(client_specs=lambda _: tf.TensorSpec([None])), "TensorSpecs of known shape"),
        (rule(message=lambda _: 0.5), "message must be float tensors"),
        (rule(correction=lambda *_: tf.zeros([])), "correction must be"),
        (finishing(lambda r: r.update), "must return a simple_fedavg.Outcome"),
        (finishing(lambda r: r.weight.numpy()), "finish must work in a graph"),
        (finishing(lambda r: Outcome(list(r.update))), "update must be like the weights"),
        (finishing(lambda r: Outcome(r.update, r.step_sum)), "set uses_step_sum"),
        (finishing(lambda r: Outcome(weights.scale(r.update, r.step_sum))), "set uses_step_sum"),
        (finishing(lambda r: Outcome(r.update, r.update[1][r.update[1] > 1])), "of fixed shape"),
        (finishing(lambda r: Outcome(r.update, r.weight / 0)), "finite values"),
        (
            finishing(lambda r: Outcome(r.update), client_specs=lambda trainable: trainable),
            "a state like client_specs",
        ),
        (rule(receive=lambda *_: "text"), "receive returns must be float tensors"),
        (rule(combine=lambda state, update, *_: (state, update)), "a gradient like the weights"),
        (rule(combine=lambda _, update, *__: (update, update)), "a state like server_specs"),
    ],
)
def test_a_wrong_rule_gets_one_line_that_names_what_it_broke(wrong, message):
    with pytest.raises(AssertionError, match=message) as caught:
        check_rule(wrong)
    assert "\n" not in str(caught.value)


def test_the_binaries_name_the_plug_in():
    with pytest.raises(UserError, match="^--algorithm=fractions:Fraction: An algorithm must be"):
        user_parts.rule(Plugin("algorithm", "fractions:Fraction"), {"num_clients": 2, "seed": 0})


def test_the_scaffold_of_the_docs_is_short_finds_the_optimum_and_pays_for_its_variates():
    page = (Path(__file__).parents[2] / "docs" / "plugins.md").read_text()
    source, names = re.search(r"file=mine.py\n(.*?)```", page, re.S)[1], {}
    assert len(re.search(r"class Scaffold.*?\n\n\n", source, re.S)[0].splitlines()) <= 30
    exec(source, names)
    process = simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.layers.Dense(1, use_bias=False)]),
        "mse",
        (tf.TensorSpec([None, 1]),) * 2,
        algorithm=names["Scaffold"](2),
        client_optimizer=tff.learning.optimizers.build_sgdm(0.05),
        seed=0,
    )
    # The losses a(w - b)²/2, with a = (1, 4) and b = (0, 1), have their least mean at 0.8.
    rows = [([[0.5**0.5]], [[0.0]]), ([[2**0.5]], [[2**0.5]])]
    clients = [fed_runtime.batched(tuple(map(np.float32, each)), 1, steps=10) for each in rows]
    records = []
    state = simple_fedavg.Trainer(
        process, clients, 30, sinks=[records.append], progress=False
    ).run()
    assert state.global_model_weights.trainable[0].item() == pytest.approx(0.8, abs=3e-5)
    assert records[1].metrics["uplink_bytes"] == 2 * (4 + 4 + 4)  # Update, weight and report.
    assert records[1].metrics["downlink_bytes"] == 2 * (4 + 4)
