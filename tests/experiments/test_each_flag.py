"""Each flag, set in turn, is refused or changes what a run gives.

By default the flags are set beside FedAvg. FEDLEAN_CONTEXTS=all also sets them beside each of
`CONTEXTS`, which takes some minutes.
"""

import functools
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from command_line import config

from experiments.config import fields
from experiments.config.data_options import DataOptions
from experiments.config.settings import OPTIONS
from experiments.fingerprints import Cache
from experiments.runs import training
from experiments.runs.run import Run
from fed_core.errors import UserError

BASE = "--data=t.csv --client_column=site --model=linear --total_rounds=4 --noprogress"
CONTEXTS = [
    "",
    "--client_steps_per_round=1",
    "--baseline=centralized",
    "--baseline=local_only",
    "--aggregator=median",
    "--aggregator=majority_vote",
    "--aggregator=majority_vote --client_steps_per_round=1",
    "--train_clients_per_round=1",
    "--lean",
]
# Each line's last flag is the one that is tried. Any before it let it act.
TRIALS = """
    --model=mlp
    --loss=keras.losses:categorical_hinge
    --loss=keras.losses:Huber --option=delta=0.1
    --nokeep_split
    --metric=loss
    --positive_class=0
    --class_weights=balanced
    --validation_fraction=0.2 --rounds_per_eval=1 --client_learning_rate=1e-30 --patience=1
    --validation_fraction=0.2 --export=best
    --rounds_per_eval=1
    --train_clients_per_round=4
    --cohort=by_size
    --cohort=poisson
    --client_epochs_per_round=2
    --client_steps_per_round=2
    --batch_size=3
    --random_seed=1
    --algorithm=fednova
    --algorithm=scaffold
    --compression=eden --algorithm=scallion
    --client_optimizer=adam
    --client_optimizer=adamw --weight_decay=5
    --client_optimizer=adamw --keep_client_optimizer
    --server_optimizer=nesterov --server_momentum=0.2
    --client_learning_rate=0.3
    --client_learning_rate=0.1 --client_optimizer=momentum
    --client_learning_rate=0.1 --client_optimizer=momentum --client_momentum=0.2
    --server_optimizer=adam
    --server_learning_rate=0.5
    --server_optimizer=momentum --server_momentum=0.2
    --client_schedule=linear
    --server_schedule=linear
    --client_schedule=linear --schedule_rounds=2
    --warmup_rounds=2
    --client_weighting=uniform
    --proximal_strength=20
    --weight_decay=1
    --clip_norm=0.001
    --aggregator=krum
    --baseline=centralized
    --model=mlp --local_layers=1
    --personalize=finetune
    --personalize=finetune --finetune_epochs=3
    --personalize=ditto --ditto_strength=5
    --expected_clients_per_round=0.8
    --expected_clients_per_round=2 --noimportance_sampling
    --expected_clients_per_round=7 --j_max_iter_greedy_alg=0
    --expected_clients_per_round=7 --noimportance_sampling --j_max_iter_greedy_alg=0
    --compression=eden --bits=3
    --model=mlp --compression=lowrank --tolerance=3
    --compression=uniform --num_levels=4
    --compression=topk --density=0.5
    --model=mlp --compression=powersgd --rank=3
    --model=mlp --compression=uniform --entropy_coding
    --compression=topk --error_feedback=classic
    --compression=chunked_topk --error_feedback=classic --feedback_decay=0.5
    --downlink=relay
    --compression=topk --measure_error
    --downlink=change
    --downlink_bits=4
    --model=mlp --downlink=change --nolast_copy --downlink_tolerance=0.9
    --downlink_codec=float16
    --model=mlp --downlink=change --last_copy --nolast_copy
    --subspace=4
    --recent_average
    --lean
    --byte_budget=3kB
    --client_byte_budget=300
    --num_blocks=2 --rounds_per_block=1
    --num_blocks=2 --replay=gaussian
    --num_blocks=2 --cycle_average
    --uplink_mbps=1
    --downlink_mbps=1
    --examples_per_second=1
    --uplink_mbps=1 --speed_skew=1
    --client_speeds=speeds.csv
    --examples_per_second=1 --deadline=0.5
    --client_dropout=0.5
    --examples_per_second=1 --buffer_size=2
    --examples_per_second=1 --buffer_size=2 --staleness_exponent=0
    --aggregator=median --mixing=nnm
    --aggregator=median --mixing=bucketing --bucket_size=3
    --aggregator=trimmed_mean --tolerated_attackers=0.1
    --attack=sign_flip
    --attack=sign_flip --attackers=0.5
    --attack=sign_flip --attack_strength=7
"""
# These decide no result of a run on a processor, or one that is secret: see test_privacy.py.
ELSEWHERE = {"runtime", "tf32", "dp", "epsilon", "noise_multiplier", "delta", "public_model"}
ELSEWHERE |= {"adapter", "adapter_rank", "max_tokens"}
# What passed with no effect, and is refused now.
REFUSED = [
    "--client_steps_per_round=1 --proximal_strength=1",
    "--batch_size=1000 --proximal_strength=1",
    "--aggregator=majority_vote --clip_norm=1",
    "--aggregator=median --client_weighting=uniform",
    "--baseline=centralized --client_weighting=uniform",
    "--expected_clients_per_round=2 --noimportance_sampling --j_max_iter_greedy_alg=1",
    "--baseline=local_only --train_clients_per_round=2",
    "--train_clients_per_round=12 --cohort=by_size",
    "--client_steps_per_round=1 --client_optimizer=momentum --client_momentum=0.5",
    "--compression=powersgd --error_feedback=classic",
    "--keep_client_optimizer",
    "--downlink=relay --downlink_bits=8",
    "--uplink_mbps=1 --algorithm=scaffold --buffer_size=2",
    "--uplink_mbps=1 --byte_budget=1MB --buffer_size=2",
    "--uplink_mbps=1 --dp=client --epsilon=1 --buffer_size=2",
]
CACHE = Cache()


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=(600, 4)), (12 * rng.random(600) ** 2).astype(int)
    table = pd.DataFrame(x).add_prefix("x").assign(site=site, label=x.sum(1) + site / 6 > 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("flags"))
        patch.setattr(training, "_export", lambda *_: None)
        table.to_csv("t.csv", index=False)
        pd.DataFrame({"id": range(12), "uplink_mbps": 1}).to_csv("speeds.csv", index=False)
        yield


