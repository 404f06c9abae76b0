"""Turns the flags of the downlink into a distributor, and `--lean` into the flags it stands for."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import compression
from experiments import lean, models
from experiments.config.settings import OPTIONS, Plan, Settings
from experiments.methods import personal, user_parts
from fed_core.errors import UserError
from fed_core.imports import keras
from fed_data import FederatedData
from simple_fedavg.clients import local_layers
from simple_fedavg.downlink import Distributor
from simple_fedavg.keras_model import keras_setup
from simple_fedavg.relay import Relay

_OF_MATRICES = ("lowrank", "powersgd")  # The codecs that factor each layer's matrix.
_CHANGE_BITS, _SUBSPACE_BITS = 1, 4
# A flag that replaces a part of the recipe also takes away the recipe's plan for that part.
_SETTINGS_OF = {
    "compression": ["bits", "tolerance"],
    "bits": ["tolerance"],
    "downlink": ["downlink_bits", "downlink_tolerance", "last_copy"],
    "downlink_bits": ["downlink_tolerance"],
    "downlink_codec": ["downlink_bits", "downlink_tolerance"],
    "server_optimizer": ["server_momentum", "server_learning_rate"],
}


def distributor(plan: Plan) -> Distributor | Relay | None:
    """Returns the `distributor` of `build_fed_avg`; None for the plain broadcast."""
    if plan.downlink == "relay":
        return Relay()
    bits, seed, name = plan.downlink_bits, plan.random_seed, plan.downlink_codec
    change, last_copy = plan.downlink == "change", bool(plan.last_copy)
    if name is None:
        if not bits:
            return None
        tolerance = plan.downlink_tolerance or 0.0
        return compression.build_downlink(
            bits, change=change, tolerance=tolerance, last_copy=last_copy, seed=seed
        )
    codec = _codec(plan, str(name), {"bits": bits} if bits else {})
    if change:
        return compression.ChangeDistributor(codec, last_copy=last_copy, seed=seed)
    return compression.CompressedDistributor(codec, seed=seed)


def _codec(plan: Plan, name: str, budget: dict[str, float]) -> compression.Codec:
    if plugin := plan.plugins.get("downlink_codec"):
        return user_parts.codec(plugin, budget)
    codecs = {key: row for key, row in compression.METHODS.items() if row.is_codec}
    if name not in codecs:
        raise UserError(
            f"--downlink_codec must be one of {', '.join(codecs)} or module:function, not {name!r}."
        )
    if budget and "bits" not in codecs[name].options:
        raise UserError(f"--downlink_codec={name} has no budget to set: remove --downlink_bits.")
    return codecs[name].make(**codecs[name].options | budget)


def shared(given: Settings, data: FederatedData, model: models.Choice) -> list[keras.Variable]:
    """Returns the shared trainable weights, initialized from a fixed seed."""
    built = keras_setup.build(local_layers.with_fresh_names(model.model_fn), data.input_spec[0], 0)
    layers = personal.layers(given)
    local = set(map(id, local_layers.local_variables(built, layers) if layers else ()))
    return [weight for weight in built.trainable_weights if id(weight) not in local]


def defaults(given: Settings, data: FederatedData, cohort: int) -> dict[str, Any]:
    """Returns the values for the downlink's unset flags."""
    if given.downlink != "change":
        return {}
    bits = _SUBSPACE_BITS if given.subspace else _CHANGE_BITS
    return {
        "downlink_bits": None if given.downlink_codec else bits,
        "last_copy": lean.keeps_copies(cohort, _population(given, data)),
    }


def lean_values(
    given: Settings,
    trainable: Sequence[keras.Variable],
    cohort: int,
    data: FederatedData | None,
    visit_bytes: float = math.inf,
) -> dict[str, Any]:
    """Returns the values that `--lean` gives the flags which the command left unset.

    With no data yet, they are only good for checking the other flags.
    """
    is_whole = given.replay == "covariance" or given.compression in _OF_MATRICES
    is_whole |= given.algorithm in ("scaffold", "scallion")
    as_mean = given.dp != "client" and not given.is_robust and given.error_feedback == "none"
    parts = lean.recipe(
        trainable,
        cohort=cohort,
        population=_population(given, data) if data else cohort,
        examples=sum(labels.size for _, labels in data.clients.values()) if data else 1,
        uploads=given.expected_clients_per_round or given.buffer_size,
        subspace=not (is_whole or given.tolerance) if given.subspace is None else given.subspace,
        visit_bytes=visit_bytes,
        as_mean=as_mean,
    )._asdict()
    if given.dp != "none":  # Privacy has a clip of its own.
        del parts["clip_norm"]
    if given.buffer_size:  # Staleness acts as momentum does, and both together overshoot.
        parts = {name: value for name, value in parts.items() if not name.startswith("server_")}
    parts["recent_average"] = not given.cycle_average
    if given.tolerance or given.bits:
        parts |= {"compression": "lowrank" if given.tolerance else "eden", "tolerance": None}
    own = {
        name: getattr(given, name)
        for name in [*parts, *_SETTINGS_OF]
        if name in given.set_by_user or getattr(given, name) != OPTIONS[name].default
    }
    replaced = [name for name in _SETTINGS_OF if name in own and own[name] != parts.get(name)]
    taken = {*own, *(setting for name in replaced for setting in _SETTINGS_OF[name])}
    return {name: value for name, value in parts.items() if name not in taken and value is not None}


def _population(given: Settings, data: FederatedData) -> float:
    """Returns the effective population: the number of equal clients that would return as often."""
    if given.dp == "client":  # A copy shows when its client last took part.
        return sys.maxsize
    if given.cohort != "by_size":
        return len(data.clients)
    sizes = np.float64([len(labels) for _, labels in data.clients.values()])
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
