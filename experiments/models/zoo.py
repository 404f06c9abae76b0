"""The built-in models. Each ends in no activation."""

import math
from collections.abc import Callable
from typing import Any

from experiments.models import deep, wide_deep
from fed_core.imports import keras

layers = keras.layers
Shape = tuple[int, ...]
_EMBEDDING = 8
# Few rows have any one category, so its vector learns slowly. The square of this speeds it up.
_EMBEDDING_GAIN = 10.0


def linear(shape: Shape, outputs: int) -> keras.Model:
    """Logistic or linear regression."""
    return _stack(shape, [], [], outputs)


def mlp(shape: Shape, outputs: int) -> keras.Model:
    """Two hidden layers of 200."""
    return _stack(shape, [], [200, 200], outputs)


def cnn(shape: Shape, outputs: int) -> keras.Model:
    """5x5 convolutions of 32 and 64, each pooled, and a hidden layer of 512."""
    return _stack(shape, _convolutions([32, 64], "same"), [512], outputs)


def lenet(shape: Shape, outputs: int) -> keras.Model:
    """5x5 convolutions of 6 and 16, each pooled, and hidden layers of 120 and 84."""
    padding = "valid" if min(shape[:2]) >= 16 else "same"  # Smaller images would vanish.
    return _stack(shape, _convolutions([6, 16], padding), [120, 84], outputs)


def autoencoder(shape: Shape, outputs: int) -> keras.Model:
    """Hidden layers of 200 around a linear code of 32, or of half the features if that is less."""
    code = layers.Dense(max(1, min(32, math.prod(shape) // 2)), name="code")
    encoder = [layers.Flatten(), layers.Dense(200, activation="relu"), code]
    return _stack(shape, encoder, [200], outputs)


def gru(tokens: int, outputs: int, every_position: bool) -> keras.Model:
    """An embedding of 16 and a GRU of 128, which predicts at each position or only at the last."""
    return keras.Sequential(
        [
            layers.Input((None,), dtype="int32"),
            layers.Embedding(tokens, 16, keras.initializers.RandomUniform(-1, 1)),
            layers.GRU(128, return_sequences=every_position),
            layers.Dense(outputs),
        ]
    )


def with_embedding(
    build: Callable[..., keras.Model], shape: Shape, sizes: list[int], outputs: int
) -> keras.Model:
    """Returns `build`'s model behind an embedding of the last features, which number categories.

    `sizes` has each such column's count of categories. Row 0 stands for an unknown one.
    """
    x = layers.Input(shape)
    plain = shape[0] - len(sizes)
    vectors = layers.Embedding(1 + sum(sizes), _EMBEDDING)(keras.ops.cast(x[:, plain:], "int32"))
    vectors = layers.Rescaling(_EMBEDDING_GAIN)(layers.Flatten()(vectors))
    y = layers.Concatenate()([x[:, :plain], vectors]) if plain else vectors
    for layer in build(tuple(y.shape[1:]), outputs).layers:
        y = layer(y)
    return keras.Model(x, y)


def _convolutions(widths: list[int], padding: str) -> list[Any]:
    convolution = lambda width: layers.Conv2D(width, 5, padding=padding, activation="relu")
    return [layer for width in widths for layer in (convolution(width), layers.MaxPool2D())]


def _stack(shape: Shape, first: list[Any], hidden: list[int], outputs: int) -> keras.Model:
    dense = [layers.Dense(width, activation="relu") for width in hidden]
    return keras.Sequential(
        [layers.InputLayer(shape), *first, layers.Flatten(), *dense, layers.Dense(outputs)]
    )


# Each model, and its default client learning rate for every kind of data that it takes.
MODELS: dict[str, tuple[Callable[..., keras.Model], dict[str, float]]] = {
    "linear": (linear, {"images": 0.05, "table": 0.02}),
    "mlp": (mlp, {"images": 0.05, "table": 0.02}),
    "wide_deep": (wide_deep.build, {"table": 0.05}),
    "cnn": (cnn, {"images": 0.05}),
    "lenet": (lenet, {"images": 0.05}),
    "resnet": (deep.resnet, {"images": 0.05}),
    "autoencoder": (autoencoder, {"images": 0.05, "table": 0.02}),
    "gru": (gru, {"text": 1.0}),
    "transformer": (deep.transformer, {"text": 0.3}),
}
