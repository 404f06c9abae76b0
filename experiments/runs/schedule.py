"""Who trains in each round, on which rows. It depends on the seed and the round alone."""

import math
from typing import Any

import numpy as np

import fed_runtime
from experiments.config.train_flags import Settings
from fed_data import FederatedData


class Schedule:
    """The blocks take turns, and a cohort is drawn from the clients that have rows in the block."""

    def __init__(self, settings: Settings, data: FederatedData) -> None:
        self._settings = settings
        groups = [block.clients for block in data.blocks] or [data.clients]
        self._populations = [list(group.items()) for group in groups]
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
        rng = np.random.default_rng([settings.random_seed, round_number])
        epochs, steps = settings.client_epochs_per_round or 1, settings.client_steps_per_round
        batch_size = settings.batch_size or 1
        batches = lambda rows, steps: fed_runtime.batched(
            rows, batch_size, epochs=epochs, steps=steps, shuffle_seed=rng
        )
        if settings.baseline == "centralized":  # As many examples as an average cohort trains on.
            rows = self._pool(block)
            share = epochs * len(rows[1]) * size / len(population)
            return {"all": batches(rows, size * steps if steps else math.ceil(share / batch_size))}
        if settings.baseline == "local_only":
            return {name: (name, batches(rows, steps)) for name, rows in population}
        chosen = np.sort(rng.choice(len(population), size, replace=False))
        return {population[i][0]: batches(population[i][1], steps) for i in chosen}

    def _pool(self, block: int) -> tuple[np.ndarray, ...]:
        if block not in self._pooled:
            parts = zip(*(rows for _, rows in self._populations[block]))
            self._pooled[block] = tuple(map(np.concatenate, parts))
        return self._pooled[block]
