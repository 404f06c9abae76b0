"""The clients of DiLoCo: Douillard et al., Distributed Low-Communication Training, 2023."""

from simple_fedavg.clients.rule import ClientRule


class KeptOptimizer(ClientRule):
    """FedAvg in which each client's optimizer, such as AdamW, goes on from its last round."""

    keeps_optimizer = True
