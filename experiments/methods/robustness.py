"""Turns the flags of robust aggregation and of attacks into their parts."""

import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import scipy.stats

import simple_fedavg
from experiments import models
from experiments.config import fields
from experiments.config.settings import Plan, Settings
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_data import FederatedData
from simple_fedavg import ATTACKS, MIXINGS, ROBUST_RULES
from simple_fedavg.keras_model import keras_setup

_USUAL_SHARE = 0.2
_COVERED_COHORTS = 0.999
_LEAST_VOTES = 3  # Of fewer, no attacker is a minority.

_log = logging.getLogger(__name__)


def check(given: Settings) -> None:
    """Refuses names that no table has."""
    tables = {"mixing": [*MIXINGS], "attack": ["none", *ATTACKS]}
    tables |= {"aggregator": [*ROBUST_RULES, "mean", "module:function"]} if given.is_robust else {}
    for flag, names in tables.items():
        if (value := getattr(given, flag)) not in names:
            raise UserError(f"--{flag} must be {fields.one_of(names)}, not {value!r}.")


def defaults(
    given: Settings, data: FederatedData, model: models.Choice, cohort: int
) -> dict[str, Any]:
    """Returns the defaults that follow the rule, the attack and the cohort."""
    found = {"attackers": _USUAL_SHARE, "attack_strength": getattr(attack(given), "strength", None)}
    if make := ROBUST_RULES.get(str(given.aggregator)):
        if _uses_tolerance(given, data, model):
            found["tolerated_attackers"] = _share_of_cohort(_USUAL_SHARE, len(data.clients), cohort)
        if make().server_rate != 1:
            found["server_learning_rate"] = make().server_rate
    return found


def _check_tolerance(plan: Plan, data: FederatedData, model: models.Choice) -> None:
    """Refuses `--tolerated_attackers` where it would change nothing."""
    if "tolerated_attackers" in plan.set_by_user and not _uses_tolerance(plan, data, model):
        rules = " or ".join(name for name, make in ROBUST_RULES.items() if make().counts_attackers)
        raise UserError(
            f"--tolerated_attackers has no effect on --aggregator={plan.aggregator}, for a "
            f"model without BatchNorm. Remove it, add --mixing=nnm, or use {rules}."
        )


def _uses_tolerance(given: Settings, data: FederatedData, model: models.Choice) -> bool:
    """Whether the robust rule, its mixing, or the limits on a model's statistics read f."""
    if ROBUST_RULES[str(given.aggregator)]().counts_attackers or given.mixing == "nnm":
        return True
    built = keras_setup.build(model.model_fn, data.input_spec[0], 0)
    return not all(weight.trainable for weight in built.weights)  # A frozen layer's still says so.


def _share_of_cohort(share: float, population: int, cohort: int) -> float:
    """Returns the share of attackers that nearly every cohort stays within, up to a half."""
    cohort, attackers = min(cohort, population), int(share * population + 0.5)
    most = scipy.stats.hypergeom.ppf(_COVERED_COHORTS, population, attackers, cohort)
    return min(math.floor(1e4 * most / cohort + 1e-9) / 1e4, 0.5)


def aggregator(
    plan: Plan, inner: tff.aggregators.AggregationFactory | None
) -> simple_fedavg.RobustFactory:
    """Returns the robust aggregator around `inner`."""
    size = {"size": plan.bucket_size} if plan.mixing == "bucketing" else {}
    return simple_fedavg.RobustFactory(
        ROBUST_RULES[str(plan.aggregator)](),
        inner,
        tolerance=_USUAL_SHARE if plan.tolerated_attackers is None else plan.tolerated_attackers,
        mixing=MIXINGS[plan.mixing](**size),
        seed=plan.random_seed,
    )


def attack(given: Settings) -> simple_fedavg.Attack | None:
    """Returns what the attackers do."""
    if given.attack == "none":
        return None
    make = ATTACKS[given.attack]
    if given.attack_strength is None:
        return make()
    if "strength" not in inspect.signature(make).parameters:
        raise UserError(f"--attack={given.attack} has no strength: remove --attack_strength.")
    return make(strength=given.attack_strength)


def forgery(plan: Plan) -> simple_fedavg.Attack | None:
    """Returns the attack if it forges updates; None if there is none, or it only changes labels."""
    chosen = attack(plan)
    return chosen if chosen and chosen.forges else None


def attackers(plan: Plan, data: FederatedData) -> simple_fedavg.Attackers | None:
    """Returns who attacks."""
    if plan.attack == "none":
        return None
    try:
        return simple_fedavg.Attackers(data.clients, plan.attackers, seed=plan.random_seed)
    except UserError as error:
        raise UserError(f"--attackers: {error}") from None


def check_data(plan: Plan, data: FederatedData, model: models.Choice) -> None:
    """Refuses a share that gives no attacker, and too few buckets. Warns of excess attackers."""
    _check_tolerance(plan, data, model)
    cohort, size = plan.train_clients_per_round, plan.bucket_size
    if plan.mixing == "bucketing" and math.ceil(cohort / size) < _LEAST_VOTES:
        raise UserError(
            f"--bucket_size={size} leaves a cohort of {cohort} fewer than {_LEAST_VOTES} buckets, "
            f"so the rule would withstand no attacker. Use smaller buckets, a larger cohort or "
            f"--mixing=nnm."
        )
    tolerated, share = plan.tolerated_attackers, plan.attackers
    if attackers(plan, data) and tolerated is not None and share > max(tolerated, _USUAL_SHARE):
        _log.warning("--attackers=%g is above --tolerated_attackers=%g.", share, tolerated)


class Adversary:
    """Applies a run's attack, if it has one, to its clients' rows and to its cohorts."""

    def __init__(self, plan: Plan, data: FederatedData) -> None:
        self.attackers, self._attack = attackers(plan, data), attack(plan)
        self._num_classes = data.num_classes

    def relabel(self, clients: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the rows that these clients train on."""
        if not (self.attackers and self._attack):
            return clients
        return self.attackers.relabel(self._attack, clients, self._num_classes)

    def mark(self, cohort: simple_fedavg.Cohort) -> simple_fedavg.Cohort:
        """Returns the cohort as the process needs it."""
        forges = self._attack and self._attack.forges
        return self.attackers.mark(cohort) if self.attackers and forges else cohort
