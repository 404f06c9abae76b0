"""Turns the flags of the downlink into a distributor, and `--lean` into the flags it stands for."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import compression
from experiments import lean, models
from experiments.config import train_flags
from experiments.config.contradictions import OF_MATRICES
from experiments.config.train_flags import Settings
from experiments.runs import personal, user_parts
from fed_core.errors import UserError
from fed_data import FederatedData
from simple_fedavg.clients import local_layers
from simple_fedavg.keras_model import keras_setup

_CHANGE_BITS, _SUBSPACE_BITS = 1, 4
# A flag that replaces a part of the recipe also takes away the recipe's settings for that part.
_SETTINGS_OF = {
    "compression": ["bits"],
    "downlink": ["downlink_bits", "last_copy"],
    "downlink_codec": ["downlink_bits"],
    "server_optimizer": ["server_momentum", "server_learning_rate"],
}


def distributor(settings: Settings) -> Any:
    """Returns the `distributor` of `build_fed_avg`; None for the plain broadcast."""
    bits, seed, name = settings.downlink_bits, settings.random_seed, settings.downlink_codec
    change, last_copy = settings.downlink == "change", bool(settings.last_copy)
    if name is None:
        if not bits:
            return None
        return compression.build_downlink(bits, change=change, last_copy=last_copy, seed=seed)
    codec = _codec(settings, name, {"bits": bits} if bits else {})
    if change:
        return compression.ChangeDistributor(codec, last_copy=last_copy, seed=seed)
    return compression.CompressedDistributor(codec, seed=seed)


def _codec(settings: Settings, name: str, budget: dict[str, float]) -> compression.Codec:
    if plugin := settings.plugins().get("downlink_codec"):
        return user_parts.codec(plugin, budget)
    codecs = {key: row for key, row in compression.METHODS.items() if row.is_codec}
    if name not in codecs:
        raise UserError(
            f"--downlink_codec must be one of {', '.join(codecs)} or module:function, not {name!r}."
        )
    if budget and "bits" not in codecs[name].options:
        raise UserError(f"--downlink_codec={name} has no budget to set: remove --downlink_bits.")
    return codecs[name].make(**codecs[name].options | budget)


def shared(settings: Settings, data: FederatedData, model: models.Choice) -> list[Any]:
    """Returns the shared trainable weights, initialized from a fixed seed."""
    built = keras_setup.build(local_layers.with_fresh_names(model.model_fn), data.input_spec[0], 0)
    layers = personal.layers(settings)
    local = set(map(id, local_layers.local_variables(built, layers) if layers else ()))
    return [weight for weight in built.trainable_weights if id(weight) not in local]


def defaults(settings: Settings, data: FederatedData, cohort: int) -> dict[str, Any]:
    """Returns the values for the downlink's unset flags."""
    if settings.downlink != "change":
        return {}
    bits = _SUBSPACE_BITS if settings.subspace else _CHANGE_BITS
    return {
        "downlink_bits": None if settings.downlink_codec else bits,
        "last_copy": lean.keeps_copies(cohort, _population(settings, data)),
    }


def lean_flags(
    settings: Settings, trainable: Sequence[Any], cohort: int, data: FederatedData | None
) -> dict[str, Any]:
    """Returns the values that `--lean` gives the flags which the command left unset.

    With no data yet, they are only good for checking the other flags.
    """
    of_matrices = settings.replay == "covariance" or settings.compression in OF_MATRICES
    whole = settings.subspace == 0 or of_matrices
    parts = lean.recipe(
        trainable,
        cohort=cohort,
        population=_population(settings, data) if data else cohort,
        examples=sum(labels.size for _, labels in data.clients.values()) if data else 1,
        uploads=settings.expected_clients_per_round,
        subspace=not whole,
    )._asdict()
    if settings.dp != "none":  # Privacy has a clip of its own.
        del parts["clip_norm"]
    parts["recent_average"] = not settings.cycle_average
    if settings.bits:
        parts["compression"] = "eden"
    unset = train_flags.defaults()
    own = {
        name: getattr(settings, name)
        for name in [*parts, *_SETTINGS_OF]
        if name in settings.given or getattr(settings, name) != unset[name]
    }
    replaced = [name for name in _SETTINGS_OF if name in own and own[name] != parts.get(name)]
    taken = {*own, *(setting for name in replaced for setting in _SETTINGS_OF[name])}
    return {name: value for name, value in parts.items() if name not in taken and value is not None}


def _population(settings: Settings, data: FederatedData) -> float:
    """Returns the effective population: the number of equal clients that would return as often."""
    if settings.dp == "client":  # A copy shows when its client last took part.
        return sys.maxsize
    if settings.cohort != "by_size":
        return len(data.clients)
    sizes = np.float64([len(labels) for _, labels in data.clients.values()])
    return float(sizes.sum() ** 2 / np.square(sizes).sum())
