import sys

import numpy as np
import pandas as pd
import pytest
from command_line import config

from experiments.config.settings import OPTIONS, flagfile
from experiments.fingerprints import Cache
from experiments.methods.schedule import Schedule
from experiments.runs import run
from fed_core.errors import UserError
from simple_fedavg import ATTACKS, MIXINGS, ROBUST_RULES

REUSE = Cache()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(command):
    return run.Run(
        config(*f"--model=linear --total_rounds=20 --noprogress {command}".split()), REUSE
    )


def test_a_run_learns_under_attack_on_few_bytes_and_marks_its_attackers():
    attacked = job(
        "--aggregator=trimmed_mean --mixing=nnm --attack=sign_flip --attack_strength=100 "
        "--compression=uniform --rounds_per_eval=20"
    )
    assert attacked.train(for_papers=False)["test_accuracy"] > 0.7
    clients = pd.read_csv(attacked.folder.path / "clients.csv")
    marks = clients.groupby("id")["attacker"]
    assert marks.nunique().max() == 1 and marks.first().sum() == 10
    assert clients["uplink_bytes"].max() < 650 / 2 + 64


def test_only_attackers_train_on_flipped_labels():
    def labels(command):
        prepared = job(f"{command} --train_clients_per_round=50")
        schedule = Schedule(prepared.plan, prepared.data)
        cohort = schedule.cohort(1)
        assert cohort.is_plain
        joined = {id_: np.concatenate([y for _, y in batches]) for id_, batches in cohort.items()}
        return joined, schedule.adversary.attackers

    (honest, _), (flipped, attackers) = labels(""), labels("--attack=label_flip --attackers=0.1")
    assert len(attackers.numbers) == 5
    for id_, own in honest.items():
        assert (flipped[id_] == (9 - own if id_ in attackers else own)).all()


def test_defaults_follow_the_cohort_and_the_rule():
    # Of 50 clients 10 attack. Of cohorts of 20, 0.6% hold more than 7, and 0.05% more than 8.
    for cohort, tolerated in [(50, 0.2), (20, 0.4), (3, 0.5)]:
        settings = job(f"--aggregator=krum --train_clients_per_round={cohort}").plan
        assert (settings.tolerated_attackers, settings.server_learning_rate) == (tolerated, 1)
    assert job("--aggregator=majority_vote").plan.server_learning_rate == 0.003


def test_the_tolerance_is_taken_wherever_something_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "own.py").write_text(
        "from keras import Sequential, layers as l\n"
        "model = lambda: Sequential([l.Flatten(), l.BatchNormalization(), l.Dense(10)])"
    )
    for how in ("trimmed_mean", "krum", "median --mixing=nnm", "median --model=own.py:model"):
        assert job(f"--tolerated_attackers=0.1 --aggregator={how}").plan.tolerated_attackers
    assert "tolerated" not in flagfile(job("--aggregator=median").plan)


def test_three_buckets_are_enough():
    assert job("--aggregator=median --mixing=bucketing --num_clients=5").plan.bucket_size == 2


def test_the_help_names_every_row_of_the_tables():
    for flag, table in {"aggregator": ROBUST_RULES, "mixing": MIXINGS, "attack": ATTACKS}.items():
        assert all(name in OPTIONS[flag].help for name in table if name != "none")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--attack=signflip", "--attack must be none, sign_flip"),
        ("--aggregator=krum --mixing=knn", "--mixing must be none, bucketing or nnm"),
        ("--mixing=nnm", "--mixing needs a robust rule"),
        ("--tolerated_attackers=0", "--tolerated_attackers needs a robust rule"),
        *(
            (f"--aggregator={rule} --tolerated_attackers=0.1", f"no effect on --aggregator={rule}")
            for rule in ("median", "geometric_median", "centered_clip", "majority_vote")
        ),
        ("--aggregator=median --mixing=bucketing --tolerated_attackers=0.1", "has no effect"),
        ("--aggregator=krum --bucket_size=3", "needs --mixing=bucketing"),
        ("--aggregator=median --mixing=bucketing --bucket_size=16", "32 fewer than 3 buckets"),
        ("--aggregator=median --mixing=bucketing --num_clients=4", "4 fewer than 3 buckets"),
        ("--attackers=0.2", "--attackers needs --attack"),
        ("--attack=ipm --attackers=20", "must be a share"),
        ("--attack=ipm --attackers=0.001", "of 50 clients is 0 attackers"),
        ("--attack=label_flip --attack_strength=2", "has no strength"),
        ("--attack=ipm --baseline=centralized", "needs a server"),
        (
            "--aggregator=median --expected_clients_per_round=5",
            "--expected_clients_per_round=5.0 leaves most updates out",
        ),
        ("--aggregator=majority_vote --lean", "has its own code.* and --lean compresses"),
    ],
)
def test_wrong_flags_get_one_line_and_nothing_is_written(command, message, tmp_path):
    with pytest.raises(UserError, match=message) as caught:
        job(command)
    assert "\n" not in str(caught.value) and not (tmp_path / "runs").exists()
