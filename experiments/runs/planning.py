"""Fills in a run's unset options from its data and its model, and refuses what the data lacks."""

import logging
import math
from typing import Any

from experiments import models
from experiments.config.settings import Plan, Settings
from experiments.folders import judging
from experiments.methods import (
    budgets,
    class_weights,
    downlinks,
    optimizers,
    personal,
    privacy,
    rates,
    robustness,
)
from experiments.runs import large_data
from fed_core.errors import UserError
from fed_data import FederatedData
from fed_data.phrases import listing

_COHORT, _ROUNDS_PER_EVAL, _ROUNDS_PER_BLOCK = 32, 10, 5

_log = logging.getLogger(__name__)


def resolve(given: Settings, data: FederatedData, model: models.Choice) -> Plan:
    """Returns the plan, in which each unset option has the default for this data."""
    cohort = given.train_clients_per_round or min(_COHORT, len(data.clients))
    if given.lean:
        trainable, setup = (
            downlinks.shared(given, data, model),
            data.setup_bytes + model.fitted_bytes,
        )
        shapes = [weight.shape for weight in trainable]
        affordable = budgets.visit_bytes(given, cohort, len(data.clients), setup, shapes)
        given = given.with_values(downlinks.lean_values(given, trainable, cohort, data, affordable))
    weights = given.class_weights or class_weights.default(given, data, model)
    model = class_weights.model_defaults(weights, data, privacy.model_defaults(given, data, model))
    blocks, rounds = len(data.blocks), budgets.most_rounds(given)
    if "total_rounds" not in given.set_by_user:
        rounds = max(rounds, blocks * (given.rounds_per_block or 1))
    visit = given.rounds_per_block or max(1, min(_ROUNDS_PER_BLOCK, rounds // max(blocks, 1)))
    defaults: dict[str, Any] = {
        "model": model.name,
        "metric": given.metric or judging.default_metric(data),
        "class_weights": weights,
        "train_clients_per_round": cohort,
        "client_epochs_per_round": 1,
        "batch_size": model.batch_size,
        "rounds_per_block": visit,
        "rounds_per_eval": min(_ROUNDS_PER_EVAL, visit) if blocks else _ROUNDS_PER_EVAL,
        "schedule_rounds": rounds,  # A run that is extended keeps it.
        **optimizers.defaults(given, data, model),
        **downlinks.defaults(given, data, cohort),
        **robustness.defaults(given, data, model, cohort),
        **privacy.defaults(given, data),
    }
    unset = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    plan = Plan.of(given.with_values(unset | {"total_rounds": rounds}))
    return privacy.calibrated(plan, given, data)


def check(plan: Plan, data: FederatedData, model: models.Choice) -> None:
    """Refuses a plan that this data cannot serve."""
    judging.check_metric(plan.metric, data, plan.positive_class)
    rates.check(plan)
    personal.check(plan, data)
    large_data.check(plan, data)
    if (cohort := plan.train_clients_per_round) > len(data.clients):
        raise UserError(
            f"--train_clients_per_round is {cohort}, but there are only {len(data.clients)} "
            f"clients with training rows."
        )
    if (plan.expected_clients_per_round or 0) > cohort:
        _log.warning("--expected_clients_per_round is above the cohort of %d: all upload.", cohort)
    robustness.check_data(plan, data, model)


def check_new(plan: Plan, data: FederatedData) -> None:
    """Refuses options that have no effect on this data. A run that has begun with them goes on."""
    visit, count = plan.rounds_per_block, len(data.blocks)
    if idle := data.blocks[math.ceil(plan.total_rounds / visit) :]:
        fewer = "lower --rounds_per_block" if visit > 1 else "use fewer blocks"
        raise UserError(
            f"In --total_rounds={plan.total_rounds}, with --rounds_per_block={visit}, "
            f"{len(idle)} of the {count} blocks would never train: "
            f"{listing(block.name for block in idle)}. Give --total_rounds={count * visit} or "
            f"more, or {fewer}."
        )
    everyone = plan.train_clients_per_round == len(data.clients)
    if plan.cohort != "uniform" and everyone and plan.dp != "client":
        raise UserError(
            f"--cohort={plan.cohort} has no effect, as all {len(data.clients)} clients are in "
            f"every round. Remove it, or lower --train_clients_per_round."
        )
    largest = max(len(labels) for _, labels in data.clients.values())
    one_step = plan.client_epochs_per_round == 1 and plan.batch_size >= largest
    if plan.proximal_strength and one_step and not (plan.client_steps_per_round or plan.baseline):
        raise UserError(
            f"--proximal_strength needs more than one local step, and --batch_size="
            f"{plan.batch_size} holds any client's rows. Raise --client_epochs_per_round."
        )
