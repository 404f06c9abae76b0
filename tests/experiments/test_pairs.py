"""Any two features are refused in one line, or train, resume exactly and export what was scored.

A seeded sample of the pairs runs by default. FEDLEAN_PAIRS=all runs every pair, which takes hours,
and a number runs a larger sample.
"""

import itertools
import json
import os
import random

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from command_line import config

import simple_fedavg
from experiments import predict
from experiments.fingerprints import Cache
from experiments.reporting import report_page, results
from experiments.runs import run
from fed_core.errors import UserError

SAMPLE, ROUNDS, STOPPED_AFTER = 8, 4, 2
TABLE = "--data=table.csv --test_data=table_test.csv --client_column=site"
DECLARED = "--domains=*=-3:3,label=0|1"
FEATURES = {
    "regression": "--data=amounts.csv --test_data=amounts_test.csv --client_column=site",
    "words": "--data=words.csv --test_data=words_test.csv --client_column=site",
    "images": "--data=images.npz --test_data=images_test.npz",
    "tokens": "--data=tokens.npz --test_data=tokens_test.npz",
    "pictures": "--data=pictures --test_data=pictures_test --image_memory=0",
    "linear": "--model=linear",
    "batch_norm": "--model=own.py:normalized",
    "domains": DECLARED,
    "groups": "--group_column=ward --validation_fraction=0.2",
    "weights": "--weight_column=ward",
    "iid": "--partition=iid --num_clients=5",
    "class_weights": "--class_weights=balanced",
    "best": "--export=best --validation_fraction=0.2",
    "patience": "--patience=1 --validation_fraction=0.2",
    "by_size": "--cohort=by_size --train_clients_per_round=3",
    "poisson": "--cohort=poisson --train_clients_per_round=3",
    "steps": "--client_steps_per_round=2",
    "scaffold": "--algorithm=scaffold",
    "fednova": "--algorithm=fednova",
    "fedprox": "--proximal_strength=0.1",
    "client_adam": "--client_optimizer=adam",
    "server_adam": "--server_optimizer=adam",
    "schedules": "--client_schedule=cosine --server_schedule=linear",
    "clip": "--clip_norm=0.1",
    "centralized": "--baseline=centralized",
    "local_only": "--baseline=local_only",
    "local_layers": "--local_layers=1",
    "finetune": "--personalize=finetune",
    "ditto": "--personalize=ditto",
    "sampling": "--expected_clients_per_round=2",
    "eden": "--compression=eden --bits=2",
    "shared_step": "--compression=shared_step",
    "powersgd": "--compression=powersgd",
    "feedback": "--compression=topk --error_feedback=classic",
    "ef21": "--compression=scaled_sign --error_feedback=ef21",
    "downlink_bits": "--downlink_bits=8",
    "change": "--downlink=change",
    "float16_copies": "--downlink=change --downlink_codec=float16 --last_copy",
    "subspace": "--subspace=20",
    "recent_average": "--recent_average",
    "lean": "--lean",
    "budgets": "--byte_budget=1GB --client_byte_budget=1GB",
    "median": "--aggregator=median",
    "krum": "--aggregator=krum --mixing=nnm",
    "majority_vote": "--aggregator=majority_vote",
    "attack": "--attack=sign_flip",
    "gaussian_replay": "--num_blocks=2 --replay=gaussian",
    "covariance_replay": "--num_blocks=2 --replay=covariance",
    "cycle_average": "--num_blocks=2 --cycle_average",
    "deadline": "--examples_per_second=10 --speed_skew=1 --deadline=3",
    "dropout": "--client_dropout=0.3",
    "private_clients": f"--dp=client --noise_multiplier=1 {DECLARED}",
    "private_examples": f"--dp=example --noise_multiplier=1 {DECLARED}",
}
OWN_MODEL = """
import keras

def normalized(input_shape, num_outputs):
    layers = keras.layers
    hidden = [layers.Flatten(), layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.1)]
    return keras.Sequential([keras.Input(input_shape), *hidden, layers.Dense(num_outputs)])
"""


def are_compatible(names):
    """Whether these features give no flag two values."""
    given = {flag for name in names for flag in FEATURES[name].split()}
    return len(given) == len({flag.partition("=")[0] for flag in given})


def chosen_pairs():
    pairs = list(filter(are_compatible, itertools.combinations(FEATURES, 2)))
    random.Random(0).shuffle(pairs)
    count = os.environ.get("FEDLEAN_PAIRS", SAMPLE)
    return pairs if count == "all" else pairs[: int(count)]


