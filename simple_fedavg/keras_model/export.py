"""From a process's state to a Keras model."""

from collections.abc import Callable
from typing import Any

from fed_core import averages
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_setup


def to_keras_model(
    model_fn: Callable[[], keras.Model], state: Any, *, example: Any = None
) -> keras.Model:
    """Returns a new model from `model_fn` that has the trained weights, or their average.

    Args:
        model_fn: The function that the process was built with.
        state: The process's state, or `ModelWeights`. If the server optimizer keeps an average,
            as `RecentAverage` does, the model gets that.
        example: A batch of features; needed only by a model that has no weights until it is called.
    """
    trained = averages.final_weights(state)
    model = keras_setup.checked(model_fn(), "model_fn")
    if example is not None:
        model(example, training=False)
    if not model.built:
        raise UserError("The model has no weights until it is called: pass example=features.")
    variables = [*model.trainable_weights, *model.non_trainable_weights]
    values = tf.nest.flatten([trained.trainable, trained.non_trainable])
    here, there = ([tuple(tensor.shape) for tensor in part] for part in (variables, values))
    if here != there:
        raise UserError(f"model_fn gives weights of shapes {here}, but the state has {there}.")
    for variable, value in zip(variables, values):
        variable.assign(value)
    return model
