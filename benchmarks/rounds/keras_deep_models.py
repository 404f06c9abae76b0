"""The deep workloads' models, of stock Keras layers. `torch_deep_models` has the same in PyTorch.

Both draw their kernels from one series in the same order, so they start from the same weights.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import measure
import workloads

keras = tf.keras  # As in `keras_cases`.
layers, Constant = keras.layers, keras.initializers.Constant
Draw = Callable[..., Any]


def _dense(draw: Draw, x: Any, units: int, activation: str | None = None) -> Any:
    start = Constant(draw(x.shape[-1], units))
    return layers.Dense(units, activation, kernel_initializer=start)(x)


def _convolved(draw: Draw, x: Any, filters: int, size: int, **options: Any) -> Any:
    start = Constant(draw(size, size, x.shape[-1], filters))
    return layers.Conv2D(filters, size, kernel_initializer=start, **options)(x)


def _embedding(draw: Draw, count: int, width: int) -> layers.Embedding:
    return layers.Embedding(count, width, Constant(10 * draw(count, width)))


def pfl_cifar() -> keras.Model:
    """The CNN of pfl-research's CIFAR-10 benchmark."""
    draw, images = measure.kernel_source(), layers.Input((32, 32, 3))
    x = _convolved(draw, images, 32, 3, activation="relu")
    x = _convolved(draw, x, 64, 3, activation="relu")
    x = layers.Flatten()(layers.Dropout(0.25)(layers.MaxPool2D()(x)))
    x = layers.Dropout(0.5)(_dense(draw, x, 128, "relu"))
    return keras.Model(images, _dense(draw, x, 10))


def resnet() -> keras.Model:
    """ResNet-20 with GroupNorm of 2 groups, and a 1x1 convolution where a shortcut narrows."""
    draw, images = measure.kernel_source(), layers.Input((32, 32, 3))

    def normalized(x: Any, width: int, size: int, stride: int = 1) -> Any:
        padding = "same"
        if stride > 1 and size > 1:  # Keras's "same" would pad one side only, unlike PyTorch.
            x, padding = layers.ZeroPadding2D()(x), "valid"
        x = _convolved(draw, x, width, size, strides=stride, padding=padding, use_bias=False)
        return layers.GroupNormalization(2)(x)

    x = layers.ReLU()(normalized(images, 16, 3))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // x.shape[-1]
        y = normalized(layers.ReLU()(normalized(x, width, 3, stride)), width, 3)
        x = layers.ReLU()(layers.Add()([y, normalized(x, width, 1, stride) if stride > 1 else x]))
    return keras.Model(images, _dense(draw, layers.GlobalAveragePooling2D()(x), 10))


class _Positions(layers.Layer):
    """Adds a learnt vector to each position."""

    def __init__(self, start: Any) -> None:
        super().__init__()
        self.table = self.add_weight(name="table", shape=start.shape, initializer=Constant(start))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.table


class _Projections(keras.initializers.Initializer):
    """Draws attention's kernels in turn: those of the queries, keys, values and outputs."""

    def __init__(self, draw: Draw) -> None:
        self._draw = draw

    def __call__(self, shape: Any, dtype: Any = None) -> tf.Tensor:
        return tf.constant(self._draw(128, 128).reshape(shape), dtype)

    def get_config(self) -> dict[str, Any]:
        return {"draw": self._draw}


def transformer() -> keras.Model:
    """Two causal blocks of width 128 with 4 heads, with the norms before the sublayers."""
    tokens, length = workloads.TEXTS["transformer"]
    draw, text = measure.kernel_source(), layers.Input((length,), dtype="int32")
    x = _embedding(draw, tokens, 128)(text)
    x = _Positions(draw(length, 128))(x)
    for _ in range(2):
        y = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(4, 32, kernel_initializer=_Projections(draw))
        x = layers.Add()([x, attention(y, y, use_causal_mask=True)])
        y = _dense(draw, layers.LayerNormalization()(x), 512, "relu")
        x = layers.Add()([x, _dense(draw, y, 128)])
    return keras.Model(text, _dense(draw, layers.LayerNormalization()(x), tokens))


def lstm() -> keras.Model:
    """An embedding of 8 and two LSTMs of 256, which predict at each position."""
    tokens, length = workloads.TEXTS["lstm"]
    draw, text = measure.kernel_source(), layers.Input((length,), dtype="int32")
    x = _embedding(draw, tokens, 8)(text)
    for _ in range(2):
        x = layers.LSTM(
            256,
            kernel_initializer=Constant(draw(x.shape[-1], 1024)),
            recurrent_initializer=Constant(draw(256, 1024)),
            unit_forget_bias=False,
            return_sequences=True,
        )(x)
    return keras.Model(text, _dense(draw, x, tokens))


MODELS = {model.__name__: model for model in (pfl_cifar, resnet, transformer, lstm)}
