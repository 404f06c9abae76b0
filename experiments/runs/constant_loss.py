"""Computes the chance level of a custom loss: what the best constant prediction scores."""

from collections.abc import Callable

import numpy as np
import scipy.optimize

import fed_runtime
from experiments import models
from experiments.folders import several_outputs
from experiments.models import objectives
from experiments.runs import scoring
from fed_core.imports import tf
from fed_data import FederatedData, lazy_images
from fed_data.federated_data import Rows
from simple_fedavg.keras_model import keras_loss

_FITTED_LABELS = 2_000  # The constant is fitted to about this many test labels, and scored on all.
_MAX_STEPS = 50
_ACTIVATIONS = {
    "LogSoftmax": tf.nn.log_softmax,
    "Sigmoid": tf.sigmoid,
    "Softmax": tf.nn.softmax,
    "Tanh": tf.tanh,
}


def chances(data: FederatedData, choice: models.Choice) -> dict[str, float]:
    """Returns what replaces `judging.chances`, if the model is compiled or has a `compute_loss`.

    `loss` is the test loss of the best constant that is found. For regression, `loss_perfect` is
    that of the targets themselves, which is not 0 for a loss such as Poisson's.
    """
    if not choice.brings_loss:
        return {}
    model = choice.model_fn()
    own_method = keras_loss.overrides(model, "compute_loss")
    example = model(data.test[0][:1])
    compute = keras_loss.KerasLoss(model, choice.loss)
    penalty = 0 if own_method else float(sum(model.losses))  # A constant needs no weights.
    ending = objectives.ending(model, data.input_spec[0]) if data.num_classes else ""
    activation = _ACTIVATIONS.get(ending, tf.identity)

    def loss(rows: Rows, prediction: tf.Tensor) -> tf.Tensor:
        x, y = map(tf.constant, rows)
        outputs = tf.broadcast_to(tf.cast(prediction, example.dtype), [len(y), *example.shape[1:]])
        return tf.cast(tf.reduce_mean(compute(x, y, outputs)), tf.float64) - penalty

    def test_loss(predict: Callable[[Rows], tf.Tensor]) -> float:
        each = [
            (loss(batch, predict(batch)), len(batch[1]))
            for piece in scoring.pieces(data.test)
            for batch in fed_runtime.batched(piece, scoring.BATCH_SIZE)
        ]
        losses, sizes = zip(*each)
        return float(np.average(losses, weights=sizes))

    labels = len(data.test[1]) if data.has_several_outputs else data.test[1].size
    most = (
        min(_FITTED_LABELS, lazy_images.piece_rows(data.test[0]))
        if data.is_lazy
        else _FITTED_LABELS
    )
    stride = -(-labels // most)
    sample = data.test[0][::stride], data.test[1][::stride]
    starts = _usual_constants(data, example.shape[-1])
    fitted = [_minimize(lambda c: loss(sample, activation(c)), start) for start in starts]

    def constant_loss(constant: np.ndarray) -> float:
        return test_loss(lambda _: activation(constant))

    found = {"loss": float(np.nanmin([constant_loss(each) for each in (*starts, *fitted)]))}
    if data.task == "regression":
        perfect = test_loss(lambda batch: batch[1])
        found |= {"loss_perfect": perfect} if perfect < found["loss"] else {}
    return found


def _usual_constants(data: FederatedData, width: int) -> list[np.ndarray]:
    """Returns the targets' mean, or the classes' shares both as logits and as they are."""
    if data.has_several_outputs:
        means = several_outputs.sample(data).mean(0)
        shares = means.clip(1e-9, 1 - 1e-9)
        return [np.log(shares / (1 - shares)), shares] if data.is_multilabel else [means]
    labels = data.test[1].ravel()
    if data.task == "regression":
        return [labels.mean(dtype=float, keepdims=True)]
    shares = np.maximum(np.bincount(labels, minlength=data.num_classes) / len(labels), 1e-9)
    return [np.log(shares), shares] if width > 1 else [np.diff(np.log(shares)), shares[1:]]


def _minimize(function: Callable[[tf.Tensor], tf.Tensor], start: np.ndarray) -> np.ndarray:
    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        variable = tf.Variable(point)
        with tf.GradientTape() as tape:
            value = function(variable)
        return float(value), tape.gradient(value, variable, unconnected_gradients="zero").numpy()

    options = {"maxfun": _MAX_STEPS}
    return scipy.optimize.minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", options=options
    ).x
