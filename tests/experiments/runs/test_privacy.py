import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from command_line import config, planned

import fed_runtime
from experiments import compare
from experiments.fingerprints import Cache
from experiments.methods.schedule import Schedule
from experiments.runs import run, runtimes
from fed_core.errors import UserError
from simple_fedavg import PrivacyAccount

DOMAINS = "--domains=x=-2:2,label=0|1"
REUSE = Cache()


def prepared(*args):
    return run.Run(config(*args), REUSE)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    x, path = np.linspace(-2, 2, 400), tmp_path_factory.mktemp("private") / "rows.csv"
    pd.DataFrame({"x": x, "site": np.arange(400) % 40, "label": x > 0}).to_csv(path, index=False)
    return f"--data={path}", "--client_column=site", "--model=linear"


def test_a_run_states_its_epsilon_marks_its_files_and_keeps_its_budget(table, tmp_path, capsys):
    args = *table, DOMAINS, "--dp=client", "--train_clients_per_round=1", "--downlink_bits=8"
    args += (f"--output_dir={tmp_path}",)
    job = prepared(*args, "--epsilon=2", "--total_rounds=20")
    summary, logged = job.train(for_papers=False), pd.read_csv(tmp_path / "metrics.csv")
    noise = job.plan.noise_multiplier
    account = PrivacyAccount.of_clients(1 / 40, 20, noise_multiplier=noise)
    np.testing.assert_allclose(logged["epsilon"], [account.epsilon(n) for n in range(21)], 1e-6)
    assert 1.98 < summary["epsilon"] <= 2 and summary["total_bytes"] > 0
    said = "ε = 2 for each client at δ = 1e-05"
    assert said in capsys.readouterr().err and said in (tmp_path / "report.html").read_text()

    for path in tmp_path.rglob("*"):
        if path.is_file() and path.stat().st_size and path.name != "model.keras":
            assert b"not private" in path.read_bytes().replace(b"\0", b"").lower(), path
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert [n for n in archive.namelist() if "fedlean" in n] == ["fedlean_privacy.json"]
        assert json.loads(archive.read("fedlean_privacy.json"))["epsilon"] == summary["epsilon"]

    with pytest.raises(UserError, match=r"25 rounds would pass --epsilon=2\. .* --epsilon=2\.\d"):
        prepared(*args, "--epsilon=2", "--total_rounds=25")
    with pytest.raises(UserError, match="--epsilon was 2.0 and is now 3.0"):
        prepared(*args, "--epsilon=3", "--total_rounds=20")
    with pytest.raises(UserError, match="has spent an ε of its own"):
        prepared(*args, "--epsilon=2", f"--model={tmp_path}/model.keras")
    with pytest.raises(UserError, match="Add --public_model"):
        prepared(*args, "--epsilon=2", "--model=pretrained.keras")
    longer = prepared(*args, "--epsilon=3", "--total_rounds=25")
    assert longer.plan.noise_multiplier == noise and longer.folder.path == tmp_path
    assert longer.account.epsilon(25) == account.epsilon(25)


def test_the_seed_gives_away_no_coin_that_the_account_takes_to_be_secret(table):
    def twice(dp):
        job = prepared(*table, DOMAINS, f"--dp={dp}", "--noise_multiplier=1", "--batch_size=2")
        return job, [Schedule(job.plan, job.data).cohort(1) for _ in range(2)]

    _, (first, second) = twice("client")
    assert list(first) != list(second)  # Equal with a chance of 2e-7.
    job, (first, second) = twice("example")
    assert list(first) == list(second) == Schedule(job.plan, job.data).ids(1)
    assert [each.rows.tolist() for each in first.values()] != [
        each.rows.tolist() for each in second.values()
    ]
    job.account.check_batches(first)


@pytest.mark.parametrize("dp", ["client", "example"])
def test_what_follows_no_row_is_allowed_and_spends_nothing(table, dp):
    args = *table, DOMAINS, f"--dp={dp}", "--noise_multiplier=1"
    more = "--client_schedule=cosine", "--server_schedule=linear", "--recent_average"
    assert prepared(*args, *more).account.epsilon(100) == prepared(*args).account.epsilon(100)


def test_a_comparison_is_told_to_spend_more_in_its_own_folder(table, tmp_path):
    variant = "--variant=private: --dp=client --epsilon=1 --noise_multiplier=0.5"
    with pytest.raises(UserError, match=f"--output_dir={tmp_path}; or"):
        compare.main([*table, DOMAINS, variant, "--seeds=0", f"--output_dir={tmp_path}"])


def fitted(data):
    raise AssertionError("It must not see the data.")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--dp=example --num_blocks=2", "--num_blocks would choose who trains"),
        ("--dp=example --partition=dirichlet", "assign rows by the labels"),
        ("--dp=example --deadline=1 --uplink_mbps=1", "how many rows it drew"),
        ("--dp=example --cohort=by_size", "Use --cohort=poisson"),
        ("--dp=example --baseline=centralized", "--baseline adds no noise"),
        (f"--dp=example --model={__file__}:fitted", "Remove its parameter data"),
        ("--dp=client --cohort=uniform", "Use --cohort=poisson"),
        ("--dp=client --client_weighting=examples", "Use --client_weighting=uniform"),
        ("--dp=client --expected_clients_per_round=3", "sends norms"),
        (
            "--dp=client --compression=shared_step",
            "--compression=shared_step is right only as a sum",
        ),
        ("--dp=client --compression=topk --error_feedback=ef21", "no single update"),
        ("--dp=client --algorithm=fednova", "--algorithm is outside the account"),
        ("--dp=client --noise_multiplier=0.5", "remove --noise_multiplier"),
        ("", "--epsilon needs --dp"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_outside_the_account_is_refused(table, args, message):
    with pytest.raises(UserError, match=message):
        prepared(*table, DOMAINS, "--epsilon=1", *args.split())


def test_nothing_is_fitted_to_or_chosen_by_a_user_s_rows(table):
    with pytest.raises(UserError, match="Declare them"):
        prepared(*table, "--dp=example", "--epsilon=1", "--nostandardize")
    with pytest.raises(UserError, match="Tune on public data"):
        planned([*table, DOMAINS, "--dp=example", "--epsilon=1", "--grid=clip_norm=1,2"])


@pytest.mark.parametrize(("unit", "label"), [("example", 1e30), ("client", 1e300)])
def test_no_label_decides_whether_there_is_a_model(unit, label, tmp_path):
    # Every client trains on huge values, and is tested on some.
    rows = np.arange(80)
    table = {"site": rows % 4, "x": np.where(rows % 3, 0.5, label)}
    table["label"] = np.where(rows // 4 % 2, label, 1)
    pd.DataFrame(table).to_csv(tmp_path / "rows.csv", index=False)
    args = f"--data={tmp_path}/rows.csv", "--client_column=site", "--domains=x=0:1,label=0:10"
    args += "--model=linear", f"--dp={unit}", "--epsilon=1", "--total_rounds=12"
    summary = prepared(*args, f"--output_dir={tmp_path}/run").train(for_papers=False)
    assert summary["rounds"] == 12 and (tmp_path / "run/model.keras").exists()


def test_a_private_run_uses_tf32_only_if_it_is_asked_to(monkeypatch):
    monkeypatch.setattr(fed_runtime, "set_local_context", lambda _, threads, tf32: tf32)
    private = "--dp=example --epsilon=1"
    for line, expected in [("", True), (private, False), (f"{private} --tf32", True)]:
        assert runtimes.context(config(*line.split())) is expected
