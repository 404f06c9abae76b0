"""Federated learning on few bytes: train a run, compare methods, and load what they wrote."""

from fed_core.errors import UserError
from fedlean.calls import compare, load, train
from fedlean.results import Run, Study

__all__ = ["Run", "Study", "UserError", "compare", "load", "train"]
