"""The clients of one round, with their sampling probabilities, absences and attackers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fed_core.checks import check_range, check_whole
from fed_core.errors import UserError

_LEAST_PROBABILITY = 1e-12  # Its inverse, times a weight, is still far from overflowing.


class Population(NamedTuple):
    """All the clients that a cohort was drawn from, and what gives a client's batches by its id."""

    ids: Sequence[Any]
    data: Callable[[Any], Any]


class Cohort(dict):
    """A dict from client id to data, with more facts for a `Trainer` or a process's `next_for`.

    Args:
        clients: Each client's batches, by id.
        probabilities: Each client's probability q of being drawn, by id. Its weight w then counts
            as w/q, which keeps the mean unbiased.
        absent: The clients that download the model but whose update never arrives. It maps each
            one's id to the bytes that it had uploaded.
        attackers: The clients that forge their updates. It maps each one's id to a number from 1,
            which seeds its random draws. `Attackers.mark` fills this in.

    Attributes:
        population: Where an asynchronous round finds more clients. A `CohortSampler` sets it.
    """

    population: Population | None = None

    def __init__(
        self,
        clients: Mapping[Any, Any],
        probabilities: Mapping[Any, float] | None = None,
        absent: Mapping[Any, int] | None = None,
        attackers: Mapping[Any, int] | None = None,
    ) -> None:
        super().__init__(clients)
        facts = {"probabilities": probabilities, "absent": absent, "attackers": attackers}
        for name, given in facts.items():
            if not isinstance(given, Mapping | None):
                raise UserError(f"{name} must be a dict by id, not a {type(given).__name__}.")
        if probabilities is not None:
            for id_ in self:
                name = f"The probability of client {id_!r}"
                check_range(name, probabilities.get(id_), _LEAST_PROBABILITY, 1)
        for id_, sent in (absent or {}).items():
            if id_ not in self:
                raise UserError(f"absent names the client {id_!r}, which is not in the cohort.")
            check_whole(f"The bytes that client {id_!r} had sent", sent, 0)
        for id_, number in (attackers or {}).items():
            if id_ not in self:
                raise UserError(f"attackers names the client {id_!r}, which is not in the cohort.")
            check_whole(f"The number of attacker {id_!r}", number, 1)
        self.probabilities, self.absent, self.attackers = probabilities, absent, attackers

    @classmethod
    def of(cls, clients: Any) -> "Cohort":
        """Returns a dict or a list of data as a cohort. In a list, a client's id is its index."""
        if isinstance(clients, cls):
            return clients
        return cls(clients if isinstance(clients, Mapping) else dict(enumerate(clients)))

    @property
    def is_plain(self) -> bool:
        """Whether it has only data: no probabilities, absences or attackers."""
        return self.probabilities is None and self.absent is None and self.attackers is None

    def with_absent(self, absent: Mapping[Any, int]) -> "Cohort":
        """Returns the cohort in which these clients are absent too."""
        return Cohort(self, self.probabilities, {**(self.absent or {}), **absent}, self.attackers)

    def only(self, ids: Collection[Any]) -> "Cohort":
        """Returns the cohort of just these of its clients."""

        def part(facts: Mapping[Any, Any] | None) -> Any:
            return facts and {id_: facts[id_] for id_ in ids if id_ in facts}

        return Cohort(*map(part, (self, self.probabilities, self.absent, self.attackers)))

    def with_attackers(self, attackers: Mapping[Any, int]) -> "Cohort":
        """Returns the cohort with these attackers."""
        return Cohort(self, self.probabilities, self.absent, attackers)


def id_text(id_: Any) -> str:
    """Returns text that tells a client's id from every other, and is the same in every process."""
    return repr(id_.item() if isinstance(id_, np.generic) else id_)
