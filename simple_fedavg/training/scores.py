"""From an evaluation's result to the columns of a row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fed_core import averages, metrics
from fed_core.errors import UserError
from fed_core.imports import tff
from simple_fedavg.training.sinks import Row


def pooled_scores(result: Mapping[str, Any], prefix: str = "test") -> Row:
    """Returns `test_loss` and the other scores over all examples."""
    pooled = result["pooled"]
    names = (name for name in pooled if name not in ("num_examples", "confusion"))
    return {f"{prefix}_{name}": float(pooled[name]) for name in names}


def client_scores(
    result: Mapping[str, Any], higher_is_better: Mapping[str, bool] | None = None
) -> Row:
    """Returns `mean_client_loss`, `worst_client_loss` and so on, over clients that have a score.

    A score whose direction is unknown has `min_client_` and `max_client_` in place of the worst.
    """
    signs = {name: 1 if higher else -1 for name, higher in (higher_is_better or {}).items()}
    if unknown := signs.keys() - result["clients"].keys():
        raise UserError(
            f"higher_is_better names {min(unknown)!r}, but the scores are "
            f"{', '.join(result['clients'])}."
        )
    clients, row = dict(result["clients"]), {}
    tested = np.asarray(clients.pop("num_examples")) > 0
    for name, values in clients.items():
        values = np.asarray(values, float)[tested]
        if len(values := values[~np.isnan(values)]):
            row[f"mean_client_{name}"] = float(values.mean())
            low, high = float(values.min()), float(values.max())
            if sign := signs.get(name, metrics.sign(name)):
                row[f"worst_client_{name}"] = low if sign > 0 else high
            else:
                row |= {f"min_client_{name}": low, f"max_client_{name}": high}
    return row


def personal_scores(result: Mapping[str, Any]) -> Row:
    """Returns `personal_test_loss`, `worst_client_personal_loss` and so on.

    Args:
        result: What the function from `build_personal_eval` returns.
    """
    return pooled_scores(result, "personal_test") | client_scores({"clients": as_personal(result)})


def as_personal(result: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the clients' scores under names such as `personal_loss`, and their `num_examples`."""
    named = lambda name: name if name == "num_examples" else f"personal_{name}"
    return {named(name): values for name, values in result["clients"].items()}


def scorer(
    process: tff.learning.templates.LearningProcess,
    evaluation: tff.Computation,
    clients: Sequence[Any] | Mapping[Any, Any],
    *,
    validation: Sequence[Any] | Mapping[Any, Any] | None = None,
    higher_is_better: Mapping[str, bool] | None = None,
) -> Callable[[Any], Row]:
    """Returns a function from a state to its scores, to give to a `Trainer` as `evaluate`.

    The scores are pooled over the test examples. With several clients, they include the clients'
    mean and worst scores too. They are those of the server optimizer's average, if it keeps one.

    Args:
        process: The process whose states are to be scored.
        evaluation: What `build_fed_eval` returns.
        clients: Each client's test data. A central test set is a list of one.
        validation: Validation data in the same form, which adds `validation_loss` and so on.
        higher_is_better: The direction of each metric whose name does not show it, by name.
    """
    data, checks = (
        list(each.values() if isinstance(each, Mapping) else each)
        for each in (clients, validation or ())
    )

    def evaluate(state: Any) -> Row:
        weights = averages.final_weights(state, process)
        result = evaluation(weights, data)
        return (
            pooled_scores(result)
            | (client_scores(result, higher_is_better) if len(data) > 1 else {})
            | (pooled_scores(evaluation(weights, checks), "validation") if checks else {})
        )

    return evaluate
