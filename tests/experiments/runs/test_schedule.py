"""Cohorts and the network, by flags."""

import numpy as np
import pandas as pd
import pytest
from command_line import config

from experiments.fingerprints import Cache
from experiments.folders import history
from experiments.methods import schedule
from experiments.runs import run
from fed_core.errors import UserError

TABLE = ["--data=t.csv", "--client_column=site", "--model=linear", "--noprogress"]
REUSE = Cache()
SPEEDS = {"a": 0.001, "b": 0.001, "c": 0.001, "d": 0.0001}


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    monkeypatch.setattr(run.report_page, "write", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    sites = np.repeat(list("abcd"), [10, 16, 40, 134])
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 41))).add_prefix("x")
    table.assign(site=sites, y=table["x0"] + 0.5, part=["day", "night"] * 100).to_csv(
        "t.csv", index=False
    )
    pd.Series(SPEEDS, name="uplink_mbps").to_csv("speeds.csv", index_label="site")


def job(*args):
    return run.Run(config(*TABLE, *args), REUSE)


@pytest.mark.parametrize(
    "work", ["--client_epochs_per_round=3", "--client_steps_per_round=5", "--block_column=part"]
)
def test_by_size_goes_by_the_examples_that_clients_train_on(work):
    own = job("--cohort=by_size", "--train_clients_per_round=2", "--batch_size=6", work)
    drawn = schedule.Schedule(own.plan, own.data)
    everyone = schedule.Schedule(own.plan.with_values({"train_clients_per_round": 4}), own.data)
    totals = []
    for number in range(1, 11):
        cohort = drawn.cohort(number)
        totals.append(sum(batches.bounds[-1] for batches in everyone.cohort(number).values()))
        estimate = sum(cohort[id_].bounds[-1] / q for id_, q in cohort.probabilities.items())
        assert len(cohort) == 2 and estimate == pytest.approx(totals[-1])
    assert schedule.total_weight(own.plan, own.data) == pytest.approx(np.mean(totals))


def test_the_clock_follows_the_bytes_of_a_codec_through_empty_cohorts_and_a_resume(tmp_path):
    args = ["--cohort=poisson", "--train_clients_per_round=1", "--client_dropout=0.2"]
    args += ["--client_speeds=speeds.csv", "--downlink_mbps=0.01", "--deadline=1.5"]
    args += ["--compression=qsgd"]
    read = lambda path: pd.read_csv(path, index_col="round")
    summary = job(*args, "--total_rounds=30", "--output_dir=whole").train()
    rounds, clients = read("whole/metrics.csv").loc[1:], read("whole/clients.csv")

    links = 8e-6 * clients["uplink_bytes"] / clients["id"].map(SPEEDS)
    seconds = (links + 8e-6 * clients["downlink_bytes"] / 0.01).mask(clients["absent"], 1.5)
    each = seconds.groupby("round").max().reindex(rounds.index, fill_value=0)
    np.testing.assert_allclose(rounds["simulated_seconds"], each.cumsum())
    assert summary["simulated_seconds"] == pytest.approx(each.sum()) and each.max() == 1.5
    assert summary["clients_absent"] == clients["absent"].sum() and summary["clients_dropped"] == 0
    assert summary["uplink_bytes"] == clients["uplink_bytes"].sum()
    assert clients["absent"][clients["id"] == "d"].all()
    assert clients["uplink_bytes"][~clients["absent"]].nunique() > 1

    empty = each.index[each == 0][0]
    for last in (empty, 30):
        job(*args, f"--total_rounds={last}", "--output_dir=parts").train()
        assert len(history.clients(tmp_path / "parts", last, ["valid"])) == len(clients.loc[:last])
    pd.testing.assert_frame_equal(read("parts/clients.csv"), clients, check_like=True)
    assert list(read("parts/metrics.csv")["simulated_seconds"][1:]) == [
        *rounds["simulated_seconds"]
    ]
    (tmp_path / "speeds.csv").write_text("id,uplink_mbps\na,1\nb,1\nc,1\nd,1\n")
    with pytest.raises(UserError, match="file of --client_speeds has changed"):
        job(*args, "--total_rounds=40", "--output_dir=parts")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--deadline=3", "needs a speed"),
        ("--cohort=by_size --client_weighting=uniform", "Remove one"),
        ("--cohort=poisson --baseline=centralized", "needs a server"),
        ("--client_speeds=speeds.csv --speed_skew=1", "not both"),
        ("--client_speeds=speeds.csv --uplink_mbps=1", "remove --uplink_mbps"),
        ("--client_speeds=absent.csv", "cannot read absent.csv"),
    ],
)
def test_refusals(args, message):
    with pytest.raises(UserError, match=message):
        job(*args.split())
