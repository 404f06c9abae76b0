"""The weight of each training row in the loss."""

import numpy as np

from fed_core.errors import UserError
from fed_data.raw_examples import Examples


def normalized(examples: Examples, training: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns these rows' weights scaled to a mean of 1, to keep the step size; and a note."""
    assert examples.weights is not None
    weights = examples.weights[training].astype(np.float64)
    if not (usable := np.isfinite(weights) & (weights >= 0)).all():
        row = training[~usable].min()
        found = "missing" if np.isnan(examples.weights[row]) else f"{examples.weights[row]:g}"
        raise UserError(
            f"The weight of {examples.locate(row)} is {found}, and must be a number from 0. "
            "Correct it, or remove the row."
        )
    if not weights.any():
        raise UserError(f"Every training row of {examples.source} has the weight 0.")
    weights /= weights.max()  # So that their sum cannot overflow.
    weights /= weights.mean()
    note = (
        f"Rows weigh {weights.min():.3g} to {weights.max():.3g} in the training loss, and alike "
        "in the scores."
    )
    return weights.astype(np.float32), note
