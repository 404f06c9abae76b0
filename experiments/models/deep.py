"""The built-in residual models. They are of stock layers, and keep no statistics of the data."""

from typing import TypeAlias

from fed_core.imports import keras

layers = keras.layers
Tensor: TypeAlias = keras.KerasTensor
_GROUPS = 2
_WIDTH, _HEADS, _BLOCKS, _REACH = 64, 4, 2, 4


def resnet(shape: tuple[int, ...], outputs: int) -> keras.Model:
    """A residual block at each of the widths 16, 32 and 64, with GroupNorm: ResNet-8.

    He et al., Deep Residual Learning for Image Recognition, 2016. BatchNorm's statistics would
    differ between clients, so this has Wu and He's Group Normalization, 2018.
    """

    def convolved(x: Tensor, width: int, size: int, stride: int = 1) -> Tensor:
        x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return layers.GroupNormalization(_GROUPS)(x)

    images = layers.Input(shape)
    x = layers.ReLU()(convolved(images, 16, 3))
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        y = convolved(layers.ReLU()(convolved(x, width, 3, stride)), width, 3)
        x = layers.ReLU()(layers.Add()([y, convolved(x, width, 1, stride) if stride > 1 else x]))
    return keras.Model(images, layers.Dense(outputs)(layers.GlobalAveragePooling2D()(x)))


def transformer(tokens: int, outputs: int, every_position: bool) -> keras.Model:
    """Two causal blocks of width 64 with 4 heads, which predict at each position or at the last.

    Vaswani et al., Attention Is All You Need, 2017, with the norms before the sublayers. A causal
    convolution stands in for the table of positions, so a text may have any length.
    """
    text = layers.Input((None,), dtype="int32")
    x = layers.Embedding(tokens, _WIDTH, keras.initializers.RandomUniform(-1, 1))(text)
    x = layers.Add()([x, layers.Conv1D(_WIDTH, _REACH, padding="causal", activation="relu")(x)])
    for _ in range(_BLOCKS):
        y = layers.LayerNormalization()(x)
        y = layers.MultiHeadAttention(_HEADS, _WIDTH // _HEADS)(y, y, use_causal_mask=True)
        x = layers.Add()([x, y])
        y = layers.Dense(4 * _WIDTH, "relu")(layers.LayerNormalization()(x))
        x = layers.Add()([x, layers.Dense(_WIDTH)(y)])
    x = layers.LayerNormalization()(x if every_position else x[:, -1])
    return keras.Model(text, layers.Dense(outputs)(x))
