"""Builds a user's Keras model from a seed, and adapts its layers while fedlean traces them."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fed_core import seeds
from fed_core.compat import autograph, keras_internals, private
from fed_core.errors import UserError
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import gelu, norms, recurrent, sequence_layers

_CONVOLUTIONS = keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D


def build(model_fn: Callable[[], keras.Model], features: Any, seed: int | None) -> keras.Model:
    """Returns the model, built for batches of the specs `features`."""
    if isinstance(model_fn, keras.Model) or not callable(model_fn):
        raise UserError("model_fn must be a function that returns a Keras model.")
    unseeded = seeds.check(seed) is None
    with contextlib.nullcontext() if unseeded else keras_internals.seeded(int(seed or 0)):
        model = checked(model_fn(), "model_fn")
        if not all(layer.built for layer in private.layers_of(model)):
            call_to_build(model, lambda batch: model(batch, training=False), features)
    return model


def checked(model: object, origin: str) -> keras.Model:
    """Returns a Keras 3 model, and refuses anything else that `origin` has given."""
    if isinstance(model, keras.Model):
        return model
    if any(kind.__module__.startswith("tf_keras") for kind in type(model).__mro__):
        raise UserError(
            f"{origin} gave a Keras 2 model, and fedlean takes Keras 3. Build it with "
            f"`import keras`, in place of tf_keras or tf.keras."
        )
    raise UserError(f"{origin} gave a {type(model).__name__}, not a keras.Model.")


def call_to_build(model: keras.Model, function: Callable[..., Any], *specs: Any) -> None:
    """Calls `function` on one batch of these specs, so that Keras creates the variables it uses.

    Where an example's shape is not fixed, as a sequence's length, the function is only traced. Any
    length chosen here could be too short for a convolution, or too long for a table of positions.
    """

    def zeros(spec: tf.TensorSpec) -> tf.Tensor:
        return tf.zeros([size or 1 for size in spec.shape], spec.dtype)

    def traced(*args: Any) -> None:
        function(*args)

    if all(spec.shape[1:].is_fully_defined() for spec in tf.nest.flatten(specs)):
        function(*tf.nest.map_structure(zeros, specs))
    else:
        with adapted(model):
            tf.function(traced, autograph=False).get_concrete_function(*specs)


@contextlib.contextmanager
def adapted(model: keras.Model) -> Iterator[None]:
    """Within the block, the model's layers use ops that every runtime has, and fewer of them."""
    with contextlib.ExitStack() as stack:
        for layer in private.layers_of(model):
            changes = _portable(layer) | norms.short_form(layer) | recurrent.short_gradients(layer)
            changes |= sequence_layers.other_call(layer) | gelu.short_form(layer)
            if not is_stock(layer.call):
                changes["call"] = autograph.converted(layer.call)
            stack.enter_context(attributes(layer, changes))
        yield


@contextlib.contextmanager
def attributes(owner: object, changes: Mapping[str, Any]) -> Iterator[None]:
    """Sets attributes of one object within the block, unseen by Keras's tracking."""
    own = vars(owner)
    before = {name: own[name] for name in changes if name in own}
    own.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del own[name]
        own.update(before)


def is_stock(code: object) -> bool:
    """Tells whether a class or a function is from Keras, KerasHub, TensorFlow or fedlean."""
    package = (getattr(getattr(code, "func", code), "__module__", None) or "").partition(".")[0]
    return package in ("keras", "keras_hub", "tensorflow", "simple_fedavg", "experiments")


def arranged(features: Any, model: keras.Model) -> Any:
    """Returns named features in the order of the model's inputs. Keras goes by that order alone."""
    inputs = model.input if hasattr(model, "output_names") else None
    if isinstance(inputs, dict) and isinstance(features, dict) and inputs.keys() == features.keys():
        kind = collections.OrderedDict if isinstance(inputs, collections.OrderedDict) else dict
        return kind((name, features[name]) for name in inputs)
    return features


def _portable(layer: keras.Layer) -> dict[str, Any]:
    """Keeps a layer from using cuDNN's recurrent kernels, or XLA for a grouped convolution."""
    if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
        return {"use_cudnn": False}
    if isinstance(layer, _CONVOLUTIONS) and layer.groups > 1:
        return {"convolution_op": functools.partial(_by_groups, layer)}
    return {}


def _by_groups(layer: keras.Layer, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    axis = -1 if layer.data_format == "channels_last" else -1 - layer.rank
    parts = tf.split(inputs, layer.groups, axis), tf.split(kernel, layer.groups, -1)
    return tf.concat([type(layer).convolution_op(layer, *pair) for pair in zip(*parts)], axis)
