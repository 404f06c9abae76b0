"""Turns `--dp` into defaults, an account and a mechanism, and refuses what would leak past it."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import simple_fedavg
from experiments import models
from experiments.config.settings import Plan, Settings
from experiments.folders import private_files
from experiments.methods.schedule import Schedule
from fed_core import epsilon, poisson
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_data import FederatedData

_CLIP_NORM, _DELTA = 1.0, 1e-5
_REGRESSION_RATE = 0.01
_OF_PRIVATE_CLIENTS = {"cohort": "poisson", "client_weighting": "uniform"}
_DP_SGD_BATCHES, _DP_SGD_BATCH_SIZE = 4, 256  # In the smallest client's epoch; and the largest.
_NOISE_IN_A_WEIGHT, _HIGHEST_RATE = 0.07, 0.5

_log = logging.getLogger(__name__)


class BudgetError(UserError):
    """The run would pass its `--epsilon`."""


def model_defaults(given: Settings, data: FederatedData, model: models.Choice) -> models.Choice:
    """Returns the model with a default rate and batch size that depend on no row's values."""
    if given.dp == "example":
        smallest = min(len(labels) for _, labels in data.clients.values())
        size = min(max(smallest // _DP_SGD_BATCHES, model.batch_size), _DP_SGD_BATCH_SIZE)
        model = dataclasses.replace(model, batch_size=size)
    if given.dp != "none" and data.task == "regression":
        return dataclasses.replace(model, learning_rate=_REGRESSION_RATE)
    return model


def defaults(given: Settings, data: FederatedData) -> dict[str, float]:
    """Returns the defaults of the clip and of δ. `calibrated` gives the noise."""
    if given.dp == "none":
        return {"delta": 0.0, "noise_multiplier": 0.0}
    return {"clip_norm": _CLIP_NORM, "delta": min(_DELTA, 10.0 ** -len(str(_units(given, data))))}


def calibrated(plan: Plan, given: Settings, data: FederatedData) -> Plan:
    """Returns the plan with the cohort, the noise and the rate that its privacy calls for."""
    if plan.dp == "client":
        plan = plan.with_values(_OF_PRIVATE_CLIENTS)
    if plan.dp != "none" and given.noise_multiplier is None:
        plan = plan.with_values({"noise_multiplier": _account(plan, data).noise_multiplier})
    if plan.dp == "example" and plan.client_optimizer == "sgd" and not given.client_learning_rate:
        plan = plan.with_values({"client_learning_rate": _dp_sgd_rate(plan, data)})
    return plan


def check(given: Settings) -> None:
    """Refuses values of safe options that are not safe. It needs no data."""
    for applies, reason in _unsafe(given) if given.dp != "none" else ():
        if applies:
            raise UserError(f"With --dp={given.dp}, {reason}.")


def check_data(given: Settings, data: FederatedData) -> None:
    """Refuses what turns out to be unsafe once a private run's data is read."""
    if given.dp != "none" and given.data is not None and data.partition in ("dirichlet", "labels"):
        raise UserError(
            f"With --dp={given.dp}, --partition={data.partition} would assign rows by the labels "
            f"of all rows. Give --client_column or --partition=iid."
        )
    if given.dp != "none" and data.trained_before:
        raise UserError(
            f"With --dp={given.dp}, --model={given.model} has learned from these rows without "
            f"noise. Start from a new model, or from one that was trained on public data."
        )


def _unsafe(given: Settings) -> Iterator[tuple[object, str]]:
    for name, value in _OF_PRIVATE_CLIENTS.items():
        differs = name in given.set_by_user and getattr(given, name) != value
        is_wrong = differs and (given.dp == "client" or getattr(given, name) == "by_size")
        yield is_wrong, f"{given.typed(name)} is not what the account assumes. Use --{name}={value}"
    yield (
        given.task == "reconstruction",
        "--task=reconstruction takes the scale of its targets from the data. Remove it",
    )
    for plugin in given.plugins.values():
        yield (
            "data" in plugin.parameters(),
            f"{plugin} could fit itself to the rows. Remove its parameter data",
        )
    yield (
        private_files.has_guarantee(given.keras_file or ""),
        f"{given.typed('model')} has spent an ε of its own. Extend its run instead",
    )
    yield (
        given.starts_trained and not given.public_model,
        f"whatever {given.typed('model')} has learned is outside the account. Add --public_model "
        f"if its weights and its preprocessing owe nothing to these rows",
    )
    yield (
        given.data is not None and not given.domains,
        "means, scales, categories and classes cannot be taken from --data, as the model would "
        "hold them. Declare them from public knowledge, as in "
        "--domains='age=20:80,sex=f|m,label=no|yes'. Text needs a pretrained --model, and a "
        "label",
    )


def account(plan: Plan, data: FederatedData, folder: Path) -> simple_fedavg.PrivacyAccount | None:
    """Returns a private run's account, or None. Refuses a run that would exceed its `--epsilon`."""
    if plan.dp == "none":
        return None
    found = _account(plan, data)
    if (spent := found.epsilon(plan.total_rounds)) > (found.budget or math.inf):
        instead = (
            "remove --noise_multiplier to have it calibrated"
            if "noise_multiplier" in plan.set_by_user
            else "choose another --output_dir for a new run, whose ε adds to this one's"
        )
        raise BudgetError(
            f"At noise multiplier {found.noise_multiplier:g}, {plan.total_rounds} rounds "
            f"would pass --epsilon={found.budget:g}. To spend more, give "
            f"--epsilon={epsilon.rounded_up(spent):g} --output_dir={folder}; or {instead}."
        )
    if found.delta * (units := _units(plan, data)) >= 1:
        _log.warning("δ is not below 1/%d, so it allows for a whole %s to leak.", units, found.unit)
    return found


def arguments(plan: Plan, aggregator: tff.aggregators.AggregationFactory | None) -> dict[str, Any]:
    """Returns those arguments of `build_fed_avg` that privacy decides."""
    clip_norm, noise = cast(float, plan.clip_norm), plan.noise_multiplier
    if plan.dp == "client":
        expected = plan.train_clients_per_round
        private = simple_fedavg.PrivateMeanFactory(clip_norm, noise, expected, aggregator)
        return {"aggregator": private}
    if plan.dp == "example":
        dp_sgd = simple_fedavg.DpSgd(clip_norm, noise, plan.batch_size)
        return {"aggregator": aggregator, "dp_sgd": dp_sgd}
    return {"aggregator": aggregator, "clip_norm": plan.clip_norm}


def _dp_sgd_rate(plan: Plan, data: FederatedData) -> float:
    """Returns the rate at which a run's total noise in a weight is about its initial size."""
    work = plan.batch_size, plan.client_epochs_per_round, plan.client_steps_per_round
    clip_norm = cast(float, plan.clip_norm)
    steps = statistics.mean(poisson.of_rows(len(y), *work).steps for _, y in data.clients.values())
    of_a_step = plan.noise_multiplier * clip_norm / plan.batch_size
    of_the_run = of_a_step * math.sqrt(plan.total_rounds * steps / plan.train_clients_per_round)
    return float(f"{min(_NOISE_IN_A_WEIGHT / of_the_run, _HIGHEST_RATE / clip_norm):.2g}")


def _units(given: Settings, data: FederatedData) -> int:
    rows = sum(len(labels) for _, labels in data.clients.values())
    return len(data.clients) if given.dp == "client" else rows


def _account(plan: Plan, data: FederatedData) -> simple_fedavg.PrivacyAccount:
    rounds = plan.total_rounds
    share = min(1, (plan.train_clients_per_round) / len(data.clients))
    common = {name: getattr(plan, name) for name in ("epsilon", "noise_multiplier", "delta")}
    if plan.dp == "client":
        return simple_fedavg.PrivacyAccount.of_clients(share, rounds, **common)
    return simple_fedavg.PrivacyAccount.of_examples(
        {name: len(labels) for name, (_, labels) in data.clients.items()},
        plan.batch_size,
        rounds,
        epochs=plan.client_epochs_per_round,
        steps=plan.client_steps_per_round,
        cohort=Schedule(plan, data).ids if share < 1 else None,
        **common,
    )
