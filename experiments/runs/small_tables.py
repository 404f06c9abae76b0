"""The default weight decay, which keeps `mlp` from learning a small table by heart."""

from experiments import models
from experiments.config.train_flags import Settings
from fed_data import FederatedData
from fed_data.encoders import TableEncoder

_FEW_ROWS = 2000
_PRIOR = 15  # A prior on the weights counts as one over the rows.
_MOST = 0.05  # Far more shrinks the network to a constant.


def weight_decay(given: Settings, data: FederatedData, model: models.Choice) -> float:
    """Returns 15 over the training rows for a small table; docs/tuning.md has the rule.

    A private run has none: its noise bounds what it can learn of a row, and its count is secret.
    """
    if not _is_plain_table(given, data) or model.name != "mlp" or given.dp != "none":
        return 0.0
    rows = sum(len(labels) for _, labels in data.clients.values())
    return float(f"{min(_PRIOR / rows, _MOST):.2g}") if rows < _FEW_ROWS else 0.0


def _is_plain_table(given: Settings, data: FederatedData) -> bool:
    """The prior is for features of unit scale. Hashed words are far smaller."""
    has_text = isinstance(data.encoder, TableEncoder) and data.encoder.texts
    is_other = has_text or data.window or data.reconstructs
    return data.kind == "table" and given.source.options.standardize and not is_other
