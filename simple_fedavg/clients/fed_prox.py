"""FedProx: Li et al., Federated Optimization in Heterogeneous Networks, 2020."""

from fed_core import weights
from fed_core.checks import check_positive
from fed_core.weights import Weights
from simple_fedavg.clients.rule import ClientRule, Step


class FedProx(ClientRule):
    """Each step descends g + μ(w - w₀), which pulls the client back towards its start w₀.

    Args:
        strength: μ.
    """

    def __init__(self, strength: float) -> None:
        self.strength = check_positive("strength", strength, or_zero=True)

    def direction(self, step: Step) -> Weights:
        pull = weights.scale(weights.subtract(step.weights, step.start), self.strength)
        return weights.add(step.gradient, pull)
