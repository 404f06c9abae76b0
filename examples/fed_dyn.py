"""FedDyn: Acar et al., Federated Learning Based on Dynamic Regularization, 2021.

fedlean-train --algorithm=examples/fed_dyn.py:FedDyn --option=alpha=0.01 --client_weighting=uniform
"""

from compression import weights
from simple_fedavg import ClientRule, Outcome


class FedDyn(ClientRule):
    reports_changes = True
    client_specs = server_specs = lambda self, trainable: trainable  # Σ Δ of one client, or all.

    def __init__(self, num_clients, alpha=0.01):
        self.num_clients, self.alpha = num_clients, alpha

    def direction(self, step):
        drift = weights.subtract(weights.subtract(step.weights, step.start), step.state)
        return weights.add(step.gradient, weights.scale(drift, self.alpha))

    def finish(self, result, message, state):
        return Outcome(result.update, state=weights.add(state, result.update))

    def receive(self, update, report, weight):
        return update

    def combine(self, total, update, updates, weight):
        total = weights.add(total, updates)
        return weights.add(update, weights.scale(total, 1 / self.num_clients)), total
