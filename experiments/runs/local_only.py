"""The baseline in which every client trains a model of its own, and nothing is sent."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from experiments.runs import scoring
from fed_core import weights as arithmetic
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_core.tables import format_bytes
from fed_data import FederatedData
from fed_data.federated_data import Rows
from simple_fedavg.training.scores import as_personal, pooled_scores
from simple_fedavg.training.sinks import Row

_MAX_BYTES = 4e9


class Process:
    """Trains each client alone with a given process. Its state is a list, one for each client."""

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


class Scorer(scoring.PersonalScorer):
    """Scores each client's model on its own held-out rows, or on the central test set if none."""

    def __init__(
        self,
        personal_evaluation: Callable[..., Mapping[str, Any]],
        data: FederatedData,
        evaluation: tff.Computation,
        block_metric: str,
        batch_size: int,
    ) -> None:
        def by_id(states: list[Any]) -> dict[str, Any]:
            return dict(zip(data.clients, (state.global_model_weights for state in states)))

        def own(states: list[Any], ids: list[str]) -> Iterator[Any]:
            return map(by_id(states).__getitem__, ids)

        super().__init__(
            personal_evaluation, own, data, evaluation, block_metric, batch_size, by_id
        )
        self._own = data.client_test.keys() <= data.clients.keys() and bool(data.client_test)

    def by_client(self, state: Any) -> Mapping[str, Any]:
        self(state)
        return self._tested and {"clients": self._tested["clients"] | as_personal(self._tested)}

    def _held_out(self, state: Any, weights: Any) -> Row:
        if not self._own:
            return scoring.Scorer._held_out(self, state, weights)
        personal = self._personal(state)
        self.confusion = self._tested["pooled"].get("confusion")
        row = {name.removeprefix("personal_"): score for name, score in personal.items()}
        if self._data.validation and "validation_loss" not in row:
            row |= pooled_scores(self._central(weights, self._data.validation), "validation")
        return row | personal

    def _central(self, weights: Any, rows: Rows) -> Mapping[str, Any]:
        central = super()._central
        results = [central(own, rows)["pooled"] for own in weights.values()]
        return {"pooled": {key: np.mean([r[key] for r in results], 0) for key in results[0]}}


def _joined(tables: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
