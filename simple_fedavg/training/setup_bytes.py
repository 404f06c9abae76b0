"""Counts the bytes sent once to each client. The trainer does this, as a round knows no ids."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from fed_core.measurements import CLIENT_SETUP_BYTES
from simple_fedavg.cohorts.cohort import id_text
from simple_fedavg.training.sinks import Row

_TOTAL = "setup_bytes"

_log = logging.getLogger(__name__)


class SetupBytes:
    """Charges each client the round's `client_setup_bytes` when it is first in a cohort.

    Args:
        first_rounds: The round in which each client was charged, by id, which this fills in and a
            checkpoint keeps. It stays empty if there is nothing to set up.
        done: How many rounds are done. Whatever a later one had charged is forgotten.
        besides_weights: More bytes for each client, such as a vocabulary's.
    """

    def __init__(self, first_rounds: dict[str, int], done: int, besides_weights: int = 0) -> None:
        self._first_rounds, self.besides_weights = first_rounds, besides_weights
        for key in [key for key, number in first_rounds.items() if number > done]:
            del first_rounds[key]

    def charge(
        self,
        number: int,
        ids: Collection[Any],
        metrics: Mapping[str, Any],
        totals: Row,
        *,
        has_ids: bool,
    ) -> Row:
        """Returns the set-up so far, and `total_bytes` with it; nothing if bytes are not counted.

        Args:
            number, ids, metrics: The round's number, its cohort's ids and its metrics.
            totals: Holds what this returned for the round before.
            has_ids: Whether an id means the same client in every round. If not, each is new.
        """
        if CLIENT_SETUP_BYTES not in metrics:
            return {}
        each, new = int(metrics[CLIENT_SETUP_BYTES]) + self.besides_weights, ids
        if each and number > 1 and _TOTAL not in totals:
            _log.warning(
                "The rounds before %d counted frozen weights as downlink, and stay so. From now "
                "on they are set-up, for which every client is charged once more.",
                number,
            )
        if each and has_ids:
            new = [key for key in map(id_text, new) if key not in self._first_rounds]
            self._first_rounds.update(dict.fromkeys(new, number))
        so_far = totals.get(_TOTAL, 0) + each * len(new)
        return {_TOTAL: so_far, "total_bytes": int(metrics["total_bytes"]) + so_far}
