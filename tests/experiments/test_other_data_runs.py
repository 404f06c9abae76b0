"""Runs on pictures and on windows, and the models that are exported for other data."""

import json
import threading

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import sklearn.metrics

import fed_data
import fed_runtime
import simple_fedavg
from experiments import models, predict, train
from experiments.folders import judging
from experiments.reporting import report_page
from experiments.runs import large_data, predictions, scoring
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff
from fed_data.tables.new_rows import NewRows
from simple_fedavg.clients import personal

RNG = np.random.default_rng(0)
X = RNG.normal(5, 3, (40, 3))


def test_a_run_on_lazy_pictures_is_reproduced_by_its_predictions(tmp_path, monkeypatch):
    for i, pixels in enumerate(RNG.integers(128, size=(60, 5, 7, 3), dtype=np.uint8)):
        folder = tmp_path / "data" / ("train" if i < 40 else "test") / "abc"[i % 3] / str(i % 2)
        folder.mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels + np.uint8(i % 2 * 100)).save(folder / f"{i}.png")
    monkeypatch.setattr(report_page, "write", lambda *_, **__: None)
    monkeypatch.setattr(fed_data.lazy_images, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(personal, "_GROUP_BYTES", 2000)  # So that scores join several groups.
    monkeypatch.chdir(tmp_path)
    flags = "--data=data --output_dir=run --model=linear --image_size=4 --image_memory=0"
    with monkeypatch.context() as patch, pytest.raises(UserError, match="A round's images need"):
        patch.setattr(large_data, "_COPIES", 10**12)
        train.main(flags.split())
    train.main([*flags.split(), "--total_rounds=3"])
    predict.main(["run", "--data=data/test", "--output=out.csv"])
    summary, out = json.loads((tmp_path / "run/summary.json").read_text()), pd.read_csv("out.csv")
    truth = out.file.str[2].astype(int)
    loss = sklearn.metrics.log_loss(truth, out.probability_1)
    assert (len(out), loss) == (20, pytest.approx(summary["test_loss"], 1e-5))
    assert np.mean(out.prediction == truth) == summary["test_accuracy"]
    assert pd.read_csv("run/client_test.csv").examples.tolist() == [6, 7, 7]


@pytest.mark.parametrize("dp", ["client", "example"])
@pytest.mark.parametrize("flag", ["--window=3", "--weight_column=w", "--task=reconstruction"])
def test_a_private_run_refuses_what_is_outside_its_account(dp, flag):
    with pytest.raises(UserError, match=f"With --dp={dp}, {flag.partition('=')[0]}"):
        train.main(["--data=a.csv", f"--dp={dp}", "--epsilon=1", flag])


def untrained(data, name="linear"):
    choice = models.choose(name, data)
    model = choice.model_fn()
    return choice, model, models.exportable(model, data)


def scores(data, choice, outputs):
    found = scoring.metrics_fn(data, choice, None)()
    for metric in found:
        metric.update_state(tf.constant(data.test[1]), tf.constant(outputs))
    return {metric.name: metric.result().numpy() for metric in found}


def predicted(exported, x):
    return predictions.predict(exported, NewRows(x, pd.DataFrame(index=range(len(x))), [], {}))


def test_several_targets_are_scored_and_predicted_in_raw_units():
    y = X[:, :2] * [1, 100]
    data = fed_data.load((X, y), test=(X, y, np.zeros(40)), partition="iid", num_clients=1)
    choice, model, exported = untrained(data)
    out, found = predicted(exported, X), scores(data, choice, model(data.test[0]))
    out = np.stack([out["prediction_0"], out["prediction_1"]], 1)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean((out - y) ** 2)), 1e-5)
    assert found["mae"] == pytest.approx(np.abs(out - y).mean(), 1e-5)
    assert found["r2"] == pytest.approx(sklearn.metrics.r2_score(y, out), 1e-5)
    assert judging.chances(data)["rmse"] == pytest.approx(np.sqrt(y.var(0).mean()), 1e-5)


def test_several_labels_are_pooled_and_a_constant_scores_the_chance():
    y = X > [2, 5, 8]
    data = fed_data.load((X, y), test=(X, y), num_clients=1)
    choice, model, exported = untrained(data)
    out = predicted(exported, X)["prediction"]
    held = [[str(label) in row.split("|") for label in range(3)] for row in out]
    found = scores(data, choice, model(data.test[0]))
    assert found["f1"] == pytest.approx(sklearn.metrics.f1_score(y, held, average="micro"))
    logits = np.broadcast_to(np.log(y.mean(0) / (1 - y.mean(0))), y.shape).astype(np.float32)
    constant, chances = scores(data, choice, logits), judging.chances(data)
    for name in ("accuracy", "auc", "pr_auc"):
        assert chances[name] == pytest.approx(constant[name])


def test_an_autoencoder_predicts_each_row_s_error_in_raw_units():
    x = RNG.integers(256, size=(12, 4, 5), dtype=np.uint8)
    data = fed_data.load(x, test=x, task="reconstruction", image_memory=0)
    choice, model, exported = untrained(data, None)
    assert choice.name == "autoencoder" and exported(x).shape == x.shape
    errors = (model(data.test[0][:]).numpy() - data.test[1][:]) * x.max()
    expected = np.sort(np.sqrt(np.mean(errors**2, 1)))
    np.testing.assert_allclose(np.sort(predicted(exported, x)["prediction"]), expected, 1e-4)


def test_windows_are_predicted_as_they_were_scored(tmp_path):
    table = pd.DataFrame({"site": ["a", "b"] * 20, "k": RNG.choice(["u", "v"], 40), "y": X[:, 0]})
    table.to_csv(path := tmp_path / "a.csv", index=False)
    data = fed_data.load(path, client_column="site", window=3, horizon=2)
    _, model, exported = untrained(data)
    rows = predictions.read(exported, path, {"client_column": "site"}, {"missing": None})
    out = pd.DataFrame(predictions.predict(exported, rows))[table.site == "b"]
    expected = model(data.client_test["b"][0]).numpy()[:, 0] * data.target_scale + data.target_mean
    np.testing.assert_allclose(out.prediction[-4:].astype(float), expected, 1e-4)
    assert out.prediction.tolist() == ["", "", *out.forecast[:-2]]
    assert (out.forecast == "").tolist() == [True] * 2 + [False] * 18


def test_a_row_s_weight_multiplies_its_gradient():
    def model_fn():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        return keras.Sequential([keras.Input([1]), dense])

    spec = (*[tf.TensorSpec([None, 1])] * 2, tf.TensorSpec([None]))
    sgd = tff.learning.optimizers.build_sgdm(0.5)
    process = simple_fedavg.build_fed_avg(model_fn, "mse", spec, client_optimizer=sgd)
    client = lambda y, w: fed_runtime.batched(
        (np.ones((2, 1), np.float32), np.float32(y)[:, None], np.float32(w)), 2
    )
    state = process.next(process.initialize(), [client([1, 9], [3, 0]), client([2, 4], [0.5, 0.5])])
    assert state.state.global_model_weights.trainable[0] == (3 + 0 + 1 + 2) / 4


def test_the_next_cohort_loads_unasked_and_its_error_waits_for_its_round():
    asked, ahead = [], threading.Event()

    def cohort(number):
        asked.append(number)
        if number == 2:
            ahead.set()
            raise UserError("unreadable")
        return number

    load = simple_fedavg.prefetched(cohort, 3)
    assert load(1) == 1 and ahead.wait(60)
    with pytest.raises(UserError, match="unreadable"):
        load(2)
    assert (load(3), asked) == (3, [1, 2, 3])
