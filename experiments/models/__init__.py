"""The models that `--model` names, built in or the user's, and their export."""

from experiments.models.choice import Choice, choose
from experiments.models.export import exportable, model_inputs
from experiments.models.keras_files import load_model

__all__ = ["Choice", "choose", "exportable", "load_model", "model_inputs"]
