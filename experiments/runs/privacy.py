"""Turns `--dp` into defaults, an account and a mechanism."""

import dataclasses
import logging
import math
import statistics
from pathlib import Path
from typing import Any

import simple_fedavg
from experiments import models
from experiments.config.train_flags import Settings
from experiments.runs.schedule import Schedule
from fed_core import epsilon, poisson
from fed_core.errors import UserError
from fed_data import FederatedData

_CLIP_NORM, _DELTA = 1.0, 1e-5
_REGRESSION_RATE = 0.01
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


def derived(given: Settings, others: dict[str, Any], data: FederatedData) -> dict[str, Any]:
    """Returns the values of the unset flags of privacy; `others` are those of the other flags."""
    if given.dp == "none":
        return {}
    delta = min(_DELTA, 10.0 ** -len(str(_units(given, data))))
    defaults: dict[str, Any] = {"clip_norm": _CLIP_NORM, "delta": delta}
    found = {name: value for name, value in defaults.items() if getattr(given, name) is None}
    if given.dp == "client":
        implied = {"cohort": "poisson", "client_weighting": "uniform"}
        found |= {name: value for name, value in implied.items() if name not in given.given}
    if given.noise_multiplier is None:
        calibrated = _account(given.with_values(others | found), data)
        found["noise_multiplier"] = calibrated.noise_multiplier
    if given.dp == "example" and given.client_optimizer == "sgd" and not given.client_learning_rate:
        found["client_learning_rate"] = _dp_sgd_rate(given.with_values(others | found), data)
    return found


def account(
    settings: Settings, data: FederatedData, folder: Path
) -> simple_fedavg.PrivacyAccount | None:
    """Returns a private run's account, or None. Refuses a run that would exceed its `--epsilon`."""
    if settings.dp == "none":
        return None
    found = _account(settings, data)
    if (spent := found.epsilon(settings.total_rounds)) > (found.budget or math.inf):
        instead = (
            "remove --noise_multiplier to have it calibrated"
            if "noise_multiplier" in settings.given
            else "choose another --output_dir for a new run, whose ε adds to this one's"
        )
        raise BudgetError(
            f"At noise multiplier {found.noise_multiplier:g}, {settings.total_rounds} rounds "
            f"would pass --epsilon={found.budget:g}. To spend more, give "
            f"--epsilon={epsilon.rounded_up(spent):g} --output_dir={folder}; or {instead}."
        )
    if found.delta * (units := _units(settings, data)) >= 1:
        _log.warning("δ is not below 1/%d, so it allows for a whole %s to leak.", units, found.unit)
    return found


def arguments(settings: Settings, aggregator: Any) -> dict[str, Any]:
    """Returns those arguments of `build_fed_avg` that privacy decides."""
    clip_norm, noise = settings.clip_norm or _CLIP_NORM, settings.noise_multiplier or 0.0
    if settings.dp == "client":
        expected = settings.train_clients_per_round or 1
        private = simple_fedavg.PrivateMeanFactory(clip_norm, noise, expected, aggregator)
        return {"aggregator": private}
    if settings.dp == "example":
        dp_sgd = simple_fedavg.DpSgd(clip_norm, noise, settings.batch_size or 1)
        return {"aggregator": aggregator, "dp_sgd": dp_sgd}
    return {"aggregator": aggregator, "clip_norm": settings.clip_norm}


def _dp_sgd_rate(settings: Any, data: FederatedData) -> float:
    """Returns the rate at which a run's total noise in a weight is about its initial size."""
    work = (
        settings.batch_size,
        settings.client_epochs_per_round or 1,
        settings.client_steps_per_round,
    )
    steps = statistics.mean(poisson.of_rows(len(y), *work).steps for _, y in data.clients.values())
    of_a_step = settings.noise_multiplier * settings.clip_norm / settings.batch_size
    of_the_run = of_a_step * math.sqrt(
        settings.total_rounds * steps / settings.train_clients_per_round
    )
    return float(f"{min(_NOISE_IN_A_WEIGHT / of_the_run, _HIGHEST_RATE / settings.clip_norm):.2g}")


def _units(settings: Settings, data: FederatedData) -> int:
    rows = sum(len(labels) for _, labels in data.clients.values())
    return len(data.clients) if settings.dp == "client" else rows


def _account(settings: Settings, data: FederatedData) -> simple_fedavg.PrivacyAccount:
    rounds = settings.total_rounds
    share = min(1, (settings.train_clients_per_round or 1) / len(data.clients))
    common = {name: getattr(settings, name) for name in ("epsilon", "noise_multiplier", "delta")}
    if settings.dp == "client":
        return simple_fedavg.PrivacyAccount.of_clients(share, rounds, **common)
    return simple_fedavg.PrivacyAccount.of_examples(
        {name: len(labels) for name, (_, labels) in data.clients.items()},
        settings.batch_size or 1,
        rounds,
        epochs=settings.client_epochs_per_round or 1,
        steps=settings.client_steps_per_round,
        cohort=Schedule(settings, data).ids if share < 1 else None,
        **common,
    )
