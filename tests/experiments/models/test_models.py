import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fed_data
import fed_runtime
import simple_fedavg
from experiments import models
from experiments.config import plugins
from fed_core.errors import UserError
from fed_core.imports import keras, tf, tff

layers = keras.layers
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (30, 28, 28), np.uint8)
TABLE = pd.DataFrame(
    {
        "time (s)": 1e9 + RNG.normal(size=30),
        "dose/kg": np.where(np.arange(30) % 4, RNG.normal(size=30) * 1e-9, np.nan),
        "chol": np.arange(30) % 3 * 100,
        "grade": np.arange(30) % 3 + 0.1,
        "diet": ["fish", " fish", "pâté", "", "a\nb"] * 6,
    }
)
LINE = "To be, or not to bé:\nthat is the question. " * 6


def own_test_set(source, **options):
    return fed_data.load(source, test=source, **options)


@pytest.fixture(scope="module")
def images():
    return fed_data.load((IMAGES, np.arange(30) % 10))


@pytest.fixture(scope="module")
def binary():
    x = RNG.normal(size=(200, 3))
    return fed_data.load((x, x[:, 0] > 0), partition="iid", num_clients=2)


@pytest.fixture(scope="module")
def regression():
    x = RNG.normal(size=(200, 3))
    return fed_data.load((x, 1e6 + 1e4 * x[:, 0]), partition="iid", num_clients=2)


@pytest.fixture
def choose(monkeypatch):
    """Chooses a Sequential of the given layers, as if it were a user's function."""

    def choose(data, *stack):
        build = lambda: keras.models.clone_model(keras.Sequential(list(stack)))
        monkeypatch.setattr(plugins, "resolve", lambda name: build)
        return models.choose("os:model", data)

    return choose


@pytest.mark.parametrize(
    "name, weights", [("linear", 7850), (None, 199_210), ("cnn", 1_663_370), ("lenet", 44_426)]
)
def test_the_zoo_s_sizes(images, name, weights):
    assert models.choose(name, images).model_fn().count_params() == weights


def test_digits_has_its_own_rate_and_fits_every_image_model():
    digits = fed_data.load_dataset("digits")
    assert (models.choose(None, digits).learning_rate, models.choose(None, digits).batch_size) == (
        0.2,
        10,
    )
    for name in ("cnn", "lenet"):
        assert models.choose(name, digits).model_fn()(digits.test[0][:2]).shape == (2, 10)


@pytest.mark.parametrize(
    "ending",
    [
        lambda: [layers.Dense(2)],
        lambda: [layers.Dense(2, "softmax")],
        lambda: [layers.Dense(2), keras.Sequential([layers.Softmax(), layers.Dropout(0.5)])],
        lambda: [layers.Dense(2), layers.Activation("log_softmax")],
        lambda: [layers.Dense(1)],
        lambda: [layers.Dense(1, "sigmoid"), layers.Flatten()],
    ],
)
def test_the_loss_is_the_cross_entropy_whatever_the_ending(binary, choose, ending):
    choice, (x, y) = choose(binary, *ending()), binary.test
    model = choice.model_fn()
    kernel, bias = model.get_weights()
    logits = np.pad(x @ kernel + bias, [(0, 0), (2 - len(bias), 0)])
    expected = tf.nn.softmax(logits).numpy()
    np.testing.assert_allclose(choice.probabilities(model(x)), expected, atol=1e-6)
    entropy = -np.log(expected[np.arange(len(y)), y]).mean()
    assert float(choice.loss(y, model(x))) == pytest.approx(entropy, rel=1e-4)


def test_a_flat_model_takes_images(images, choose):
    model = choose(images, layers.Dense(10, input_shape=(784,))).model_fn()
    assert model(images.test[0]).shape == (6, 10)


