"""Makes the parts of TFF 0.87 that cannot work on a current stack say so when they are used."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import tensorflow as tf

_NEEDS_KERAS_2 = (
    "takes Keras 2 only. Give a Keras 3 model to simple_fedavg.build_fed_avg; or install "
    "fedlean's extra [keras2], set TF_USE_LEGACY_KERAS=1, and build the model with tf.keras."
)
_NEEDS_OLD_JAX = "needs JAX 0.4, which cannot be installed here. Use tff.tensorflow.computation."


def refuse_what_cannot_work(tff: ModuleType) -> None:
    """Replaces each such function where it is public, and where TFF's own modules call it."""
    models = tff.learning.models
    _replace(tff.jax, "computation", _refusal("tff.jax.computation", _NEEDS_OLD_JAX))
    for name in ("from_keras_model", "functional_model_from_keras"):
        _replace(models, name, _only_for_keras_2(getattr(models, name)))
    for name in ("from_keras_model_and_layers", "from_keras_model_and_variables"):
        method = getattr(models.ReconstructionModel, name)
        setattr(models.ReconstructionModel, name, staticmethod(_only_for_keras_2(method)))


def _replace(package: ModuleType, name: str, replacement: Callable) -> None:
    original = getattr(package, name)
    for module in (package, *vars(package).values()):
        if isinstance(module, ModuleType) and vars(module).get(name) is original:
            setattr(module, name, replacement)


def _refusal(name: str, reason: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{name} {reason}")

    return refuse


def _only_for_keras_2(function: Callable) -> Callable:
    @functools.wraps(function)
    def checked(keras_model: Any, *args: Any, **kwargs: Any) -> Any:
        import keras

        if tf.keras.Model is keras.Model or isinstance(keras_model, keras.Model):
            raise NotImplementedError(f"TFF's {function.__name__} {_NEEDS_KERAS_2}")
        return function(keras_model, *args, **kwargs)

    return checked
