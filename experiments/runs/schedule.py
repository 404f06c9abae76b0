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
from experiments.config.train_flags import Settings
from experiments.runs.robustness import Adversary
from fed_data import FederatedData
from fed_data.federated_data import Rows
from simple_fedavg import CohortSampler


class Schedule:
    """The blocks take turns, and a cohort is drawn from the clients that have rows in the block."""

    def __init__(self, settings: Settings, data: FederatedData) -> None:
        self._settings = settings
        self.adversary = Adversary(settings, data)
        self._populations = list(map(self.adversary.relabel, _populations(data)))
        size = settings.train_clients_per_round or 1
        self._samplers = [
            CohortSampler(_weights(settings, group), size, settings.cohort)
            for group in self._populations
        ]
        self._pooled: dict[int, tuple[np.ndarray, ...]] = {}

    def block(self, round_number: int) -> int:
        """Returns the index of the active block; 0 where there are no blocks."""
        visit = (round_number - 1) // (self._settings.rounds_per_block or 1)
        return visit % len(self._populations)

    def cohort(self, round_number: int) -> dict[str, Any]:
        """Returns the round's batches by client id."""
        settings, block = self._settings, self.block(round_number)
        population = self._populations[block]
        size = min(settings.train_clients_per_round or 1, len(population))
        rng = self._rng(round_number)
        epochs, steps = settings.client_epochs_per_round or 1, settings.client_steps_per_round
        batch_size = settings.batch_size or 1
        batches = lambda rows, steps: fed_runtime.batched(
            rows, batch_size, epochs=epochs, steps=steps, shuffle_seed=rng
        )
        if settings.dp == "example":
            batches = lambda rows, steps: fed_runtime.poisson_batched(
                rows, batch_size, epochs=epochs, steps=steps
            )
        if settings.baseline == "centralized":  # As many examples as an average cohort trains on.
            rows = self._pool(block)
            share = epochs * len(rows[1]) * size / len(population)
            return {"all": batches(rows, size * steps if steps else math.ceil(share / batch_size))}
        if settings.baseline == "local_only":
            return {name: (name, batches(rows, steps)) for name, rows in population.items()}
        drawn = self._samplers[block].draw(lambda name: batches(population[name], steps), rng)
        return self.adversary.mark(drawn)

    def ids(self, round_number: int) -> list[str]:
        """Returns the ids of a round's clients. It is not for the secret cohorts of --dp=client."""
        sampler = self._samplers[self.block(round_number)]
        return list(sampler.draw(lambda _: (), self._rng(round_number)))

    def _rng(self, round_number: int) -> np.random.Generator:
        secret = self._settings.dp == "client"
        return np.random.default_rng(None if secret else [self._settings.random_seed, round_number])

    def _pool(self, block: int) -> tuple[np.ndarray, ...]:
        if block not in self._pooled:
            parts = zip(*self._populations[block].values())
            self._pooled[block] = tuple(map(np.concatenate, parts))
        return self._pooled[block]


def total_weight(settings: Settings, data: FederatedData) -> float:
    """Returns the sum of all clients' weights. A client in several blocks has its mean weight."""
    weights = collections.defaultdict(list)
    for group in _populations(data):
        for name, weight in _weights(settings, group).items():
            weights[name].append(weight)
    return sum(sum(own) / len(own) for own in weights.values())


def _populations(data: FederatedData) -> list[Mapping[str, Rows]]:
    return [block.training_clients for block in data.blocks] or [data.training_clients]


def _weights(settings: Settings, clients: Mapping[str, Rows]) -> dict[str, int]:
    """Returns the examples that each client trains on in a round, which are its weight."""
    batch_size, steps = settings.batch_size or 1, settings.client_steps_per_round

    def examples(rows: int) -> int:
        if not steps:
            return rows * (settings.client_epochs_per_round or 1)
        passes, more = divmod(steps, math.ceil(rows / batch_size))
        return passes * rows + more * batch_size

    return {name: examples(len(rows[1])) for name, rows in clients.items()}