def prepared(line):
    cohort = "" if "local_only" in line else "--train_clients_per_round=9"
    return Run(config(*f"{BASE} {cohort} {line} --output_dir=r".split()), CACHE)


@functools.cache
def result(line):
    """Returns the run's summary and its scores by round, or None if it is refused."""
    try:
        run = prepared(line)
        summary = training.train(run.parts, CACHE)
        log = pd.read_csv("r/metrics.csv").filter(regex="^(?!seconds|.*learning_rate)")
        return str({n: v for n, v in summary.items() if n != "seconds_per_round"}), log
    except UserError:
        return None
    finally:
        shutil.rmtree("r", ignore_errors=True)


def name(flag):
    found = flag.removeprefix("--").partition("=")[0]
    return found if found in OPTIONS else found.removeprefix("no")


def test_every_flag_is_tried():
    tried = {name(flag) for flag in TRIALS.split()} | fields.declared(DataOptions).keys()
    assert {n for n, option in OPTIONS.items() if not option.free} - tried == ELSEWHERE


@pytest.mark.parametrize("context", CONTEXTS if os.environ.get("FEDLEAN_CONTEXTS") else [""])
def test_a_flag_is_refused_or_has_an_effect(context):
    inert, refused, fixed = [], [], set(map(name, context.split()))
    for trial in TRIALS.strip().splitlines():
        *before, flag = trial.split()
        if fixed.isdisjoint(map(name, trial.split())):
            if not (found := result(" ".join([context, *before, flag]))):
                refused.append(flag)
            elif (usual := result(" ".join([context, *before]))) and alike(found, usual):
                inert.append(flag)
    assert inert == []
    assert context or refused == ["--nokeep_split", "--j_max_iter_greedy_alg=0"]


def alike(first, second):
    """Whether two results differ by no more than their rounding."""
    (summary, log), (other_summary, other_log) = first, second
    if log.shape != other_log.shape or summary.count(":") != other_summary.count(":"):
        return False
    close = np.allclose(log, other_log, 1e-6, 0, equal_nan=True)
    return close and ("'metric': 'loss'" in summary) == ("'metric': 'loss'" in other_summary)


@pytest.mark.parametrize("line", REFUSED)
def test_a_flag_that_has_no_effect_is_refused_by_name(line):
    with pytest.raises(UserError, match=f"--{name(line.split()[-1])}"):
        prepared(line)
