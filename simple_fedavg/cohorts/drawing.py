"""Draws cohorts from a population: uniformly, by size, or by Poisson sampling."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fed_core.checks import check_positive, check_whole
from fed_core.errors import UserError
from simple_fedavg.cohorts.cohort import Cohort, Population

_KINDS = ("uniform", "by_size", "poisson")


class CohortSampler:
    """Draws cohorts of m clients from a population of N, without replacement.

    `uniform` draws exactly m uniformly. `poisson` takes each client independently with probability
    m/N, and so may take none. `by_size` draws exactly m, client i with probability
    qᵢ = min(1, c·sizeᵢ), where c makes these add up to m. It is systematic sampling over a shuffled
    order. If the sizes are the clients' weights, Σ wᵢ/qᵢ is the same for every cohort, and so the
    round's mean is unbiased.

    Args:
        sizes: By id, each client's weight in the mean, or any fixed multiple of it.
        cohort_size: m. If there are fewer clients, all are drawn.
        kind: "uniform", "by_size" or "poisson".

    Attributes:
        probabilities: Each client's chance to be drawn, in the order of `sizes`.
    """

    def __init__(self, sizes: Mapping[Any, float], cohort_size: int, kind: str = "uniform") -> None:
        if kind not in _KINDS:
            raise UserError(f"kind must be one of {', '.join(_KINDS)}, not {kind!r}.")
        if not (isinstance(sizes, Mapping) and sizes):
            raise UserError("sizes must be a dict from each client's id to its size, not empty.")
        self._ids, self._kind = list(sizes), kind
        self._size = min(check_whole("cohort_size", cohort_size, 1), len(sizes))
        if kind == "by_size":
            checked = [check_positive(f"The size of client {i!r}", n) for i, n in sizes.items()]
            self.probabilities = _capped_shares(np.array(checked), self._size)
        else:
            self.probabilities = np.full(len(sizes), self._size / len(sizes))

    def draw(self, data: Callable[[Any], Any], seed: Any) -> Cohort:
        """Returns a cohort, in the order of `sizes`. Only `by_size` gives it probabilities.

        Args:
            data: Gives a client's batches from its id.
            seed: Whatever `np.random.default_rng` takes, such as `[seed, round]`.
        """
        rng, q = np.random.default_rng(seed), self.probabilities
        if self._kind == "uniform":
            chosen = rng.choice(len(q), self._size, replace=False)
        elif self._kind == "poisson":
            chosen = np.flatnonzero(rng.random(len(q)) < q)
        else:
            chosen = _systematic(q, self._size, rng)
        drawn = {self._ids[i]: float(q[i]) for i in np.sort(chosen)}
        probabilities = drawn if self._kind == "by_size" else None
        cohort = Cohort({id_: data(id_) for id_ in drawn}, probabilities)
        cohort.population = Population(self._ids, data)
        return cohort


def _capped_shares(sizes: np.ndarray, count: int) -> np.ndarray:
    """Returns min(1, c·sizes), with the c at which these add up to `count`."""
    if count == len(sizes):
        return np.ones(count)
    ascending = np.sort(sizes)
    largest, rest = ascending[::-1][:count], np.cumsum(ascending)[::-1][:count]
    factors = (count - np.arange(count)) / rest  # c, for each k.
    return np.minimum(1, factors[np.argmax(factors * largest <= 1)] * sizes)


def _systematic(q: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic sampling: lays the probabilities end to end, and picks points 1 apart."""
    certain, order = np.flatnonzero(q >= 1), rng.permutation(np.flatnonzero(q < 1))
    points = rng.random() + np.arange(count - len(certain))
    return np.append(certain, order[np.searchsorted(np.cumsum(q[order])[:-1], points, "right")])
