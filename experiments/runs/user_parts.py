"""Builds the parts of a round that a user gave as `module:function`, and refuses wrong ones."""

from collections.abc import Mapping
from typing import Any

import compression
import simple_fedavg
from compression.codec import checked_codec
from experiments import contracts, models
from experiments.config.plugins import Plugin
from experiments.models import objectives, user_losses
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf, tff
from fed_data import FederatedData
from simple_fedavg.keras_model import keras_loss


def codec(plugin: Plugin, flags: Mapping[str, Any]) -> compression.Codec:
    """Returns the user's codec, given the codec flags that are set. It must work in a graph."""
    with plugin.blamed():
        made = checked_codec(plugin.bound(required=flags)())
    sample = [tf.reshape(tf.range(6.0), [2, 3])]
    try:
        tf.function(lambda x: made.decode(made.encode(x, [0, 0]), x), autograph=False)(sample)
    except Exception as error:
        raise UserError(
            f"{plugin} fails on a 2 x 3 tensor, in a graph ({cause(error)}). "
            f"compression.check_codec(codec) shows where."
        ) from None
    return made


def rule(plugin: Plugin, num_clients: int, seed: int) -> simple_fedavg.ClientRule:
    """Returns the user's algorithm, for a population of this size."""
    with plugin.blamed():
        made = plugin.bound(offered={"num_clients": num_clients, "seed": seed})()
        contracts.check_rule(made)
    return made


def aggregator(plugin: Plugin, inner: Any, seed: int) -> tff.aggregators.AggregationFactory:
    """Returns the user's aggregator; `inner` is what the flags ask for, or None for the mean."""
    offered = {"inner": simple_fedavg.MeanFactory(), "seed": seed}
    with plugin.blamed():
        return plugin.bound(offered=offered, required={"inner": inner} if inner else {})()


def optimizer(plugin: Plugin, learning_rate: float) -> tff.learning.optimizers.Optimizer:
    """Returns the user's optimizer, at this rate."""
    with plugin.blamed():
        made = plugin.bound(required={"learning_rate": learning_rate})()
        contracts.check_optimizer(made)
    return made


def loss(plugin: Plugin, data: FederatedData, choice: models.Choice) -> keras.losses.Loss:
    """Returns the user's loss, fitted to the data's labels and the model's outputs."""
    model, (x, y) = choice.model_fn(), (part[:8] for part in data.test)
    outputs = model(x)
    offered: dict[str, Any] = {"num_classes": data.num_classes, "data": data}
    if data.task == "classification":
        offered["from_logits"] = objectives.of_model(model, data)[0].get_config()["from_logits"]
    if {"y_true", "y_pred"} <= set(plugin.parameters()):
        raise UserError(
            f"{plugin} must return a loss, not be one: name a function that returns it."
        )
    with plugin.blamed():
        made = plugin.bound(offered=offered)()
        if made is None:
            raise UserError("It must return a loss, not None.")
        expects = made.get_config().get("from_logits") if hasattr(made, "get_config") else None
        if expects not in (None, logits := offered.get("from_logits", expects)):
            raise UserError(f"The loss must have from_logits={logits}, to fit the model's outputs.")
        made = user_losses.fitted(made, model, data, f"{plugin} gives")
        contracts.check_loss(made, y, outputs)
    check_takes_loss(str(plugin), choice, data, made)
    return made


def check_takes_loss(origin: str, choice: models.Choice, data: FederatedData, given: Any) -> None:
    """Refuses a model whose `compute_loss` would ignore `given`, or on which that fails."""
    model, (x, y), calls = choice.model_fn(), (part[:8] for part in data.test), []
    outputs = model(x)

    def probe(labels: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        calls.append(True)
        return predictions

    keras_loss.KerasLoss(model, probe)(x, tf.constant(y), outputs)
    if not calls:
        raise UserError(
            f"{origin} would be ignored: the model's compute_loss never calls super().compute_loss."
        )
    keras_loss.KerasLoss(model, given)(x, tf.constant(y), outputs)
