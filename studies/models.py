"""The small network that keeps the Fashion-MNIST studies to minutes."""

from fed_core.imports import keras


def small() -> keras.Model:
    """One hidden layer of 64: 50,890 weights."""
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(10),
        ]
    )
