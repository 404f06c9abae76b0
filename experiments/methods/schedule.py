"""Decides which clients train in each round, and on which batches.

That depends only on the seed and the round. The exception is the draws that differential privacy
needs to be secret, which come from the operating system.
"""

import collections
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import fed_runtime
from experiments.config.settings import Plan
from experiments.methods.robustness import Adversary
from fed_data import FederatedData
from fed_data.federated_data import Rows
from simple_fedavg import CohortSampler
from simple_fedavg.argument_types import Batches


class Schedule:
    """The blocks take turns, and a cohort is drawn from the clients that have rows in the block."""

    def __init__(self, plan: Plan, data: FederatedData) -> None:
        self._plan = plan
        self.adversary = Adversary(plan, data)
        self._populations = list(map(self.adversary.relabel, _populations(data)))
        size = plan.train_clients_per_round
        self._samplers = [
            CohortSampler(_weights(plan, group), size, plan.cohort) for group in self._populations
        ]
        self._pooled: dict[int, tuple[np.ndarray, ...]] = {}

    def block(self, round_number: int) -> int:
        """Returns the index of the active block; 0 where there are no blocks."""
        visit = (round_number - 1) // (self._plan.rounds_per_block)
        return visit % len(self._populations)

    def cohort(self, round_number: int) -> dict[str, Any]:
        """Returns the round's batches by client id."""
        plan, block = self._plan, self.block(round_number)
        population = self._populations[block]
        size = min(plan.train_clients_per_round, len(population))
        rng = self._rng(round_number)
        epochs, steps = plan.client_epochs_per_round, plan.client_steps_per_round
        batch_size = plan.batch_size

        def batches(rows: Rows, steps: int | None) -> Batches:
            if plan.dp == "example":
                return fed_runtime.poisson_batched(rows, batch_size, epochs=epochs, steps=steps)
            return fed_runtime.batched(
                rows, batch_size, epochs=epochs, steps=steps, shuffle_seed=rng
            )

        if plan.baseline == "centralized":  # As many examples as an average cohort trains on.
            rows = self._pool(block)
            share = epochs * len(rows[1]) * size / len(population)
            return {"all": batches(rows, size * steps if steps else math.ceil(share / batch_size))}
        if plan.baseline == "local_only":
            return {name: (name, batches(rows, steps)) for name, rows in population.items()}
        drawn = self._samplers[block].draw(lambda name: batches(population[name], steps), rng)
        return self.adversary.mark(drawn)

    def ids(self, round_number: int) -> list[str]:
        """Returns the ids of a round's clients. It is not for the secret cohorts of --dp=client."""
        sampler = self._samplers[self.block(round_number)]
        return list(sampler.draw(lambda _: (), self._rng(round_number)))

    def _rng(self, round_number: int) -> np.random.Generator:
        secret = self._plan.dp == "client"
        return np.random.default_rng(None if secret else [self._plan.random_seed, round_number])

    def _pool(self, block: int) -> tuple[np.ndarray, ...]:
        if block not in self._pooled:
            parts = zip(*self._populations[block].values())
            self._pooled[block] = tuple(map(np.concatenate, parts))
        return self._pooled[block]


def total_weight(plan: Plan, data: FederatedData) -> float:
    """Returns the sum of all clients' weights. A client in several blocks has its mean weight."""
    weights = collections.defaultdict(list)
    for group in _populations(data):
        for name, weight in _weights(plan, group).items():
            weights[name].append(weight)
    return sum(sum(own) / len(own) for own in weights.values())


def _populations(data: FederatedData) -> list[Mapping[str, Rows]]:
    return [block.training_clients for block in data.blocks] or [data.training_clients]


def _weights(plan: Plan, clients: Mapping[str, Rows]) -> dict[str, int]:
    """Returns the examples that each client trains on in a round, which are its weight."""
    batch_size, steps = plan.batch_size, plan.client_steps_per_round

    def examples(rows: int) -> int:
        if not steps:
            return rows * (plan.client_epochs_per_round)
        passes, more = divmod(steps, math.ceil(rows / batch_size))
        return passes * rows + more * batch_size

    return {name: examples(len(rows[1])) for name, rows in clients.items()}