def write_sources(folder):
    """Writes each source and its test set. Returns the test labels, by the test set's name."""
    rng, labels = np.random.default_rng(0), {}
    (folder / "own.py").write_text(OWN_MODEL)
    for suffix, count in (("", 600), ("_test", 40)):
        x, site = rng.normal(size=(count, 2)), rng.integers(6, size=count)
        y, ward = (x.sum(1) > 0).astype(int), rng.integers(1, 30, count) + 30 * bool(suffix)
        table = pd.DataFrame({"site": site, "a": x[:, 0], "b": x[:, 1], "ward": ward, "label": y})
        words = {
            "item": [f"p{number}" for number in rng.integers(330, size=count)],
            "note": [f"row {row}{suffix} is {'ab'[label]}" for row, label in enumerate(y)],
        }
        tables = {"table": table[:120], "words": table.assign(**words)}
        tables["amounts"] = table[:120].assign(label=50 + 9 * table.a)
        for name, rows in tables.items():
            rows.to_csv(folder / f"{name}{suffix}.csv", index=False)
            labels[f"{name}{suffix}.csv"] = rows.label.to_numpy()
        y, others = y[:120], {"client": site[:120], "ward": ward[:120]}
        pixels = rng.integers(100, size=(len(y), 4, 4)) + 50 * y[:, None, None]
        np.savez(folder / f"images{suffix}.npz", x=pixels.astype(np.uint8), y=y, **others)
        np.savez(folder / f"tokens{suffix}.npz", input_ids=pixels[:, 0] // 10, y=y, **others)
        labels |= {f"{name}{suffix}.npz": y for name in ("images", "tokens")}
        for row, (picture, label) in enumerate(zip(pixels, y)):
            path = folder / f"pictures{suffix}/{site[row]}/{label}/{row:03}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(np.uint16(6 * picture)).save(path)
        paths = sorted(folder.glob(f"pictures{suffix}/*/*/*"))
        labels[f"pictures{suffix}"] = np.array([int(path.parent.name) for path in paths])
    return labels


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(report_page, "write", lambda *_, **__: None)
        yield write_sources(folder)


def train(line, folder, reuse):
    job = run.Run(config(*line.split(), f"--output_dir={folder}"), reuse)
    return job.plan, job.train()


def train_until_interrupted(*args):
    run_round = simple_fedavg.Trainer._round

    def interrupted(trainer, number, *more):
        if number > STOPPED_AFTER:
            raise KeyboardInterrupt
        return run_round(trainer, number, *more)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(simple_fedavg.Trainer, "_round", interrupted)
        train(*args)


def check_export(folder, settings, summary, labels):
    predict.main([str(folder), f"--data={settings.test_data}", f"--output={folder}.csv"])
    found, y = pd.read_csv(f"{folder}.csv"), labels[settings.test_data]
    if "test_rmse" in summary:
        error = np.sqrt(np.mean((found.prediction - y) ** 2))
        assert error == pytest.approx(summary["test_rmse"], rel=1e-3)
    else:
        chances = np.where(y, found.probability_1, found.probability_0)
        assert -np.log(chances).mean() == pytest.approx(summary["test_loss"], rel=1e-3, abs=1e-5)


def check(names, labels, folder):
    """Checks the run with these features. Returns the refusal, if there is one."""
    line = " ".join(FEATURES[name] for name in names)
    line = " ".join(dict.fromkeys((line if "--data=" in line else f"{TABLE} {line}").split()))
    line += f" --total_rounds={ROUNDS} --rounds_per_eval=2 --noprogress"
    whole, resumed, reuse = folder / "whole", folder / "resumed", Cache()
    try:
        settings, summary = train(line, whole, reuse)
    except UserError as error:
        assert "\n" not in str(error) and not (whole / "metrics.csv").exists(), error
        return str(error)

    train_until_interrupted(line, resumed, reuse)
    again = train(line, resumed, reuse)[1]
    assert again["rounds"] == summary["rounds"] == ROUNDS
    if settings.dp == "none":  # No seed repeats a private run.
        for name in ("metrics.csv", "clients.csv"):
            tables = [pd.read_csv(each / name) for each in (whole, resumed)]
            pd.testing.assert_frame_equal(
                *(table.drop(columns="seconds", errors="ignore") for table in tables),
                check_exact=True,
            )
        untimed = [json.dumps(each | {"seconds_per_round": 0}) for each in (summary, again)]
        assert untimed[0] == untimed[1]
    assert results.load([resumed]).first.summary["rounds"] == ROUNDS
    if settings.baseline != "local_only":  # It has no one model.
        check_export(resumed, settings, again, labels)
    return None


@pytest.mark.parametrize("pair", chosen_pairs(), ids="+".join)
def test_a_pair_is_refused_or_trains_resumes_and_exports(pair, sources, tmp_path):
    check(pair, sources, tmp_path)
