"""Whole runs on tiny pretrained models, and one on a real one."""

import json
import os

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import safetensors.numpy
import tiny_bases

import fedlean
from experiments.models import export
from experiments.pretrained import hub
from fed_core.errors import UserError

QUICK = {"total_rounds": 12, "rounds_per_eval": 12, "progress": False}


@pytest.fixture(scope="module")
def text(reviews, bert):
    data = {"data": reviews[:300], "test_data": reviews[300:], "client_column": "client"}
    return QUICK | data | {"model": bert, "group_column": "none", "server_learning_rate": 0.03}


@pytest.fixture(scope="module")
def lora(text):
    return fedlean.train(**text)


def manifest(run):
    return json.loads((run.folder / "run.json").read_text())


def test_lora_learns_and_sends_only_its_factors_and_the_head(lora, bert):
    assert lora.summary["test_accuracy"] > 0.9
    numbers = tiny_bases.BLOCKS * 2 * (2 * 16 * 8) + (16 * 2 + 2)  # Query and value, at rank 8.
    assert lora.summary["downlink_bytes"] == 12 * 6 * 4 * numbers
    files = sum(each.stat().st_size for each in os.scandir(bert))
    assert lora.summary["setup_bytes"] == 6 * (files + len("good bad "))


def test_predictions_from_raw_text_have_the_run_s_score(lora, reviews):
    found = lora.predict(reviews[300:].drop(columns="label"))
    right = found["prediction"] == reviews["label"][300:]
    chances = np.where(right, *np.sort(found.filter(like="probability"), 1).T[::-1])
    assert right.mean() == pytest.approx(lora.summary["test_accuracy"])
    step = float(np.finfo(np.float32).eps)  # A chance near 1 cannot tell a smaller loss.
    assert -np.log(chances).mean() == pytest.approx(lora.summary["test_loss"], rel=1e-3, abs=step)
    alone = lora.predict(np.array(reviews["text"][300:301], str))  # With no padding.
    assert alone["probability_bad"][0] == pytest.approx(found["probability_bad"][300], abs=1e-5)


def test_pictures_and_a_budget_below_the_base_are_refused_by_their_cause(text, lora, tmp_path):
    PIL.Image.new("L", (4, 4)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="has pictures; the model takes a table with text"):
        lora.predict(tmp_path)
    with pytest.raises(UserError, match="set-up alone takes"):
        fedlean.train(**text, adapter="head", byte_budget="50kB")


