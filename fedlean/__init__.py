"""Federated learning on few bytes: train, compare methods, search, and load what they wrote."""

from fed_core.errors import UserError
from fedlean.calls import compare, frontier, load, train
from fedlean.results import Frontier, Run, Study

__all__ = ["Frontier", "Run", "Study", "UserError", "compare", "frontier", "load", "train"]