@pytest.mark.parametrize(
    "data, stack, message",
    [
        ("images", lambda: [layers.Dense(10, input_shape=(64,))], r"\(64,\).*\(28, 28, 1\)"),
        ("images", lambda: [layers.Flatten(), layers.Dense(3)], r"\(3,\).*\(10,\)"),
        ("images", lambda: [layers.Flatten(), layers.Dense(10, "sigmoid")], "sigmoid on 10"),
        (
            "images",
            lambda: [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(10)],
            "--nostandardize",
        ),
        ("binary", lambda: [layers.Conv2D(2, 3)], r"shape \(3,\).*min_ndim=4"),
        ("binary", lambda: [layers.Dense(1, "softmax")], "softmax on 1"),
        ("regression", lambda: [layers.Dense(2)], r"\(2,\).*regression needs \(1,\)"),
        ("regression", lambda: [layers.Dense(1, "relu")], "cannot reach"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(request, choose, data, stack, message):
    with pytest.raises(UserError, match=message):
        choose(request.getfixturevalue(data), *stack())


@pytest.mark.parametrize(
    "name, message",
    [
        ("cnn", r"takes images.*\(3,\)"),
        ("gru", "takes text"),
        ("vgg", "must be linear"),
        ("", "must be linear"),
        ("absent.keras", "no file"),
        ("absent_module:build", "Cannot import"),
        ("os:absent", "no function"),
        ("os:getcwd", "gave a str"),
    ],
)
def test_a_wrong_name_is_refused(binary, name, message):
    with pytest.raises(UserError, match=message):
        models.choose(name, binary)


def test_a_function_in_the_working_directory(binary, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = (
        "import keras\ndef build(input_shape, num_outputs):\n"
        "    return keras.Sequential([keras.layers.Dense(num_outputs, input_shape=input_shape)])\n"
    )
    (tmp_path / "my_test_model.py").write_text(source)
    choice = models.choose("my_test_model:build", binary)
    assert choice.model_fn().count_params() == 8
    (tmp_path / "my_test_model.py").write_text(source + "# Changed.\n")
    assert plugins.digest("my_test_model.py:build") != choice.digest


def test_files_of_the_same_name_are_different_models(binary, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for width in (1, 2):
        (folder := tmp_path / str(width)).mkdir()
        (folder / "random.py").write_text(  # Python has imported a module of this name, too.
            f"import keras\nbuild = lambda: keras.Sequential([keras.layers.Dense({width})])\n"
        )
        choice = models.choose(f"{folder}/random.py:build", binary)
        assert choice.model_fn().count_params() == 4 * width


@pytest.mark.parametrize("exported", [False, True])
def test_a_keras_file_gives_the_starting_weights(binary, tmp_path, exported):
    model, path = models.choose("linear", binary).model_fn(), str(tmp_path / "m.keras")
    (models.exportable(model, binary) if exported else model).save(path)
    choice = models.choose(path, binary)
    process = simple_fedavg.build_fed_avg(choice.model_fn, choice.loss, binary.input_spec)
    start = process.get_model_weights(process.initialize())
    np.testing.assert_array_equal(start.trainable[0], model.get_weights()[0])
    (tmp_path / "m.keras").write_text("damaged")
    with pytest.raises(UserError, match="m.keras cannot be built"):
        models.choose(path, binary)


def test_an_exported_model_starts_only_on_the_same_columns_and_classes(tmp_path):
    table = TABLE.assign(y=["ill", "well"] * 15)
    data, path = own_test_set(table), str(tmp_path / "m.keras")
    models.exportable(models.choose("linear", data).model_fn(), data).save(path)
    assert models.choose(path, own_test_set(table.rename(columns=str.upper))).name == path
    others = {
        r"input 1 is 'time \(s\)', and the data's is 'grade'": table.iloc[:, ::-1],
        "'diet=fish', and the data's is 'diet=meat'": table.replace("fish", "meat", regex=True),
        "class 1 is 'ill', and the data's is 'bad'": table.replace("ill", "bad"),
    }
    for message, other in others.items():
        with pytest.raises(UserError, match=message):
            models.choose(path, own_test_set(other))


def test_a_raw_target_of_a_million_trains_at_the_default_rate(regression):
    choice = models.choose(None, regression)
    optimizer = tff.learning.optimizers.build_sgdm(choice.learning_rate)
    process = simple_fedavg.build_fed_avg(
        choice.model_fn, choice.loss, regression.input_spec, client_optimizer=optimizer, seed=0
    )
    state = process.initialize()
    for _ in range(10):
        output = process.next(
            state, [fed_runtime.batched(r, 10) for r in regression.clients.values()]
        )
        state = output.state
    assert output.metrics["train"]["loss"] < 0.05


def export_cases(tmp_path):
    """Yields data, and raw features in the order of its test rows."""
    one = np.zeros(30, int)
    yield own_test_set((IMAGES | 192, np.arange(30) % 3, one)), IMAGES | 192
    yield own_test_set((IMAGES[:, 0] * 1e7, np.arange(30) % 2, one)), IMAGES[:, 0] * 1e7
    table = TABLE.assign(y=1e7 + RNG.normal(size=30), client="a")
    test = table.replace({"pâté": "unseen", 2.1: 7})
    options = {"client_column": "client", "categorical_columns": "grade", "missing": "chol=0"}
    raw = {name: test[name].to_numpy() for name in TABLE}
    yield fed_data.load(table, test=test, **options), raw
    classes = {"task": "classification", "standardize": False, "drop_columns": "time (s),y"}
    data = fed_data.load(
        table.assign(z=np.arange(30) % 3),
        test=test.assign(z=0),
        label_column="z",
        **options | classes,
    )
    yield data, {name: raw[name] for name in list(raw)[1:]}
    (tmp_path / "play.txt").write_text(f"A:\n{LINE}")
    yield fed_data.load(tmp_path / "play.txt"), np.array([LINE[160:240]], object)


def test_plain_keras_predicts_the_same_from_raw_features(tmp_path):
    expected, raws = [], []
    for index, (data, raw) in enumerate(export_cases(tmp_path)):
        choice = models.choose(None, data)
        model = choice.model_fn()
        models.exportable(model, data).save(tmp_path / f"{index}.keras")
        outputs = choice.probabilities(model(data.test[0])).numpy().astype(np.float64)
        expected.append(outputs * data.target_scale + data.target_mean)
        raws.append(raw)
    code = (
        "import keras, pickle, sys\n"
        "raws = pickle.load(sys.stdin.buffer)\n"
        "load = lambda i: keras.models.load_model(f'{i}.keras')\n"
        "pickle.dump([load(i)(x).numpy() for i, x in enumerate(raws)], sys.stdout.buffer)"
    )
    run = subprocess.run(
        [sys.executable, "-c", code],
        input=pickle.dumps(raws),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        check=True,
    )
    narrowed = keras.models.load_model(tmp_path / "3.keras").predict_on_batch(raws[3])
    np.testing.assert_allclose(narrowed, expected[3], atol=1e-5)
    for found, wanted in zip(pickle.loads(run.stdout), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, rtol=0)


def test_one_client_of_outliers_lowers_the_regression_rate():
    x, ids = RNG.normal(size=(2000, 8)), np.arange(2000) // 50
    x[:50] = RNG.normal(size=(50, 1)) * 100
    data = fed_data.load((x, RNG.normal(size=2000), ids))
    outliers = data.clients["0"][0]
    curvature = 2 * np.linalg.eigvalsh(outliers.T @ outliers / len(outliers))[-1]
    assert models.choose("linear", data).learning_rate < 2 / curvature < 0.01
