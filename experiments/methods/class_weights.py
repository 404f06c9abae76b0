"""Turns `--class_weights` into the loss that clients descend."""

import dataclasses

import simple_fedavg
from experiments import models
from experiments.config.plugins import Plugin
from experiments.config.settings import Settings
from experiments.folders import judging
from experiments.methods import user_parts
from fed_core.errors import UserError
from fed_core.imports import keras
from fed_data import FederatedData

_DOMINANT = 0.9  # Beside a class with this share of the rows, the others are seldom predicted.
_FEWEST_ROWS = 10  # To weight a smaller class would only amplify its noise.
_LARGEST_STEP = 0.4  # The clients' rate times the largest weight. Far more diverges.


def default(given: Settings, data: FederatedData, model: models.Choice) -> str:
    """Returns "balanced" for a table that one class dominates, and otherwise "none".

    A user's own loss or weights are left as they are, and so is a run that is judged by accuracy or
    loss, which weights make worse. A private run may not count its labels.
    """
    is_own = given.loss is not None or model.brings_loss or data.sample_weights
    if is_own or given.dp != "none" or given.metric in ("accuracy", "loss"):
        return "none"
    if data.kind != "table" or data.task != "classification" or data.is_multilabel:
        return "none"
    # All the rows count, so that every seed and split of the same data is trained alike.
    counts = judging.class_counts_of_all_rows(data)
    is_dominated = counts.max() >= _DOMINANT * counts.sum() and counts.min() >= _FEWEST_ROWS
    return "balanced" if is_dominated else "none"


def model_defaults(weights: str, data: FederatedData, model: models.Choice) -> models.Choice:
    """Returns a table's model with a default rate that its rarest class's weight allows."""
    if weights == "none" or data.kind != "table" or data.task != "classification":
        return model
    counts = judging.class_counts_of_all_rows(data)
    largest = counts.mean() / max(counts.min(), _FEWEST_ROWS)
    rate = min(model.learning_rate, float(f"{_LARGEST_STEP / largest:.1g}"))
    return dataclasses.replace(model, learning_rate=rate)


def loss(
    weighting: str, plugin: Plugin | None, data: FederatedData, model: models.Choice
) -> keras.losses.Loss:
    """Returns the model's loss or that of `--loss`, with any weights. Scores keep the model's."""
    loss = user_parts.loss(plugin, data, model) if plugin else model.loss
    if weighting == "none":
        return loss
    if data.task != "classification":
        raise UserError(f"--class_weights needs one class for each label, not {data.task}.")
    if data.is_multilabel:
        raise UserError("--class_weights needs one class a row, not several labels. Remove it.")
    labels = (y for _, y in data.clients.values())
    weights = simple_fedavg.balanced_class_weights(labels, data.num_classes)
    weighted = simple_fedavg.ClassWeightedLoss(loss, weights)
    if plugin or model.is_users:
        user_parts.check_takes_loss("--class_weights", model, data, weighted)
    return weighted
