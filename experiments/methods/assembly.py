"""Puts a plan's methods together, and checks them as `build_fed_avg` does, in the user's words."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import compression
import simple_fedavg
from experiments.config import plugins, training_options
from experiments.config.settings import OPTIONS, Plan, Settings
from experiments.methods import (
    downlinks,
    optimizers,
    personal,
    privacy,
    rates,
    robustness,
    uplink,
    user_parts,
)
from fed_core.errors import UserError
from fed_core.imports import tff
from simple_fedavg import combinations

# Which methods go together depends on none of these, so they stand in before the data is read.
_BEFORE_DATA = {
    **dict.fromkeys(["train_clients_per_round", "batch_size", "rounds_per_block"], 32),
    **dict.fromkeys(["client_learning_rate", "server_learning_rate", "noise_multiplier"], 0.1),
    **{"clip_norm": 1.0, "weight_decay": 0.0},
}
# The options that choose the part in each of the check's roles, where they have another name.
_OF_ROLE = {
    "algorithm": ("algorithm", "keep_client_optimizer"),
    "buffer": ("buffer_size",),
    "codec": ("compression", "error_feedback"),
    "ditto_strength": ("personalize",),
    "privacy": ("dp",),
    "sampler": ("expected_clients_per_round",),
}


class Population(NamedTuple):
    """What a method may know of the clients. `total_weight` is for cohorts drawn by size."""

    num_clients: int = 32
    total_weight: float | None = None
    num_blocks: int = 2


def arguments(plan: Plan, population: Population) -> dict[str, Any]:
    """Returns the keywords of `build_fed_avg`.

    Rates are left to the first state, so that one process serves a grid of them.
    """
    offered, aggregator = population._asdict() | {"seed": plan.random_seed}, _aggregator(plan)
    if type(aggregator) is compression.CompressedMeanFactory and _is_scallion(plan):
        error = aggregator.distortion().error if aggregator.codec.unbiased else 0
        offered |= {"codec": aggregator.codec, "damping": round(1 / (1 + error), 4)}
    return {
        "algorithm": simple_fedavg.KeptOptimizer()
        if plan.keep_client_optimizer
        else user_parts.rule(_algorithm(plan), offered),
        "client_optimizer": optimizers.of_clients(plan, 1.0),
        "server_optimizer": optimizers.of_server(plan, population.num_blocks),
        "distributor": downlinks.distributor(plan),
        "subspace": plan.subspace or None,
        "client_weighting": plan.client_weighting,
        "proximal_strength": plan.proximal_strength,
        "weight_decay": optimizers.gradient_decay(plan),
        "attack": robustness.forgery(plan),
        "local_layers": personal.layers(plan),
        "ditto_strength": plan.ditto_strength if plan.personalize == "ditto" else None,
        "seed": plan.random_seed,
        **privacy.arguments(plan, aggregator),
    }


def check(given: Settings) -> None:
    """Refuses unknown methods, broken plug-ins, and methods that conflict. It needs no data."""
    if given.loss is not None and "loss" not in given.plugins:
        raise UserError(f"--loss must be module:function, not {given.loss!r}.")
    robustness.check(given)
    privacy.check(given)
    lean = downlinks.lean_values(given, [], 32, None) if given.lean else {}
    unset = {name: value for name, value in _BEFORE_DATA.items() if getattr(given, name) is None}
    plan = Plan.of(given.with_values(unset | lean | {"random_seed": 0}))
    every = plan.plugins | ({} if plan.algorithm == "fedavg" else {"algorithm": _algorithm(plan)})
    plugins.check_options(tuple(plan.option or ()), list(every.values()))
    with in_user_words(plan):
        found = arguments(plan, Population())
        methods = combinations.Methods(
            found["algorithm"],
            found["client_optimizer"],
            found["server_optimizer"],
            found["aggregator"],
            found["attack"],
            has_subspace=bool(plan.subspace),
            has_local_layers=bool(found["local_layers"]),
            has_ditto=plan.personalize == "ditto",
            has_dp_sgd=plan.dp == "example",
            has_relay=plan.downlink == "relay",
            has_buffer=bool(plan.buffer_size),
            has_probabilities=plan.cohort == "by_size",
        )
        if plugin := plan.plugins.get("aggregator"):
            user_parts.check_aggregator(plugin, found["aggregator"])
        combinations.check(methods)
    for side in ("client", "server"):
        if f"{side}_optimizer" in plan.plugins:
            rates.check_optimizer(plan, side, found[f"{side}_optimizer"])


@contextlib.contextmanager
def in_user_words(plan: Plan) -> Iterator[None]:
    """Words a conflict in the block by what the user typed: `--lean`, not the codec that it is."""
    try:
        yield
    except combinations.Conflict as conflict:
        names: dict[str, str] = {}
        for role in conflict.roles:
            chosen = _OF_ROLE.get(role, (role,))
            typed = [plan.typed(n) for n in chosen if getattr(plan, n) != OPTIONS[n].default]
            names |= {role: " with ".join(typed)} if typed else {}
        raise UserError(conflict.worded(names)) from None


def _algorithm(plan: Plan) -> plugins.Plugin:
    name = "scallion" if _is_scallion(plan) else str(plan.algorithm)
    row = training_options.ALGORITHMS.get(name, plan.algorithm)
    return plugins.Plugin("algorithm", row, tuple(plan.option or ()))


def _is_scallion(plan: Plan) -> bool:
    is_coded = plan.compression != "none"
    return plan.algorithm == "scallion" or (plan.algorithm == "scaffold" and is_coded)


def _aggregator(plan: Plan) -> tff.aggregators.AggregationFactory | None:
    """Returns the user's aggregator or a robust one around the uplink; None for the plain mean."""
    inner = uplink.aggregator(plan)
    if plugin := plan.plugins.get("aggregator"):
        return user_parts.aggregator(plugin, inner, plan.random_seed)
    return robustness.aggregator(plan, inner) if plan.is_robust else inner
