"""Turns the flags of robust aggregation and of attacks into their parts."""

import inspect
import logging
import math
from collections.abc import Mapping
from typing import Any

import scipy.stats

import simple_fedavg
from experiments import models
from experiments.config.train_flags import Settings
from fed_core.errors import UserError
from fed_data import FederatedData
from simple_fedavg import ATTACKS, MIXINGS, ROBUST_RULES, combinations
from simple_fedavg.keras_model import keras_setup

# These affect only the cohorts, so one traced process serves all their values.
FLAGS = ("attackers",)
_USUAL_SHARE = 0.2
_COVERED_COHORTS = 0.999
_LEAST_VOTES = 3  # Of fewer, no attacker is a minority.

_log = logging.getLogger(__name__)


def check(settings: Settings) -> None:
    """Refuses names that no table has, and flags that the chosen names do not take."""
    if "aggregator" not in settings.plugins():
        _require_name("aggregator", settings.aggregator, ["mean", *ROBUST_RULES], "module:function")
    _require_name("mixing", settings.mixing, [*MIXINGS])
    _require_name("attack", settings.attack, ["none", *ATTACKS])
    if settings.aggregator not in ROBUST_RULES:
        given = {"mixing": settings.mixing != "none"}
        given["tolerated_attackers"] = settings.tolerated_attackers is not None
        for name in filter(given.get, given):
            raise UserError(f"--{name} needs a robust rule, such as --aggregator=trimmed_mean.")
    elif settings.lean and not ROBUST_RULES[settings.aggregator]().takes_codec:
        raise UserError(f"--aggregator={settings.aggregator} has its own code: remove --lean.")
    attack(settings)


def _require_name(flag: str, value: str, names: list[str], *others: str) -> None:
    if value not in names:
        *choices, last = *names, *others
        raise UserError(f"--{flag} must be {', '.join(choices)} or {last}, not {value!r}.")


def defaults(
    given: Settings, data: FederatedData, model: models.Choice, cohort: int
) -> dict[str, Any]:
    """Returns the defaults that follow the rule, the attack and the cohort."""
    found: dict[str, Any] = {}
    if given.attack != "none":
        found["attackers"] = _USUAL_SHARE
        found["attack_strength"] = getattr(attack(given), "strength", None)
    if make := ROBUST_RULES.get(given.aggregator):
        if _uses_tolerance(given, data, model):
            found["tolerated_attackers"] = _share_of_cohort(_USUAL_SHARE, len(data.clients), cohort)
        if make().server_rate != 1:
            found["server_learning_rate"] = make().server_rate
    return found


def check_tolerance(settings: Settings, data: FederatedData, model: models.Choice) -> None:
    """Refuses `--tolerated_attackers` where it would change nothing."""
    if "tolerated_attackers" in settings.given and not _uses_tolerance(settings, data, model):
        rules = " or ".join(name for name, make in ROBUST_RULES.items() if make().counts_attackers)
        raise UserError(
            f"--tolerated_attackers has no effect on --aggregator={settings.aggregator}, for a "
            f"model without BatchNorm. Remove it, add --mixing=nnm, or use {rules}."
        )


def _uses_tolerance(settings: Settings, data: FederatedData, model: models.Choice) -> bool:
    """Whether the robust rule, its mixing, or the limits on a model's statistics read f."""
    if ROBUST_RULES[settings.aggregator]().counts_attackers or settings.mixing == "nnm":
        return True
    built = keras_setup.build(model.model_fn, data.input_spec[0], 0)
    return not all(weight.trainable for weight in built.weights)  # A frozen layer's still says so.


def _share_of_cohort(share: float, population: int, cohort: int) -> float:
    """Returns the share of attackers that nearly every cohort stays within, up to a half."""
    cohort, attackers = min(cohort, population), int(share * population + 0.5)
    most = scipy.stats.hypergeom.ppf(_COVERED_COHORTS, population, attackers, cohort)
    return min(math.floor(1e4 * most / cohort + 1e-9) / 1e4, 0.5)


def aggregator(settings: Settings, inner: Any) -> Any:
    """Returns the robust aggregator around `inner`; or `inner` itself if no rule is asked for."""
    if settings.aggregator not in ROBUST_RULES:
        return inner
    size = {"size": settings.bucket_size} if settings.mixing == "bucketing" else {}
    tolerance = settings.tolerated_attackers
    robust = simple_fedavg.RobustFactory(
        ROBUST_RULES[settings.aggregator](),
        inner,
        tolerance=_USUAL_SHARE if tolerance is None else tolerance,
        mixing=MIXINGS[settings.mixing](**size),
        seed=settings.random_seed,
    )
    combinations.check_uplink(robust)
    return robust


def attack(settings: Settings) -> simple_fedavg.Attack | None:
    """Returns what the attackers do."""
    if settings.attack == "none":
        return None
    make = ATTACKS[settings.attack]
    if settings.attack_strength is None:
        return make()
    if "strength" not in inspect.signature(make).parameters:
        raise UserError(f"--attack={settings.attack} has no strength: remove --attack_strength.")
    return make(strength=settings.attack_strength)


def forgery(settings: Settings) -> simple_fedavg.Attack | None:
    """Returns the attack if it forges updates; None if there is none, or it only changes labels."""
    chosen = attack(settings)
    return chosen if chosen and chosen.forges else None


def attackers(settings: Settings, data: FederatedData) -> simple_fedavg.Attackers | None:
    """Returns who attacks."""
    if settings.attack == "none":
        return None
    try:
        share = settings.attackers or 0
        return simple_fedavg.Attackers(data.clients, share, seed=settings.random_seed)
    except UserError as error:
        raise UserError(f"--attackers: {error}") from None


def check_attackers(settings: Settings, data: FederatedData) -> None:
    """Refuses a share that gives no attacker, and too few buckets. Warns of excess attackers."""
    cohort, size = settings.train_clients_per_round or 1, settings.bucket_size
    if settings.mixing == "bucketing" and math.ceil(cohort / size) < _LEAST_VOTES:
        raise UserError(
            f"--bucket_size={size} leaves a cohort of {cohort} fewer than {_LEAST_VOTES} buckets, "
            f"so the rule would withstand no attacker. Use smaller buckets, a larger cohort or "
            f"--mixing=nnm."
        )
    tolerated, share = settings.tolerated_attackers, settings.attackers or 0
    if attackers(settings, data) and tolerated is not None and share > max(tolerated, _USUAL_SHARE):
        _log.warning("--attackers=%g is above --tolerated_attackers=%g.", share, tolerated)


class Adversary:
    """Applies a run's attack, if it has one, to its clients' rows and to its cohorts."""

    def __init__(self, settings: Settings, data: FederatedData) -> None:
        self.attackers, self._attack = attackers(settings, data), attack(settings)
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