def test_the_adapter_s_file_has_the_change_of_each_matrix_as_peft_applies_it(lora, bert):
    saved = safetensors.numpy.load_file(lora.folder / "adapter/adapter_model.safetensors")
    config = json.loads((lora.folder / "adapter/adapter_config.json").read_text())
    name = "encoder.layer.1.attention.self.value"
    a, b = (saved[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    before = safetensors.numpy.load_file(f"{bert}/model.safetensors")[f"{name}.weight"]
    [after] = [w for w in lora.model.weights if "layer_1" in w.path and "value/kernel" in w.path]
    assert name in config["target_modules"] and np.abs(b @ a).max() > 1e-3
    merged = before + config["lora_alpha"] / config["r"] * b @ a
    np.testing.assert_allclose(after.numpy().reshape(16, 16).T, merged, atol=1e-6)


def test_a_run_resumes_on_its_own_base_and_on_no_other(text, lora, tmp_path):
    own = text | {"model": tiny_bases.bert(tmp_path / "base"), "output_dir": tmp_path / "run"}
    fedlean.train(**own | {"total_rounds": 3})
    run = fedlean.train(**own)
    assert run.summary["test_loss"] == lora.summary["test_loss"]
    assert len(manifest(run)["base"]["sha256"]) == 64
    tiny_bases.bert(tmp_path / "base", seed=1)
    with pytest.raises(UserError, match="model's file has changed"):
        fedlean.train(**own | {"total_rounds": 13})


def test_xla_needs_no_fallback_and_agrees(text, lora):
    run = fedlean.train(**text, devices="XLA_CPU:0", output_dir="xla")
    assert "XLA" in run.summary["runtime"] and "On the CPU" not in run.summary["runtime"]
    assert run.summary["test_loss"] == pytest.approx(lora.summary["test_loss"], rel=0.02)


def test_lean_trains_cores_on_far_fewer_bytes(text, lora):
    run = fedlean.train(**text, lean=True, adapter_rank=4, expected_clients_per_round=4)
    assert manifest(run)["flags"]["adapter"] == "core" and run.summary["test_accuracy"] > 0.85
    assert 8 * run.summary["uplink_bytes"] < lora.summary["uplink_bytes"]


def test_a_private_run_needs_a_domain_for_its_label_alone(text):
    private = text | {"dp": "example", "noise_multiplier": 0.3, "adapter_rank": 2}
    with pytest.raises(UserError, match="--public_model|public_model"):
        fedlean.train(**private, domains="label=bad|good")
    run = fedlean.train(**private, domains="label=bad|good", public_model=True)
    assert run.summary["epsilon"] > 0 and run.summary["test_accuracy"] > 0.7


def test_all_the_weights_train_for_a_regression(text):
    stars = lambda rows: rows.assign(label=(rows["label"] == "good") * 4 + 1.0)
    data = {name: stars(text[name]) for name in ("data", "test_data")}
    run = fedlean.train(**text | data, task="regression", adapter="none")
    errors = run.predict(data["test_data"])["prediction"] - data["test_data"]["label"]
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(run.summary["test_rmse"], rel=1e-3)
    assert run.summary["test_rmse"] < 1.2  # The mean has 2.


def test_a_causal_model_learns_to_continue_text(tmp_path):
    rows = pd.DataFrame({"client": list("ab") * 60, "label": "the food was very good and"})
    model = tiny_bases.gpt2(tmp_path / "gpt2")
    run = fedlean.train(
        **QUICK, data=rows, client_column="client", model=model, server_learning_rate=0.05
    )
    first, last = run.history["test_loss"].dropna()
    assert last < 0.75 * first
    tokens = export.model_inputs(run.model, ["the food was"])
    assert tokens.numpy().tolist() == [[5, 6, 7]] and run.model(tokens).shape == (1, 3, 11)


def test_pictures_are_cropped_to_their_middle_in_training_and_in_predictions(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(80):
        pixels = rng.integers(256, size=(20, 60, 3), dtype=np.uint8)
        pixels[:, 20:40, index % 2] //= 4
        folder = tmp_path / ("train" if index < 60 else "test") / "ab"[index % 2]
        folder.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(folder / f"{index}.png")
    data = {"data": tmp_path / "train", "test_data": tmp_path / "test", "num_clients": 3}
    run = fedlean.train(**QUICK, **data, model=tiny_bases.dinov2(tmp_path / "dino"), adapter="head")
    found = run.predict(tmp_path / "test")
    chances = [*found["probability_a"][:10], *found["probability_b"][10:]]
    assert run.summary["test_accuracy"] == 1 and run.model.input.shape == (None, 10, 10, 3)
    assert -np.log(chances).mean() == pytest.approx(run.summary["test_loss"], rel=1e-3)


def test_a_search_can_leave_out_the_base(text):
    fixed = {"compression": "drive", "downlink_bits": 2, "last_copy": False, "adapter": "head"}
    search = {"minutes": 0.001, "seeds": [4], "jobs": 1, "within": 20, "cost": "training"}
    work = {"train_clients_per_round": 3, "client_steps_per_round": 2, "client_learning_rate": 0.01}
    summary = fedlean.frontier(**text | fixed | work | search).summary
    assert summary["saving"] == summary["conventional_training_bytes"] / summary["training_bytes"]
    assert summary["total_bytes"] > 10 * summary["training_bytes"]


def test_the_real_minilm_knows_words_that_it_was_not_tuned_on():
    name = "hf://sentence-transformers/all-MiniLM-L6-v2"
    try:
        hub.find(name)
    except UserError as error:
        pytest.xfail(str(error))
    words = {"fruit": "apple pear plum mango peach", "vehicle": "bus car truck van tram"}
    rows = [(f"I saw a {word}", kind) for kind in words for word in words[kind].split()]
    seen = pd.DataFrame(rows, columns=["text", "label"])
    unseen = pd.DataFrame({"text": ["A ripe banana", "The taxi"], "label": list(words)})
    own = {"num_clients": 2, "partition": "iid", "total_rounds": 3, "progress": False}
    run = fedlean.train(data=seen, test_data=unseen, model=name, **own)
    assert run.summary["test_accuracy"] == 1 and len(manifest(run)["base"]["revision"]) == 40
    assert run.summary["downlink_bytes"] == 3 * 2 * 4 * 74_498  # PEFT's count, with the head.
    assert max(each.stat().st_size for each in run.folder.glob("checkpoints/*")) < 2e6
