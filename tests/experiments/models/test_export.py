"""An export runs without fedlean, on JAX and in LiteRT, and one that would not load is refused."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter
from command_line import config

import fed_data
from experiments import models
from experiments.config.plugins import Plugin
from experiments.models import keras_files
from experiments.runs.run import Run
from fed_core.errors import UserError
from fed_core.imports import keras, tf

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(40, 8, 8), dtype=np.uint8)
TABLE = pd.DataFrame({"grade": np.arange(40) % 3, "Area (m²)": RNG.normal(50, 9, 40)})
TABLE.loc[0, "Area (m²)"] = np.nan
IN_LITERT = {"grade": "grade", "Area (m²)": "Area__m__"}
ON_JAX = """
import os, pickle, sys
os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy
cases = pickle.load(sys.stdin.buffer)
found = [numpy.asarray(keras.saving.load_model(path)(raw)) for path, raw in cases]
assert "experiments" not in sys.modules
pickle.dump(found, sys.stdout.buffer)
"""


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Models whose inputs are numbers: each one's file, raw inputs, and what training computes."""
    columns = {name: TABLE[[name]].to_numpy(np.float32) for name in TABLE}
    rows = TABLE.assign(site=0, y=RNG.normal(9, 2, 40))
    options = {"client_column": "site", "categorical_columns": "grade"}
    pictures = IMAGES, np.arange(40) % 3, np.zeros(40, int)
    sources = [
        ("lenet", fed_data.load(pictures, test=pictures), np.float32(IMAGES)),
        (None, fed_data.load(rows, test=rows, **options), columns),
    ]
    found, folder = [], tmp_path_factory.mktemp("exports")
    for name, data, raw in sources:
        model = (choice := models.choose(name, data)).model_fn()
        model.set_weights([RNG.normal(0, 0.1, each.shape) for each in model.weights])
        keras_files.save_checked(model, data, path := folder / f"{name}.keras")
        outputs = np.asarray(choice.probabilities(model(data.test[0])))
        found.append((path, raw, outputs * data.target_scale + data.target_mean))
    return found


def test_it_predicts_the_same_on_jax(exports, tmp_path):
    cases = pickle.dumps([each[:2] for each in exports])
    done = subprocess.run(
        [sys.executable, "-c", ON_JAX], input=cases, stdout=subprocess.PIPE, cwd=tmp_path
    )
    for found, (_, _, expected) in zip(pickle.loads(done.stdout), exports, strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_it_converts_to_litert_with_no_flex_op(exports):
    for path, raw, expected in exports:
        converter = tf.lite.TFLiteConverter.from_keras_model(keras.saving.load_model(path))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        run = Interpreter(model_content=converter.convert()).get_signature_runner()
        inputs = dict.fromkeys(run.get_input_details(), raw)
        if isinstance(raw, dict):
            inputs = {IN_LITERT[name]: column for name, column in raw.items()}
        [found] = run(**inputs).values()
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_categories_and_free_text_are_encoded_as_in_training(tmp_path):
    notes = [f"Row {n} is {word}, ÉTÉ 很好!" for n, word in enumerate(["good", "bad"] * 100)]
    table = pd.DataFrame(
        {"diet": ["Fish", "pâté"] * 100, "note": notes, "site": 0, "y": [0, 1] * 100}
    )
    new = table.head(4).assign(diet=[" FISH", "PÂTÉ ", "unseen", ""], note=["", "bad", "été", "?"])
    data = fed_data.load(table, test=new, client_column="site")
    model = (choice := models.choose("linear", data)).model_fn()
    keras_files.save_checked(model, data, tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    found = loaded(models.model_inputs(loaded, new))
    np.testing.assert_allclose(found, choice.probabilities(model(data.test[0])), atol=1e-6)


class Forgetful(keras.layers.Layer):
    def __init__(self, factor=1.0, **keywords):
        super().__init__(**keywords)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize(
    "layer", [lambda: keras.layers.Lambda(lambda x: x), lambda: Forgetful(3.0)]
)
def test_a_model_that_would_not_load_as_itself_is_refused_before_it_trains(layer, tmp_path):
    def model():
        return keras.Sequential([keras.layers.Flatten(), layer(), keras.layers.Dense(10)])

    given = config(f"--output_dir={tmp_path}/r").with_values({"model": model})
    with pytest.raises(UserError, match="cannot be saved and loaded again"):
        Run(given).train()
    assert not list(tmp_path.iterdir())


def test_an_export_that_cannot_be_read_back_is_no_success(tmp_path):
    data = fed_data.load_dataset("digits")
    layers = [keras.layers.Flatten(), Forgetful(3.0), keras.layers.Dense(10)]
    choice = models.choose(Plugin("model", lambda: keras.Sequential(layers)), data)
    with pytest.raises(UserError, match="cannot be read back"):
        keras_files.save_checked(choice.model_fn(), data, tmp_path / "m.keras")
