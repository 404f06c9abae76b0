"""The models that `--model` names, built in or the user's, and their export."""

from experiments.models.choice import Choice, choose
from experiments.models.keras_files import exportable

__all__ = ["Choice", "choose", "exportable"]
