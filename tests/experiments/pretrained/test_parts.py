"""What a pretrained model refuses, and the parts that it is trained with."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import tiny_bases
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.config.settings import Config
from experiments.migrations import old_flags
from experiments.pretrained import adapters, hub
from experiments.runs.run import Run
from fed_core import padding
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import gelu


@pytest.fixture
def prepare(reviews, bert):
    usual = {"data": reviews, "client_column": "client", "model": bert, "progress": False}
    return lambda **keywords: Run(Config(**usual | keywords))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": "mlp", "adapter": "lora"}, "--adapter needs a pretrained model"),
        ({"adapter": "head", "adapter_rank": 2}, "--adapter_rank needs --adapter=lora or core"),
        ({"adapter_rank": 17}, "no matrix of the model has more than 16"),
        ({"max_tokens": 25}, "at most --max_tokens=24"),
        ({"lean": True, "server_momentum": 0.5}, "needs --server_optimizer=momentum"),
        ({"image_size": 32}, "image_size has no effect"),
        ({"categorical_columns": "text"}, "categorical_columns has no effect"),
        ({"model": "./absent"}, "no file .*config.json.* hf://OWNER/NAME"),
        ({"model": "hf://a/b/c"}, "must be as hf://OWNER/NAME"),
        ({"data": None, "client_column": None}, "takes raw text"),
        ({"drop_columns": "text"}, "cannot predict the next token"),
        ({"domains": "label=bad|good,*=0:1"}, "needs no domain"),
    ],
)
def test_what_cannot_be_honoured_is_refused(prepare, keywords, message):
    with pytest.raises(UserError, match=message):
        prepare(**keywords)


def test_a_variant_that_joins_a_comparison_has_its_own_adapter_and_optimizers(prepare, bert):
    begun = prepare().folder.manifest
    assert old_flags.joining(Config(model=bert, lean=True), begun).adapter == "core"
    assert (
        old_flags.joining(Config(model=bert, baseline="centralized"), begun).client_optimizer
        == "adam"
    )
    assert old_flags.joining(Config(model="mlp"), begun).server_optimizer == "sgd"


def test_a_column_that_is_no_text_is_not_ignored(prepare, reviews):
    with pytest.raises(UserError, match="takes text alone.* age"):
        prepare(data=reviews.assign(age=np.arange(len(reviews))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "t5"}, "has the architecture 't5'"),
        ({"registered_name": "Code", "module": "os"}, "These can be fine-tuned"),
        ({"hidden_act": "relu"}, "hidden_act='relu', which KerasHub lacks"),
    ],
)
def test_a_model_that_would_load_as_another_is_refused(tmp_path, change, message):
    config = Path(tiny_bases.bert(tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(UserError, match=message):
        hub.find(str(tmp_path))


def test_no_network_gets_one_line(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"^[^\n]*Check the name and the network[^\n]*$"):
        hub.find("hf://nobody/nothing")


def test_texts_are_cut_with_their_last_mark_and_the_summary_says_so(prepare):
    data = prepare(max_tokens=6).data
    assert data.test[0].shape[1] == 6 and "Texts are cut at 6 tokens" in data.description
    assert data.encoder(np.array(["Good", "the food was very bad"], object)).tolist() == [
        [1, 3, 2, -1, -1, -1],
        [1, 5, 6, 7, 8, 2],
    ]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4))
@settings(max_examples=10, deadline=None, derandomize=True)
def test_a_batch_keeps_only_the_padding_that_it_needs(lengths):
    tokens = np.int32([[7] * length + [-1] * (6 - length) for length in lengths])
    np.testing.assert_array_equal(
        padding.trimmed(tf.constant(tokens)), tokens[:, : max(1, *lengths)]
    )


def test_packing_keeps_the_real_tokens_values_and_their_gradients():
    tokens, values = tf.constant([[7, -1, -1], [7, 7, -1]]), tf.reshape(tf.range(12.0), [2, 3, 2])
    with tf.GradientTape() as tape:
        tape.watch(values)
        row = padding.packed(values, tokens)
        squares = padding.unpacked(row**2, tokens)
    is_real = np.float32(tokens >= 0)[..., None]
    np.testing.assert_array_equal(row, [[[0, 1], [6, 7], [8, 9]]])
    np.testing.assert_array_equal(squares, values**2 * is_real)
    np.testing.assert_array_equal(tape.gradient(squares, values), 2 * values * is_real)


def test_the_short_gelu_has_kerashub_s_values_and_gradient():
    from keras_hub.src.utils.keras_utils import gelu_approximate

    short = gelu.short_form(keras.layers.Dense(1, gelu_approximate))["activation"]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x := tf.linspace(-30.0, 30.0, 601))
        ours, theirs = short(x), gelu_approximate(x)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    np.testing.assert_allclose(tape.gradient(ours, x), tape.gradient(theirs, x), atol=1e-5)


@pytest.mark.parametrize("shape", [(9, 5), (5, 9)])
def test_leading_vectors_are_the_svd_s_with_signs_that_do_not_follow_rounding(shape):
    matrix = np.random.default_rng(0).normal(size=shape)
    left, values, right = adapters.leading_vectors(matrix, 3)
    u, s, v = np.linalg.svd(matrix)
    np.testing.assert_allclose(left * values @ right.T, u[:, :3] * s[:3] @ v[:3], atol=1e-9)
    np.testing.assert_allclose(adapters.leading_vectors(matrix + 1e-7, 3)[0], left, atol=1e-5)
