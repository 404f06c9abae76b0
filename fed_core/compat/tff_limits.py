"""Makes the parts of TFF 0.87 that cannot work on a current stack say so when they are used."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import keras
import tensorflow as tf


def refuse_what_cannot_work(tff: ModuleType) -> None:
    """Replaces each such function where it is public."""
    tff.jax.computation = _jax_computation
    models, baselines = tff.learning.models, tff.simulation.baselines
    for_keras_2 = [
        (models, "from_keras_model"),
        (models, "functional_model_from_keras"),
        (models.ReconstructionModel, "from_keras_model_and_layers"),
        (models.ReconstructionModel, "from_keras_model_and_variables"),
        (tff.learning.metrics, "create_functional_metric_fns"),
    ]
    for package in (each for each in vars(baselines).values() if isinstance(each, ModuleType)):
        for_keras_2 += [(package, name) for name in vars(package) if name.endswith("_task")]
    for owner, name in for_keras_2:
        setattr(owner, name, _only_for_keras_2(getattr(owner, name)))


def _jax_computation(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "tff.jax.computation needs JAX 0.4, which cannot be installed beside fedlean. Use "
        "tff.tensorflow.computation."
    )


def _only_for_keras_2(function: Callable) -> Callable:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if tf.keras.Model is keras.Model or any(isinstance(each, keras.Model) for each in given):
            raise NotImplementedError(
                f"TFF's {function.__name__} takes Keras 2 only. Give a Keras 3 model to "
                f"simple_fedavg.build_fed_avg; or install fedlean's extra [keras2], set "
                f"TF_USE_LEGACY_KERAS=1, and build the model with tf.keras."
            )
        return function(*args, **kwargs)

    return checked
