"""What a series of runs shares is keyed by what it was built from."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import config

import fed_runtime
import simple_fedavg
from experiments import compare
from experiments.fingerprints import Cache, fingerprint
from experiments.reporting import report_page
from experiments.runs import training
from experiments.runs.run import Run

SCALE = 2


@pytest.fixture(autouse=True)
def no_report(monkeypatch, tmp_path):
    monkeypatch.setattr(report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)


def test_a_comparison_s_cached_runs_equal_uncached_ones():
    """Each seed trains on other products, and so its model has other shapes and gains."""
    rng = np.random.default_rng(0)
    table = {"site": np.arange(1200) % 3, "x": rng.normal(size=1200)}
    table |= {"product": [f"p{n}" for n in rng.integers(450, size=1200)]}
    table |= {"colour": rng.choice(list("abcdefg"), 1200), "label": table["x"] > 0}
    pd.DataFrame(table).to_csv("t.csv", index=False)
    base = "--data=t.csv --client_column=site --total_rounds=2 --noprogress --batch_size=100"
    grid = "--grid=client_learning_rate=0.01,0.1"
    compare.main([*base.split(), grid, "--threads=1", "--output_dir=c"])
    sizes = set()
    for cached in sorted(Path("c/base").glob("client_learning_rate=0.1/seed_*")):
        alone = Run(config(f"--flagfile={cached}/flags.txt", "--output_dir=alone"))
        with fed_runtime.set_local_context(threads=1):  # As many shards, so that sums round alike.
            alone.train()
        sizes.add(alone.model.model_fn().count_params())
        logs = (
            pd.read_csv(f"{each}/metrics.csv").drop(columns="seconds") for each in (cached, "alone")
        )
        pd.testing.assert_frame_equal(*logs, check_exact=True)
        shutil.rmtree("alone")
    assert len(sizes) == 3


@pytest.mark.parametrize(
    ("flags", "varied", "builds"),
    [
        ("--compression=drive --class_weights=balanced", "--batch_size", 1),
        ("--server_optimizer=adam", "--server_learning_rate", 1),
        ("--replay=covariance", "--num_blocks", 2),
        ("--algorithm=scaffold", "--num_clients", 2),
        ("--dp=example --noise_multiplier=1", "--batch_size", 2),
    ],
)
def test_runs_share_a_process_unless_it_is_built_for_what_differs(
    flags, varied, builds, monkeypatch
):
    built, cache = [], Cache()
    monkeypatch.setattr(simple_fedavg, "build_fed_avg", lambda *_, **__: built.append(1))
    for value in (2, 3):
        run = Run(config("--model=linear", *flags.split(), f"{varied}={value}"), cache)
        training.build_process(run.parts, cache)
    assert len(built) == builds


def test_a_function_s_fingerprint_follows_its_code_its_closure_and_its_globals(monkeypatch):
    def adding(amount):
        return lambda x: x * SCALE + amount

    first = fingerprint(adding(np.ones(2)))
    assert first == fingerprint(adding(np.ones(2))) != fingerprint(adding(np.ones(3)))
    assert fingerprint(lambda x: x + 1) != fingerprint(lambda x: x + 2)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert first != fingerprint(adding(np.ones(2)))
