"""What a constant prediction scores where a row has several labels or targets."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from fed_data import FederatedData

_MAX_VALUES = 2**23  # Of more test targets than this, evenly spaced rows stand for all.


def sample(data: "FederatedData") -> np.ndarray:
    """Returns the test labels as float64, or an evenly spaced sample if they are very many."""
    y = data.test[1]
    return y[:: -(-y.size // _MAX_VALUES)].astype(np.float64)


def chances(data: "FederatedData", positive: int | None) -> dict[str, float]:
    """Returns the scores of predicting the best constant for each output."""
    y = sample(data)
    if data.task == "regression":
        scales, variances = np.abs(data.target_scale), y.var(0)
        return {
            "rmse": float(np.sqrt(np.mean(variances * scales**2))),
            "mae": float(np.mean(np.abs(y - np.median(y, 0)) * scales)),
            "r2": 0.0,
            "loss": float(variances.mean()),
        }
    yes = np.sort((y == positive).mean(0))
    shares = np.stack([1 - yes, yes])
    found = {
        "accuracy": float(shares.max(0).mean()),
        "loss": float(-(shares * np.log(shares.clip(1e-300))).sum(0).mean()),
    }
    if 0 < yes.mean() < 1:  # The AUC pools all the labels, so ranking them by their shares gains.
        wins = yes @ (np.cumsum(1 - yes) - (1 - yes) / 2)
        found["auc"] = float(wins / (yes.sum() * (1 - yes).sum()))
        hits, guesses = np.cumsum(yes[::-1]), np.arange(1, len(yes) + 1)
        found["pr_auc"] = float(yes[::-1] @ (hits / guesses) / yes.sum())
        found["f1"] = float(np.max(2 * hits / (guesses + yes.sum())))
    return found
