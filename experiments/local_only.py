"""The baseline in which every client trains a model of its own, and nothing is sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from experiments import scoring
from fed_core import weights as arithmetic
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_core.tables import format_bytes
from fed_data import FederatedData
from fed_data.data import Rows
from simple_fedavg.scores import pooled_scores
from simple_fedavg.sinks import Row

_MAX_BYTES = 4e9


class Process:
    """Runs a process on cohorts of one. Its state is a list: that process's for each client."""

    def __init__(self, process: Any, first_state: Any, data: FederatedData) -> None:
        self._process, self._first_state = process, first_state
        self._index = {name: i for i, name in enumerate(data.clients)}
        size = len(self._index) * arithmetic.num_bytes(first_state.global_model_weights)
        if size > _MAX_BYTES:
            raise UserError(
                f"--baseline=local_only would hold {format_bytes(size)} of models; the limit is "
                f"{format_bytes(_MAX_BYTES)}. Use a smaller model or fewer clients."
            )

    def initialize(self) -> list[Any]:
        """Every client starts from the same weights."""
        return [self._first_state] * len(self._index)

    def next(self, states: list[Any], clients: Sequence[tuple[str, Any]]) -> Any:
        """Trains each of `clients`, given as its id and its batches."""
        states, reports = list(states), []
        for name, batches in clients:
            output = self._process.next(states[self._index[name]], [batches])
            states[self._index[name]] = output.state
            reports.append(output.metrics["clients"])
        each = _joined(reports)
        valid = each["valid"]
        loss = (
            np.average(each["loss"][valid], weights=each["examples"][valid]) if any(valid) else None
        )
        metrics = {
            "train": {"loss": np.float32(loss)},
            "model_updated": valid.any(),
            "clients_dropped": np.sum(~valid),
            "clients": each,
        }
        return tff.learning.templates.LearningProcessOutput(states, metrics)


class Scorer(scoring.Scorer):
    """Scores each model on its client's own test rows; with a central test set, each on all."""

    def __init__(self, data: FederatedData, evaluation: tff.Computation) -> None:
        by_id = lambda states: dict(zip(data.clients, (s.global_model_weights for s in states)))
        super().__init__(data, evaluation, by_id)
        self._own = data.client_test.keys() <= data.clients.keys() and bool(data.client_test)

    def by_client(self, state: Any) -> Mapping[str, Any]:
        return self._on_own(self.weights(state)) if self._own else {}

    def _test(self, weights: Any) -> Row:
        if not self._own:
            return super()._test(weights)
        return pooled_scores(_pooled(self._on_own(weights)["clients"], scoring.chance(self._data)))

    def _central(self, weights: Any, rows: Rows) -> Mapping[str, Any]:
        central = super()._central
        results = [central(own, rows)["pooled"] for own in weights.values()]
        return {"pooled": {key: np.mean([r[key] for r in results]) for key in results[0]}}

    def _on_own(self, weights: Any) -> Mapping[str, Any]:
        tests = self._data.client_test.items()
        return {"clients": _joined([self._on(weights[n], [rows])["clients"] for n, rows in tests])}


def _joined(tables: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}


def _pooled(clients: Mapping[str, np.ndarray], chance: float) -> Mapping[str, Any]:
    """Pools by example. An AUC cannot be pooled from the clients' own, so there is none."""
    mean = lambda values: np.average(values, weights=clients["num_examples"])
    pooled = {key: mean(clients[key]) for key in ("loss", "accuracy", "mae") if key in clients}
    if "rmse" in clients:
        pooled["rmse"] = np.sqrt(mean(clients["rmse"] ** 2))
        pooled["r2"] = 1 - (pooled["rmse"] / chance) ** 2 if chance else np.nan
    return {"pooled": pooled}
