"""What `--lean` and the downlink's flags stand for."""

import pytest
from command_line import config

import compression
from experiments import lean
from experiments.config.settings import flagfile
from experiments.fingerprints import Cache
from experiments.methods import downlinks
from experiments.reporting import results
from experiments.runs import run
from fed_core.errors import UserError
from fed_core.imports import keras

REUSE = Cache()
PARTS = lean.Recipe._fields


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def job(line):
    return run.Run(config(*line.split()), REUSE)


def parts(line):
    settings = job(line).plan
    return {name: getattr(settings, name) for name in PARTS}


def test_the_flag_is_the_recipe_and_is_recorded():
    made = job("--lean")
    keras.utils.set_random_seed(0)
    sizes = made.model.model_fn().trainable_weights
    assert parts("--lean") == lean.recipe(sizes, cohort=32, population=50, examples=1438)._asdict()
    assert not made.older_defaults
    recorded = flagfile(made.plan)
    assert parts(recorded) == parts(recorded.replace("--lean", "")) == parts("--lean")


NO_MOMENTUM = {"server_optimizer": "sgd", "server_momentum": 0.9, "server_learning_rate": 1}
NO_TOLERANCE, NO_DOWN = {"tolerance": None}, {"downlink_bits": None, "downlink_tolerance": None}
DRIVE = NO_TOLERANCE | {"compression": "drive", "bits": None}
NARROW = {"subspace": 500, "clip_norm": 8.9, "downlink_bits": 3.3, "downlink_tolerance": None}


@pytest.mark.parametrize(
    ("more", "changed"),
    [
        ("--compression=none", DRIVE | {"compression": "none"}),
        ("--bits=3", NO_TOLERANCE | {"compression": "eden", "bits": 3}),
        ("--bits=2", NO_TOLERANCE | {"compression": "eden"}),
        ("--tolerance=2", {"tolerance": 2}),
        ("--expected_clients_per_round=3", {"tolerance": 0.18}),
        ("--aggregator=median", DRIVE),
        ("--downlink=weights", NO_DOWN | {"downlink": "weights", "last_copy": None}),
        ("--downlink_codec=drive --last_copy", NO_DOWN | {"last_copy": True}),
        ("--downlink_bits=4", {"downlink_bits": 4, "downlink_tolerance": None}),
        ("--downlink_tolerance=0.05", {"downlink_tolerance": 0.05}),
        ("--server_optimizer=sgd", NO_MOMENTUM),
        ("--server_momentum=0.9", {"server_momentum": 0.9}),
        ("--num_blocks=2 --cycle_average", {"recent_average": False}),
        ("--compression=powersgd", DRIVE | {"compression": "powersgd"}),
        ("--subspace=500", DRIVE | NARROW | {"last_copy": True}),
        ("--num_blocks=2 --replay=covariance --byte_budget=1MB", {}),
    ],
)
def test_other_flags_override_its_parts(more, changed):
    assert parts(f"--lean {more}") == parts("--lean") | changed


@pytest.mark.parametrize("unit", ["client", "example"])
def test_the_recipe_is_inside_the_privacy_account(unit):
    found = parts(f"--lean --dp={unit} --noise_multiplier=1")
    assert found["recent_average"] and found["clip_norm"] == 1
    assert (found["tolerance"] is None) == (unit == "client")


def test_a_model_with_few_weights_for_its_rows_gets_a_finer_downlink():
    # Its local layer does not count: a kernel of 64 x 200 and a bias remain.
    assert parts("--lean --local_layers=2")["downlink_tolerance"] == 0.2
    assert parts("--lean --model=linear")["downlink_tolerance"] == round(0.2 * 650 / 1438, 3)


def test_any_codec_serves_the_downlink():
    settings = job("--downlink=change --downlink_codec=eden --downlink_bits=0.5").plan
    expected = compression.ChangeDistributor(compression.Eden(0.5), last_copy=True, seed=0)
    assert downlinks.distributor(settings) == expected
    own = job("--downlink=change --downlink_codec=compression:Eden --downlink_bits=0.5").plan
    assert downlinks.distributor(own) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--downlink_bits=0.5", "unless the downlink sends the change"),
        ("--downlink=change --downlink_bits=9", "downlink_bits"),
        ("--subspace=99 --compression=lowrank", "factors each layer"),
        ("--last_copy", "needs --downlink=change"),
        ("--lean --downlink=weights --last_copy", "needs --downlink=change"),
        ("--downlink_codec=drive --downlink_bits=2", "no budget"),
        ("--downlink_codec=shared_step", "must be one of"),
        ("--lean --baseline=centralized", "needs a server"),
    ],
)
def test_what_cannot_be_honoured_is_refused(line, cause):
    with pytest.raises(UserError, match=cause):
        job(line)


def test_a_report_names_runs_by_the_recipe_and_what_overrides_it():
    manifests = [job(line).folder.manifest for line in ("", "--lean", "--lean --subspace=500")]
    keys = [run["flags"] | results._stood_for(run) | {"output_dir": None} for run in manifests]
    labels = [results._label(key, keys) for key in keys]
    assert labels == ["lean=False", "lean=True", "subspace=500 lean=True"]


def test_clients_that_all_take_part_build_on_their_copies_of_the_model():
    some, everyone = (parts(f"--lean --train_clients_per_round={size}") for size in (32, 50))
    assert not some["last_copy"]
    assert everyone == some | {"last_copy": True, "downlink_tolerance": 0.05}


def test_a_buffer_leaves_the_momentum_to_its_staleness():
    assert parts("--lean")["server_optimizer"] == "momentum"
    assert parts("--lean --buffer_size=8 --examples_per_second=100")["server_optimizer"] == "sgd"
