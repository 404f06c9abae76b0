"""Each client's own model in a run: how it is made, scored and exported."""

import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import fed_runtime
import simple_fedavg
from experiments.config import fields
from experiments.config.settings import Plan, Settings
from fed_core.errors import UserError
from fed_data import FederatedData
from fed_data.phrases import listing
from simple_fedavg.argument_types import Batches
from simple_fedavg.keras_model.pure_model import ModelWeights
from simple_fedavg.process import CohortProcess

_FOLDER = "personal_models"
_FINE_TUNING = 2**32 - 1  # Keeps these draws apart from those of any round.


class Models:
    """Makes the clients' models of local layers, Ditto and fine-tuning.

    Args:
        tune: What `build_fine_tuning` returns, for --personalize=finetune.

    Attributes:
        client_states: The trainer's, which must be set before any state is scored.
    """

    def __init__(
        self, plan: Plan, data: FederatedData, process: CohortProcess, tune: Callable | None
    ) -> None:
        self._plan, self._data, self._process, self._tune = plan, data, process, tune
        self._places = {name: place for place, name in enumerate(data.clients)}
        self._clients = data.training_clients
        self.client_states: Mapping[str, Any] = {}

    def of_clients(self, server_weights: ModelWeights, ids: list[str]) -> Iterator[ModelWeights]:
        """Returns these clients' own weights."""
        own = simple_fedavg.personal_weights(self._process, server_weights, self.client_states, ids)
        return self._tune(own, map(self._batches, ids)) if self._tune else own

    def shared(self, server_weights: ModelWeights) -> ModelWeights:
        """Returns the one model that is scored and exported beside the clients' own."""
        if not layers(self._plan):
            return server_weights
        sizes = {name: len(y) for name, (_, y) in self._data.clients.items()}
        return simple_fedavg.with_mean_local_layers(
            self._process, server_weights, self.client_states, sizes
        )

    def _batches(self, name: str) -> Batches:
        plan, no_rows = self._plan, tuple(part[:0] for part in next(iter(self._clients.values())))
        return fed_runtime.batched(
            self._clients.get(name, no_rows),
            plan.batch_size,
            epochs=plan.finetune_epochs,
            shuffle_seed=[plan.random_seed, _FINE_TUNING, self._places.get(name, 0)],
        )


def layers(given: Settings) -> int | list[str] | None:
    """Returns --local_layers as `build_fed_avg` takes it."""
    text = str(given.local_layers or 0).strip()
    try:
        return int(text) or None
    except ValueError:
        return fields.split(text)


def check(plan: Plan, data: FederatedData) -> None:
    """Refuses personal models that could not be scored, and the export of unknown clients."""
    if plan.is_personal and not data.client_test.keys() & data.clients.keys():
        flag = "--local_layers" if layers(plan) else "--personalize"
        raise UserError(
            f"{flag} scores each client's model on its own test rows, but no client that trains "
            f"has any. Use --split=random or ordered, or test data that names the same clients."
        )
    if unknown := [name for name in _exported(plan, data) if name not in data.clients]:
        raise UserError(
            f"--export_clients names {unknown[0]!r}, but the clients that train are "
            f"{listing(map(repr, data.clients))}. Name some of those, or all."
        )


def export_paths(plan: Plan, data: FederatedData, folder: Path) -> dict[str, Path]:
    """Returns the file of each client that --export_clients names. Ids are quoted as in a URL."""
    return {
        name: folder / _FOLDER / f"client_{urllib.parse.quote(name, safe='')}.keras"
        for name in _exported(plan, data)
    }


def exported_earlier(data: FederatedData, folder: Path) -> dict[str, Path]:
    """Returns the files that an earlier command exported, which a longer run must renew."""
    paths = sorted((folder / _FOLDER).glob("client_*.keras"))
    named = {urllib.parse.unquote(path.stem.removeprefix("client_")): path for path in paths}
    return {name: path for name, path in named.items() if name in data.clients}


def _exported(plan: Plan, data: FederatedData) -> list[str]:
    text = str(plan.export_clients or "")
    return list(data.clients) if text == "all" else fields.split(text)
