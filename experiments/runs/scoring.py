"""The scores of a run: on test and validation rows, by block and by client."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

import fed_runtime
import simple_fedavg
from experiments import models
from experiments.runs import large_data
from fed_core import metrics
from fed_core.imports import tff
from fed_core.padding import PADDING
from fed_data import FederatedData, LazyImages
from fed_data.base_inputs import Subwords
from fed_data.federated_data import Rows
from simple_fedavg.argument_types import MetricsFn
from simple_fedavg.training.scores import as_personal, pooled_scores
from simple_fedavg.training.sinks import Row

BATCH_SIZE = 250
_PIECES = 8  # A central set is scored as this many clients, which run side by side.
_TEXT_PIECES = 4


def metrics_fn(data: FederatedData, model: models.Choice, positive_class: int | None) -> MetricsFn:
    """Returns the function that makes the Keras metrics of the data's task."""
    if data.task == "regression" and data.has_several_outputs:
        scales = np.broadcast_to(data.target_scale, data.num_outputs)
        return functools.partial(simple_fedavg.multi_target_metrics, scales.tolist())
    if data.task == "regression":
        return functools.partial(simple_fedavg.regression_metrics, data.target_scale)
    return functools.partial(
        simple_fedavg.classification_metrics,
        data.num_classes,
        model.probabilities,
        positive_class=positive_class,
        confusion=True,
    )


def pieces(rows: Rows) -> list[Any]:
    """Splits a central set into pieces, which are scored in parallel as clients."""
    if isinstance(rows[0], LazyImages):
        return large_data.pieces(rows)
    count = min(_PIECES, math.ceil(len(rows[1]) / BATCH_SIZE))
    return list(zip(*(np.array_split(part, count) for part in rows)))


class Scorer:
    """Scores the states of one run.

    Attributes:
        notes: The active block, and each block's score when it was last left. Checkpoints keep it.
        confusion: The matrix that goes with the latest test scores, if there is one.
    """

    def __init__(
        self,
        data: FederatedData,
        evaluation: tff.Computation,
        block_metric: str,
        batch_size: int,
        weights: Callable[[Any], Any],
    ) -> None:
        self._block_metric, self._batch_size = block_metric, batch_size
        self._data, self._evaluation, self.weights = data, evaluation, weights
        self._latest: tuple[Any, Row] = (None, {})
        self.notes: dict[str, Any] = {"block": None, "left": {}}
        self.confusion: Any = None

    def __call__(self, state: Any) -> Row:
        """Returns the columns of an evaluation."""
        if self._latest[0] is not state:
            weights = self.weights(state)
            self._latest = state, self._held_out(state, weights) | self._by_block(weights)
        return self._latest[1]

    def forget(self) -> None:
        """Lets go of the state that was scored last, which may be large."""
        self._latest = None, {}

    def by_client(self, state: Any) -> Mapping[str, Any]:
        """Returns the evaluation's result on `client_test`, in its order."""
        return self._on(self.weights(state), list(self._data.client_test.values()))

    def switch(self, state: Any, left: int | None, entered: int) -> None:
        """Records the score of the block that is being left, to measure forgetting later."""
        if left is not None:
            known = self._latest[1] if self._latest[0] is state else {}
            score = known.get(f"block_{left}_{self._block_metric}")
            score = self._block_score(self.weights(state), left) if score is None else score
            self.notes["left"][str(left)] = score
        self.notes["block"] = entered

    def _held_out(self, state: Any, weights: Any) -> Row:
        result = self._central(weights, self._data.test)
        row, self.confusion = pooled_scores(result), result["pooled"].get("confusion")
        if self._data.validation:
            row |= pooled_scores(self._central(weights, self._data.validation), "validation")
        return row

    def _by_block(self, weights: Any) -> Row:
        name = self._block_metric
        scores = {i: self._block_score(weights, i) for i in range(len(self._data.blocks))}
        scores = {i: score for i, score in scores.items() if score is not None}
        if not scores:
            return {}
        sign, left = metrics.sign(name), self.notes["left"]
        forgotten = {
            i: sign * (left[str(i)] - score)
            for i, score in scores.items()
            if left.get(str(i)) is not None and i != self.notes["block"]
        }
        return {
            **{f"block_{i}_{name}": score for i, score in scores.items()},
            f"worst_block_{name}": min(scores.values(), key=lambda score: sign * score),
            "forgetting": float(np.mean(list(forgotten.values()))) if forgotten else None,
            **{f"block_{i}_forgetting": forgotten.get(i) for i in scores},
        }

    def _block_score(self, weights: Any, index: int) -> Any:
        """Returns a block's score, or None if its test rows are missing or cannot give it."""
        rows = self._data.blocks[index].test
        if not len(rows[1]):
            return None
        name = self._block_metric
        if name in ("auc", "r2") and not self._data.reconstructs and np.ptp(rows[1]) == 0:
            return None
        score = float(self._central(weights, rows)["pooled"][name])
        return None if name in metrics.BY_CLASS and math.isnan(score) else score

    def _central(self, weights: Any, rows: Rows) -> Mapping[str, Any]:
        if not isinstance(self._data.encoder, Subwords):
            return self._on(weights, pieces(rows))
        x, y = rows
        if not self._data.continues_text and not np.any(weights.trainable[-2]):
            # A new head's kernel is 0, so its outputs are the same for a text's first token.
            x = np.where(np.arange(x.shape[1]), PADDING, x)
        # Texts of like length share a batch, which then has little padding.
        order = np.argsort(np.count_nonzero(x != PADDING, 1), kind="stable")
        parts = [order[first::_TEXT_PIECES] for first in range(min(_TEXT_PIECES, len(order)))]
        return self._on(weights, [(x[part], y[part]) for part in parts])

    def _on(self, weights: Any, clients: list[Any]) -> Mapping[str, Any]:
        batches = (fed_runtime.batched(rows, self._batch_size) for rows in clients)
        return self._evaluation(weights, batches if self._data.is_lazy else list(batches))


