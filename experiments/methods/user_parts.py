"""Builds the parts of a round that a user brought, and refuses wrong ones."""

from collections.abc import Callable, Mapping
from typing import Any

import compression
import fed_runtime
import simple_fedavg
from compression.codec import checked_codec
from experiments import contracts, fingerprints, models
from experiments.config import objects, plugins
from experiments.config.plugins import Plugin
from experiments.models import objectives, user_losses
from fed_core.errors import UserError, cause
from fed_core.imports import keras, tf, tff
from fed_data import FederatedData
from simple_fedavg.keras_model import keras_loss

_passed: set[str] = set()  # The fingerprints of the checks that need not be made again.


def _check(contract: Callable[[Any], None], part: object) -> None:
    if (key := fingerprints.fingerprint((contract, part))) not in _passed:
        contract(part)
        _passed.add(key)


def codec(plugin: Plugin, flags: Mapping[str, Any]) -> compression.Codec:
    """Returns the user's codec, given the codec flags that are set. It must work in a graph."""
    with plugin.blamed():
        made = checked_codec(plugin.bound(required=flags)())
    try:
        _check(_round_trip, made)
    except Exception as error:
        raise UserError(
            f"{plugin} fails on a 2 x 3 tensor, in a graph ({cause(error)}). "
            f"compression.check_codec(codec) shows where."
        ) from None
    return made


def _round_trip(made: compression.Codec) -> None:
    sample = [tf.reshape(tf.range(6.0), [2, 3])]
    tf.function(lambda x: made.decode(made.encode(x, [0, 0]), x), autograph=False)(sample)


def rule(plugin: Plugin, offered: Mapping[str, object]) -> simple_fedavg.ClientRule:
    """Returns an algorithm, given those of the `offered` arguments that it takes."""
    with plugin.blamed():
        made = plugin.bound(offered=offered)()
        if not type(made).__module__.startswith("simple_fedavg."):
            _check(contracts.check_rule, made)
    return made


def check_aggregator(plugin: Plugin, made: tff.aggregators.AggregationFactory) -> None:
    """Checks the user's aggregator by running it."""
    with plugin.blamed(), fed_runtime.LocalContext("CPU:0"):
        _check(contracts.check_aggregator, made)


def aggregator(
    plugin: Plugin, inner: tff.aggregators.AggregationFactory | None, seed: int
) -> tff.aggregators.AggregationFactory:
    """Returns the user's aggregator; `inner` is what the flags ask for, or None for the mean."""
    offered = {"inner": simple_fedavg.MeanFactory(), "seed": seed}
    with plugin.blamed():
        return plugin.bound(offered=offered, required={"inner": inner} if inner else {})()


def optimizer(plugin: Plugin, learning_rate: float) -> tff.learning.optimizers.Optimizer:
    """Returns the user's optimizer, at this rate."""
    with plugin.blamed():
        rate = {} if objects.is_built(plugin.value) else {"learning_rate": learning_rate}
        _check(contracts.check_optimizer, made := plugin.bound(required=rate)())
    return made


def loss(plugin: Plugin, data: FederatedData, choice: models.Choice) -> keras.losses.Loss:
    """Returns the user's loss, fitted to the data's labels and the model's outputs."""
    model, (x, y) = choice.model_fn(), (part[:8] for part in data.test)
    outputs = model(x)
    offered: dict[str, Any] = {"num_classes": data.num_classes, "data": data}
    if data.task == "classification":
        offered["from_logits"] = objectives.of_model(model, data)[0].get_config()["from_logits"]
    is_loss = plugin.parameters()[:2] in (["y_true", "y_pred"], ["labels", "outputs"])
    with plugin.blamed():
        if is_loss and (
            options := list(filter(plugin.takes, plugins.option_values(plugin.options)))
        ):
            raise UserError(f"To take --option={options[0]}, it must return a loss, not be one.")
        made = plugin.function if is_loss else plugin.bound(offered=offered)()
        if made is None:
            raise UserError("It must return a loss, not None.")
        expects = made.get_config().get("from_logits") if hasattr(made, "get_config") else None
        if expects not in (None, logits := offered.get("from_logits", expects)):
            raise UserError(f"The loss must have from_logits={logits}, to fit the model's outputs.")
        made = user_losses.fitted(made, model, data, f"{plugin} gives")
        contracts.check_loss(made, y, outputs)
    check_takes_loss(str(plugin), choice, data, made)
    return made


def check_takes_loss(
    origin: str, choice: models.Choice, data: FederatedData, given: keras.losses.Loss
) -> None:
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
