"""SGD with Nesterov's momentum, the outer optimizer of DiLoCo (Douillard et al., 2023)."""

import collections

from fed_core import weights
from fed_core.checks import check_positive, check_range
from fed_core.imports import tff
from fed_core.weights import Nest

State = collections.OrderedDict


class Nesterov(tff.learning.optimizers.Optimizer):
    """m ← β·m + g, and then w ← w - η·(g + β·m), as PyTorch has it. TFF's SGD lacks this form."""

    def __init__(self, learning_rate: float = 0.7, momentum: float = 0.9) -> None:
        check_range("momentum", momentum, 0, 1)
        rate = check_positive("learning_rate", learning_rate, or_zero=True)
        self._hparams = {"learning_rate": float(rate), "momentum": float(momentum)}

    def initialize(self, specs: Nest) -> State:
        return State(self._hparams, accumulator=weights.zeros_like(specs))

    def next(self, state: State, current: Nest, gradients: Nest) -> tuple[State, Nest]:
        moved = weights.add(weights.scale(state["accumulator"], state["momentum"]), gradients)
        step = weights.add(gradients, weights.scale(moved, state["momentum"]))
        stepped = weights.subtract(current, weights.scale(step, state["learning_rate"]))
        return State(state, accumulator=moved), stepped

    def get_hparams(self, state: State) -> State:
        return State((name, state[name]) for name in self._hparams)

    def set_hparams(self, state: State, hparams: State) -> State:
        return State(state, **hparams)