class ValidationScorer(Scorer):
    """Scores the validation rows alone, and never reads a test row."""

    def __call__(self, state: Any) -> Row:
        assert self._data.validation
        result = self._central(self.weights(state), self._data.validation)
        return pooled_scores(result, "validation")

    def switch(self, state: Any, left: int | None, entered: int) -> None:
        self.notes["block"] = entered


class PersonalScorer(Scorer):
    """Also scores each client's own model on its own held-out rows, under `personal_` names.

    Args:
        personal_evaluation: What `build_personal_eval` returns.
        own_weights: (state, ids) -> the weights of those clients.
        args: Those of `Scorer`.
    """

    def __init__(
        self,
        personal_evaluation: Callable[..., Mapping[str, Any]],
        own_weights: Callable[[Any, list[str]], Iterator[Any]],
        *args: Any,
    ) -> None:
        super().__init__(*args)
        self._personal_evaluation, self.own_weights = personal_evaluation, own_weights
        self._tested: Mapping[str, Any] = {}  # The result on the test rows, of the latest state.

    def by_client(self, state: Any) -> Mapping[str, Any]:
        self(state)
        return {"clients": super().by_client(state)["clients"] | as_personal(self._tested)}

    def _held_out(self, state: Any, weights: Any) -> Row:
        return super()._held_out(state, weights) | self._personal(state)

    def _personal(self, state: Any) -> Row:
        self._tested = self._on_own(state, self._data.client_test)
        row = pooled_scores(self._tested, "personal_test")
        checks = self._data.client_validation.items()
        if own := {name: rows for name, rows in checks if name in self._data.clients}:
            row |= pooled_scores(self._on_own(state, own), "personal_validation")
        return row

    def _on_own(self, state: Any, clients: Mapping[str, Rows]) -> Mapping[str, Any]:
        batches = (fed_runtime.batched(rows, self._batch_size) for rows in clients.values())
        return self._personal_evaluation(self.own_weights(state, list(clients)), batches)
