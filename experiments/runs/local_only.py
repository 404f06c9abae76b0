"""The baseline in which every client trains a model of its own, and nothing is sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import fed_runtime
from experiments import models
from experiments.runs import scoring
from fed_core import weights as arithmetic
from fed_core.errors import UserError
from fed_core.imports import tf, tff
from fed_core.tables import format_bytes
from fed_data import FederatedData
from fed_data.federated_data import Rows
from simple_fedavg.training.scores import pooled_scores
from simple_fedavg.training.sinks import Row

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

    def __init__(
        self,
        data: FederatedData,
        evaluation: tff.Computation,
        block_metric: str,
        model: models.Choice,
    ) -> None:
        by_id = lambda states: dict(zip(data.clients, (s.global_model_weights for s in states)))
        super().__init__(data, evaluation, block_metric, by_id)
        self._model = model.model_fn()
        self._metrics = scoring.build_metrics(data, model)

        @tf.function(input_signature=data.input_spec, autograph=False)
        def add(x: tf.Tensor, y: tf.Tensor) -> None:
            outputs = self._model(x, training=False)
            for metric in self._metrics:
                metric.update_state(y, outputs)

        self._add = add
        self._own = data.client_test.keys() <= data.clients.keys() and bool(data.client_test)

    def by_client(self, state: Any) -> Mapping[str, Any]:
        return self._on_own(self.weights(state)) if self._own else {}

    def _test(self, weights: Any) -> Row:
        if not self._own:
            return super()._test(weights)
        clients = self._on_own(weights)["clients"]
        loss = np.average(clients["loss"], weights=clients["num_examples"])
        return pooled_scores({"pooled": {"loss": loss, **self._pooled(weights)}})

    def _pooled(self, weights: Any) -> Row:
        """Scores all models' predictions together: the clients' own AUCs cannot be pooled."""
        variables = [*self._model.trainable_weights, *self._model.non_trainable_weights]
        for variable in (variable for metric in self._metrics for variable in metric.variables):
            variable.assign(tf.zeros_like(variable))
        for name, rows in self._data.client_test.items():
            own = [*weights[name].trainable, *weights[name].non_trainable]
            tf.keras.backend.batch_set_value(zip(variables, own))
            for x, y in fed_runtime.batched(rows, scoring.BATCH_SIZE):
                self._add(x, y)
        return {metric.name: metric.result() for metric in self._metrics}

    def _central(self, weights: Any, rows: Rows) -> Mapping[str, Any]:
        central = super()._central
        results = [central(own, rows)["pooled"] for own in weights.values()]
        return {"pooled": {key: np.mean([r[key] for r in results]) for key in results[0]}}

    def _on_own(self, weights: Any) -> Mapping[str, Any]:
        tests = self._data.client_test.items()
        return {"clients": _joined([self._on(weights[n], [rows])["clients"] for n, rows in tests])}


def _joined(tables: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
    return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
