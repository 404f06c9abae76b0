"""Which clients attack."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fed_core.checks import check_range, check_whole
from fed_core.errors import UserError
from simple_fedavg.attacks.kinds import Attack
from simple_fedavg.cohorts.cohort import Cohort, id_text

Rows = tuple[np.ndarray, ...]  # Features, labels and perhaps weights.


class Attackers:
    """Chooses round(share·N) of the N clients as attackers, for a whole run.

    With the same seed, the attackers of a larger share include those of a smaller one.

    Args:
        ids: The ids of all the clients, in any order.
        share: The share of them that attack, from 0 and below 1.
        seed: Decides which clients are chosen.

    Attributes:
        numbers: Maps each attacker's id to its number, from 1, which seeds its random draws.
    """

    def __init__(self, ids: Iterable[Any], share: float, *, seed: int = 0) -> None:
        check_range("share", share, 0, 1)
        check_whole("seed", seed, 0)

        def lot(id_: Any) -> bytes:
            return hashlib.blake2b(f"{seed}/attackers/{id_text(id_)}".encode()).digest()

        drawn = sorted(ids, key=lot)
        count = int(share * len(drawn) + 0.5)
        if share and not 0 < count < len(drawn):
            raise UserError(
                f"A share of {share:g} of {len(drawn):,} clients is {count:,} attackers. An attack "
                f"needs at least one, and one honest client: change the share."
            )
        self.numbers = {id_: number for number, id_ in enumerate(drawn[:count], 1)}

    def __contains__(self, id_: Any) -> bool:
        return id_ in self.numbers

    def mark(self, cohort: Mapping[Any, Any]) -> Cohort:
        """Returns the cohort with its attackers marked, as a process with an `attack` needs."""
        if not isinstance(cohort, Mapping):
            raise UserError("Attackers are known by id, so the cohort must be a dict by id.")
        numbers = {id_: self.numbers[id_] for id_ in cohort if id_ in self}
        return Cohort.of(cohort).with_attackers(numbers)

    def relabel(
        self, attack: Attack, clients: Mapping[Any, Rows], num_classes: int
    ) -> dict[Any, Rows]:
        """Returns the clients' data with the attackers' labels changed by `attack`.

        Args:
            attack: Such as `LabelFlip()`.
            clients: Each client's `(features, labels)`, by id.
            num_classes: The number of classes, or 0 for regression.
        """
        check_whole("num_classes", num_classes, 0)
        return {
            id_: (x, attack.relabel(y, num_classes) if id_ in self else y, *weights)
            for id_, (x, y, *weights) in clients.items()
        }
