"""The small network that keeps the Fashion-MNIST studies to minutes."""

from fed_core.imports import tf


def small() -> tf.keras.Model:
    """One hidden layer of 64: 50,890 weights."""
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            layers.Flatten(input_shape=(28, 28, 1)),
            layers.Dense(64, activation="relu"),
            layers.Dense(10),
        ]
    )
