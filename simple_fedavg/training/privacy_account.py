"""The privacy that a run has spent, by `dp_accounting`'s Rényi accountant.

Both mechanisms are Gaussian ones on a Poisson sample: of clients in each round, or of a client's
rows in each step. A row is at one client, so the ε for rows is the largest of the clients'.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import dp_accounting
import numpy as np

from fed_core import poisson
from fed_core.checks import check_positive, check_range, check_whole
from fed_core.epsilon import COLUMNS, rounded_up
from fed_core.errors import UserError
from fed_core.poisson import Sampling

# Beyond these limits the accountant loses precision, or has no Rényi order that is high enough.
_LEAST_NOISE, _MOST_NOISE, _LEAST_EPSILON, _LEAST_DELTA = 0.05, 1e6, 0.05, 1e-15


class PrivacyAccount:
    """Computes the ε that a private run has spent. Make one with `of_clients` or `of_examples`.

    Both take the keywords `epsilon`, `noise_multiplier` and `delta`. Give at least one of the first
    two. With `epsilon` alone, the noise is calibrated: it is the least that stays within ε for
    `rounds`.

    Attributes:
        unit: What is protected: "client" or "example".
        noise_multiplier: The value to give to `PrivateMeanFactory` or `DpSgd`.
        delta: δ.
        budget: The ε that a `Trainer` will not exceed, or None.
    """

    def __init__(
        self,
        unit: str,
        samplings: Mapping[Any, Sampling],
        cohort: Callable[[int], Iterable[Any]] | None,
        rounds: int,
        *,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float = 1e-5,
    ) -> None:
        if epsilon is None and noise_multiplier is None:
            raise UserError("Give epsilon, to which the noise is calibrated, or noise_multiplier.")
        check_range("delta", delta, _LEAST_DELTA, 0.5)
        if epsilon is not None:
            check_range("epsilon", epsilon, _LEAST_EPSILON, 1e6)
        self.unit, self.delta, self.budget = unit, delta, epsilon
        self._samplings, self._cohort = dict(samplings), cohort
        self._visits, self._rounds_counted = dict.fromkeys(samplings, 0), 0
        if noise_multiplier is None:
            exposed = self._most_exposed(check_whole("rounds", rounds, 1))
            noise_multiplier = _calibrated(exposed, self.budget, delta)
        check_range("noise_multiplier", noise_multiplier, _LEAST_NOISE, _MOST_NOISE)
        self.noise_multiplier = noise_multiplier

    @classmethod
    def of_clients(cls, probability: float, rounds: int, **settings: Any) -> "PrivacyAccount":
        """Returns the account of a `PrivateMeanFactory` that runs for `rounds` rounds.

        Each client must join each cohort independently with `probability`, and that draw must be
        secret.
        """
        check_range("probability", check_positive("probability", probability), 0, 1)
        return cls("client", {None: Sampling(probability, 1)}, None, rounds, **settings)

    @classmethod
    def of_examples(
        cls,
        sizes: Mapping[Any, int],
        batch_size: int,
        rounds: int,
        *,
        epochs: int = 1,
        steps: int | None = None,
        cohort: Callable[[int], Iterable[Any]] | None = None,
        **settings: Any,
    ) -> "PrivacyAccount":
        """Returns the account of `DpSgd`.

        Args:
            sizes: Each client's number of rows, by id.
            batch_size: As `poisson_batched` is given it, with `epochs` or `steps`.
            rounds: The number of rounds that are planned.
            cohort: Gives the ids that train in a round, from 1. By default, all do in each.
        """
        if not (isinstance(sizes, Mapping) and sizes):
            raise UserError("sizes must be a dict from each client's id to its rows, not empty.")
        samplings = {
            id_: poisson.of_rows(check_whole("A size", size, 1), batch_size, epochs, steps)
            for id_, size in sizes.items()
        }
        return cls("example", samplings, cohort, rounds, **settings)

    def epsilon(self, rounds: int) -> float:
        """Returns the ε after this many rounds."""
        exposed = self._most_exposed(rounds)
        return max((_epsilon(s, self.noise_multiplier, self.delta) for s in exposed), default=0.0)

    def row(self, rounds: int) -> dict[str, Any]:
        """Returns ε, δ and the unit after this many rounds, as columns of a record."""
        return dict(zip(COLUMNS, (self.epsilon(rounds), self.delta, self.unit)))

    def check_budget(self, rounds: int) -> None:
        """Refuses a number of rounds that would pass the budget."""
        if self.budget is not None and (spent := self.epsilon(rounds)) > self.budget:
            raise UserError(
                f"{rounds} rounds would spend ε = {rounded_up(spent):g}, past the budget of "
                f"{self.budget:g}. Train fewer, or make the account with a larger epsilon."
            )

    def check_batches(self, clients: Mapping[Any, Any]) -> None:
        """Refuses a cohort whose rows were not sampled as an account of examples assumes."""
        for id_, data in clients.items() if self.unit == "example" else ():
            if id_ not in self._samplings or getattr(data, "sampling", ()) != self._samplings[id_]:
                raise UserError(
                    f"The batches of client {id_!r} are not those of the privacy account. Give "
                    f"the cohort as a dict by the account's ids, of fed_runtime.poisson_batched "
                    f"with the account's rows, batch size and epochs or steps."
                )

    def _most_exposed(self, rounds: int) -> tuple[Sampling, ...]:
        """Returns the clients' samplings that no other exceeds in both rate and total steps."""
        visits = self._visits_in(rounds)
        totals = {Sampling(s.rate, s.steps * visits[id_]) for id_, s in self._samplings.items()}
        kept: list[Sampling] = []
        for sampling in sorted(totals, reverse=True):
            if sampling.steps > (kept[-1].steps if kept else 0):
                kept.append(sampling)
        return tuple(kept)

    def _visits_in(self, rounds: int) -> Mapping[Any, int]:
        if self._cohort is None:
            return dict.fromkeys(self._samplings, rounds)
        if rounds < self._rounds_counted:
            self._visits, self._rounds_counted = dict.fromkeys(self._samplings, 0), 0
        for number in range(self._rounds_counted + 1, rounds + 1):
            for id_ in self._cohort(number):
                self._visits[id_] += 1
            self._rounds_counted = number
        return self._visits


