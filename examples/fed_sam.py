"""FedSAM: Qu et al., Generalized Federated Learning via Sharpness Aware Minimization, 2022.

fedlean-train --algorithm=examples/fed_sam.py:FedSam --option=rho=0.05
"""

import tensorflow as tf

from compression import weights
from simple_fedavg import ClientRule


class FedSam(ClientRule):
    """Each step takes the gradient at w + ρ g/‖g‖, the worst point at the distance ρ."""

    def __init__(self, rho=0.05):
        self.rho = rho

    def direction(self, step):
        length = self.rho * tf.math.reciprocal_no_nan(weights.norm(step.gradient))
        return step.gradient_at(weights.add(step.weights, weights.scale(step.gradient, length)))
