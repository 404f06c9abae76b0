import numpy as np

from experiments.models import deep
from fed_core.imports import keras


def test_the_resnet_keeps_no_statistics_and_treats_each_image_alone():
    model = deep.resnet((9, 6, 3), 4)
    images = np.random.default_rng(0).random((3, 9, 6, 3), np.float32)
    assert not model.non_trainable_weights
    np.testing.assert_allclose(model(images, training=True)[:1], model(images[:1]), atol=1e-4)


def test_the_transformer_sees_the_order_of_the_past_and_nothing_of_the_future():
    model = deep.transformer(9, 5, every_position=True)
    text, other_end, other_start = model(np.int32([[2, 3, 4, 5], [2, 3, 4, 8], [3, 2, 4, 5]]))
    np.testing.assert_allclose(text[:3], other_end[:3], atol=1e-5)
    assert min(np.abs(text[3] - other[3]).max() for other in (other_end, other_start)) > 1e-3


def test_a_transformer_of_whole_texts_loads_in_plain_keras(tmp_path):
    model, texts = deep.transformer(9, 5, every_position=False), np.int32([[2, 3, 4], [5, 5, 6]])
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert model(texts).shape == (2, 5)
    np.testing.assert_allclose(loaded(texts), model(texts), atol=1e-6)