def _event(sampling: Sampling, noise_multiplier: float) -> dp_accounting.DpEvent:
    gaussian = dp_accounting.GaussianDpEvent(noise_multiplier)
    step = dp_accounting.PoissonSampledDpEvent(sampling.rate, gaussian)
    return dp_accounting.SelfComposedDpEvent(step, sampling.steps)


@functools.cache
def _one_step(rate: float, noise_multiplier: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the orders and the Rényi divergences of a step. This is the slow part."""
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(_event(Sampling(rate, 1), noise_multiplier))
    return accountant.orders, np.maximum(accountant.rdp, 0)  # Rounding can take one below 0.


def _epsilon(sampling: Sampling, noise_multiplier: float, delta: float) -> float:
    orders, divergences = _one_step(sampling.rate, noise_multiplier)
    return float(dp_accounting.rdp.compute_epsilon(orders, divergences * sampling.steps, delta)[0])


@functools.cache
def _calibrated(samplings: tuple[Sampling, ...], epsilon: float, delta: float) -> float:
    """Returns the least noise, to 0.001, at which no sampling spends more than `epsilon`."""
    noise = _LEAST_NOISE
    # The likely worst goes first, so that the others need only be checked.
    for sampling in sorted(samplings, key=lambda each: -(each.rate**2) * each.steps):
        if _epsilon(sampling, noise, delta) > epsilon:
            found = dp_accounting.calibrate_dp_mechanism(
                dp_accounting.rdp.RdpAccountant,
                functools.partial(_event, sampling),
                epsilon,
                delta,
                dp_accounting.LowerEndpointAndGuess(noise, noise + 1),
                tol=1e-3,
            )
            noise = rounded_up(found, 4)
    return noise
