"""Turns `--patience` and `--export` into a trainer's early stopping, and into the round to keep."""

from typing import Any

import simple_fedavg
from experiments.config.train_flags import Settings
from experiments.runs import personal
from fed_data import FederatedData

FLAGS = ("patience", "export")


def early_stopping(settings: Settings, data: FederatedData) -> simple_fedavg.EarlyStopping | None:
    """Returns the early stopping by the run's metric, or its personal one; None if unused."""
    if not settings.patience and settings.export == "last":
        return None
    own = personal.is_used(settings) and data.client_validation.keys() & data.clients.keys()
    score = f"{'personal_' if own else ''}validation_{settings.metric}"
    return simple_fedavg.EarlyStopping(score, settings.patience)


def exported(settings: Settings, trainer: simple_fedavg.Trainer) -> simple_fedavg.Best:
    """Returns the round whose models are saved and scored."""
    if settings.export == "best":
        return trainer.best
    return simple_fedavg.Best(trainer.round, trainer.state, trainer.client_states)


def ending(trainer: simple_fedavg.Trainer, best_round: int | None) -> dict[str, Any]:
    """Returns what summary.json says of how a run ended; `best_round` if that one is exported."""
    return (
        {"rounds": trainer.round}
        | ({"stopped_early": True} if trainer.stopped_early else {})
        | ({} if best_round is None else {"exported_round": best_round})
    )
