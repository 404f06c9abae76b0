"""The flags of budgets."""

import pytest
from command_line import config

import fedlean
from experiments.fingerprints import Cache
from experiments.reporting import results
from experiments.runs.run import Run
from fed_core.errors import UserError


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "size"),
    [("5MB", 5e6), ("1.5 GB", 1.5e9), ("500kB", 5e5), ("2KiB", 2048), ("5mb", 5e6), ("3e4", 3e4)],
)
def test_a_size_is_read_as_people_write_it(text, size):
    assert config(f"--byte_budget={text}").byte_budget == size


@pytest.mark.parametrize("text", ["5Mb", "0", "-1MB", "1,5MB", "lots", "1e99", "nan"])
def test_anything_else_is_refused_by_name(text):
    with pytest.raises(UserError, match="--client_byte_budget"):
        config(f"--client_byte_budget={text}")


def test_lean_sizes_itself_to_a_budget_and_the_run_ends_when_it_is_spent(capsys):
    keywords = {"model": "linear", "lean": True, "train_clients_per_round": 4, "byte_budget": 4e4}
    run = fedlean.train(**keywords)
    assert run.summary["budget_spent"] and 0.95 * 4e4 < run.summary["total_bytes"] <= 4e4
    assert run.summary["test_accuracy"] == run.history["test_accuracy"].iloc[-1] > 0.7
    assert results.load([run.folder]).first.at("total_bytes") == run.summary["total_bytes"]
    assert fedlean.train(**keywords | {"byte_budget": "40kB"}).folder == run.folder
    assert "Its budget is spent" in capsys.readouterr().out


def test_a_larger_budget_buys_a_wider_subspace_and_then_all_the_weights():
    cache = Cache()
    plans = [Run(config("--lean", f"--byte_budget={n}MB"), cache).plan for n in (0.3, 3, 300)]
    assert 0 == plans[2].subspace < plans[0].subspace < plans[1].subspace
    assert {plan.total_rounds for plan in plans} == {1000}


def test_a_budget_is_outside_the_account_of_private_clients():
    with pytest.raises(UserError, match="cohorts' sizes, which are secret"):
        config("--dp=client", "--epsilon=1", "--byte_budget=1MB")
