"""The sum of a batch's gradients, each example's clipped to one L2 norm.

A dense layer's gradient for one example is the outer product aδᵀ of its input and its output's
gradient, whose norm is ‖a‖‖δ‖ (Goodfellow, Efficient Per-Example Gradient Computations, 2015). So a
model of such layers needs one pass over the batch. Any other model is run on one example at a
time, so that no layer and no loss can let one row change another's gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fed_core import products, weights
from fed_core.compat import private
from fed_core.imports import keras, tf
from simple_fedavg.keras_model import keras_loss, keras_setup
from simple_fedavg.keras_model.pure_model import ModelWeights, Pass, PureModel, Tally

# Keras's own layers that treat each row alone. Those with trainable weights must be dense.
_ROW_BY_ROW = """
    Activation Add Concatenate Dense Dropout ELU Flatten Functional GaussianNoise Identity
    InputLayer LeakyReLU Multiply Normalization ReLU Rescaling Reshape Sequential Softmax""".split()  # noqa: SIM905
# Keras's own losses that have one term for each row. Others, such as Dice, pool the batch.
_LOSSES_BY_ROW = """
    binary_crossentropy binary_focal_crossentropy categorical_crossentropy
    categorical_focal_crossentropy categorical_hinge hinge huber kl_divergence log_cosh
    mean_absolute_error mean_absolute_percentage_error mean_squared_error
    mean_squared_logarithmic_error poisson sparse_categorical_crossentropy squared_hinge""".split()  # noqa: SIM905


class _NotDenseError(Exception):
    """A weight is not used exactly once, by a dense layer on a rank-2 input."""


def trace(model: PureModel, plain: Callable[..., Any], clip_norm: float) -> Callable[..., Pass]:
    """Returns (weights, tally, batch, seed) -> a `Pass` with the sum of the clipped gradients.

    An example whose gradient is not finite adds nothing. `plain` is the model's training pass. It
    is given `seed + i` for the i-th example.
    """
    if _keeps_rows_apart(model):
        try:
            differentiate = functools.partial(_dense_factors, clip_norm)
            at_once, _ = model.trace(training=True, differentiate=differentiate)
            return lambda *args: _summed(at_once(*args, ())[0])
        except _NotDenseError:
            pass
    return functools.partial(_one_by_one, model, plain, clip_norm)


def _keeps_rows_apart(model: PureModel) -> bool:
    """Tells whether the loss is known to be a mean of terms that depend on one row each."""
    keras_model = model.keras_model
    layers = private.layers_of(keras_model)
    # A functional model also has operations that are not layers, such as `keras.ops.mean`.
    operations = [each for layer in layers for each in getattr(layer, "operations", ())]
    return (
        all(map(_treats_rows_alone, [*layers, *operations]))
        and not keras_loss.overrides(keras_model, "compute_loss")
        and all(map(_is_mean_of_rows, model.losses))
    )


def _treats_rows_alone(layer: keras.Operation) -> bool:
    return (
        type(layer).__module__.startswith("keras.src.")
        and isinstance(layer, keras.Layer)
        and type(layer).__name__ in _ROW_BY_ROW
        and keras_setup.is_stock(getattr(layer, "activation", tf.identity))
        and getattr(layer, "axis", -1) in (-1, (-1,))
        and layer.activity_regularizer is None
    )


def _is_mean_of_rows(loss: keras.losses.Loss) -> bool:
    if loss.reduction not in ("mean", "sum_over_batch_size"):
        return False
    if vars(type(loss)).get("row_by_row", False):
        return True
    function = getattr(loss, "fn", None)
    known = [getattr(keras.losses, name) for name in _LOSSES_BY_ROW]
    if not type(loss).__module__.startswith("keras.") or function not in known:
        return False
    # With `ignore_class`, each row's share of the mean depends on how many others are ignored.
    settings = loss.get_config()
    return settings.get("ignore_class") is None and settings.get("axis", -1) == -1


def _summed(result: Pass) -> Pass:
    """Multiplies out `_dense_factors`. Rounded up to TF32, a clipped row would pass the clip."""
    sums = (
        products.sum_of_outer_products(*each) if isinstance(each, tuple) else each
        for each in result.gradients
    )
    return result._replace(gradients=tuple(sums))


def _dense_factors(
    clip_norm: float, tape: tf.GradientTape, loss: tf.Tensor, trainable: Sequence[tf.Tensor], _: Any
) -> tuple[tf.Tensor | tuple[tf.Tensor, tf.Tensor], ...]:
    """Returns each bias's sum of clipped gradients, and each kernel's as its two factors."""
    users = [_only_user(weight) for weight in trainable]
    inputs = [op.inputs[0] if op.type == "MatMul" else None for op in users]
    count = tf.cast(tf.shape(users[0].outputs[0])[0], loss.dtype)  # Undoes the loss's mean.
    outputs = [op.outputs[0] for op in users]
    deltas = tape.gradient(loss, outputs, count, unconnected_gradients="zero")

    def squares(rows: tf.Tensor | None) -> Any:
        return 1 if rows is None else tf.reduce_sum(tf.square(tf.cast(rows, tf.float64)), 1)

    norms = tf.sqrt(tf.add_n([squares(a) * squares(delta) for a, delta in zip(inputs, deltas)]))
    finite = tf.math.is_finite(norms)[:, tf.newaxis]
    factors = (clip_norm / tf.maximum(norms, clip_norm))[:, tf.newaxis]

    def gradient(a: tf.Tensor | None, delta: tf.Tensor) -> tf.Tensor | tuple[tf.Tensor, tf.Tensor]:
        zero = tf.zeros([], delta.dtype)
        delta = tf.where(finite, delta * tf.cast(factors, delta.dtype), zero)
        return tf.reduce_sum(delta, 0) if a is None else (tf.where(finite, a, zero), delta)

    return tuple(map(gradient, inputs, deltas))


def _only_user(weight: tf.Tensor) -> tf.Operation:
    users = weight.consumers()
    if len(users) != 1 or users[0].type not in ("MatMul", "BiasAdd"):
        raise _NotDenseError
    if users[0].inputs[1] is not weight or users[0].outputs[0].shape.rank != 2:
        raise _NotDenseError
    return users[0]


def _one_by_one(
    model: PureModel,
    plain: Callable[..., Any],
    clip_norm: float,
    current: ModelWeights,
    tally: Tally,
    batch: Any,
    seed: tf.Tensor,
) -> Pass:
    def add(index: tf.Tensor, tally: Tally, total: Any) -> tuple:
        example = tf.nest.map_structure(lambda part: tf.gather(part, [index]), batch)
        # The loss scale is reset, or one example could affect the others by lowering it.
        own_seed, scale = seed + tf.cast(index, tf.int64), model.loss_scale()
        (tally, gradients, _), _ = plain(current, tally, example, own_seed, scale)
        norm = weights.norm(gradients)
        factor = clip_norm / tf.maximum(norm, clip_norm)
        added = lambda: weights.add(total, weights.scale(gradients, factor))
        return index + 1, tally, tf.cond(tf.math.is_finite(norm), added, lambda: total)

    count = tf.shape(tf.nest.flatten(batch)[0])[0]
    start = tf.constant(0), tally, weights.zeros_like(tuple(current.trainable))
    _, tally, total = tf.while_loop(lambda index, *_: index < count, add, start)
    return Pass(tally, total, ())
