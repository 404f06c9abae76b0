"""The default weight decay, which keeps `wide_deep` from learning a table's noise."""

from experiments import models
from experiments.config.train_flags import Settings
from fed_data import FederatedData

_PRIOR = 30  # A prior on the weights counts as one over the rows.
_MOST = 0.05  # Far more shrinks the model to a constant.


def default(given: Settings, data: FederatedData, model: models.Choice) -> float:
    """Returns 30 over the number of training labels, and at most 0.05; 0 for other models.

    A private run has none: its noise bounds what it can learn of a row, and its count is secret.
    """
    if model.name != "wide_deep" or given.dp != "none":
        return 0.0
    labels = sum(own.size for _, own in data.clients.values())
    return float(f"{min(_PRIOR / labels, _MOST):.2g}")
