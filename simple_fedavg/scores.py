"""From an evaluation's result to the columns of a row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fed_core.imports import tff
from simple_fedavg.sinks import Row

_ERRORS = ("loss", "rmse", "mae", "error")  # Endings of the scores for which less is better.


def pooled_scores(result: Mapping[str, Any], prefix: str = "test") -> Row:
    """Returns `test_loss` and the other scores over all examples."""
    pooled = result["pooled"]
    return {f"{prefix}_{name}": float(pooled[name]) for name in pooled if name != "num_examples"}


def client_scores(result: Mapping[str, Any]) -> Row:
    """Returns `mean_client_loss`, `worst_client_loss` and so on, over clients that have a score."""
    clients, row = dict(result["clients"]), {}
    tested = np.asarray(clients.pop("num_examples")) > 0
    for name, values in clients.items():
        values = np.asarray(values, float)[tested]
        if len(values := values[~np.isnan(values)]):
            row[f"mean_client_{name}"] = float(values.mean())
            worst = values.max() if name.endswith(_ERRORS) else values.min()
            row[f"worst_client_{name}"] = float(worst)
    return row


def scorer(
    process: tff.learning.templates.LearningProcess,
    evaluation: tff.Computation,
    clients: Sequence[Any] | Mapping[Any, Any],
) -> Callable[[Any], Row]:
    """Returns a `Trainer`'s `evaluate`: pooled scores, and the mean and worst of several clients.

    Args:
        process: The process whose states are to be scored.
        evaluation: What `build_fed_eval` returns.
        clients: Each client's test data. A central test set is a list of one.
    """
    data = list(clients.values() if isinstance(clients, Mapping) else clients)

    def evaluate(state: Any) -> Row:
        result = evaluation(process.get_model_weights(state), data)
        return pooled_scores(result) | (client_scores(result) if len(data) > 1 else {})

    return evaluate
