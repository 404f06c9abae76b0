"""Limits on the bytes of a run and of each client, and what has been spent of them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.measurements import CLIENT_SETUP_BYTES, DOWNLINK_BYTES, UPLINK_BYTES
from fed_core.tables import format_bytes
from simple_fedavg.cohorts.cohort import Cohort, id_text
from simple_fedavg.cohorts.network import TimedOutput

Ledger = Mapping[str, Any]  # JSON values, which a checkpoint keeps.
_RECENT_DRAWS = 32  # A run ends when most of so many clients that were drawn had nothing left.


@dataclasses.dataclass(frozen=True)
class ByteBudget:
    """The most bytes that may travel, both ways and with set-up. A `Trainer` never exceeds them.

    A message's length is known only once it is coded. So a round is run, and run again without
    whoever could not pay for it. The round that would pass `total` is run with no client, and is
    the last.

    Attributes:
        total: For the whole run.
        each_client: For any one client, which is left out of cohorts once it cannot pay. The run
            ends when that holds for most of the clients that are drawn.
    """

    total: int | None = None
    each_client: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None:
                check_whole(name, limit, 1)

    def run_round(
        self, drawn: Cohort, run: Callable[[Cohort], TimedOutput], ledger: Ledger, setup: int
    ) -> tuple[Cohort, TimedOutput, Ledger]:
        """Returns the part of a cohort that can pay, its round, and the ledger after it.

        Args:
            drawn: The round's cohort.
            run: Gives the round's output for a cohort, each time from the same state.
            ledger: What this returned for the round before; empty at the start.
            setup: What each new client is sent besides weights.
        """
        accounts, so_far = ledger.get("clients", {}), ledger.get("total", 0)
        limit = self.each_client or float("inf")

        for most, needed in ((self.each_client, setup), (self.total, setup * len(drawn))):
            if most and needed > most and not so_far:
                raise UserError(
                    f"The budget is {format_bytes(most)}, and set-up alone takes "
                    f"{format_bytes(needed)}: each client is sent {format_bytes(setup)} once, such "
                    "as a pretrained model. Raise the budget, or limit the rounds instead."
                )

        def can_pay(id_: object, cost: int | None = None) -> bool:
            spent, latest = accounts.get(id_text(id_), (0, 0))
            return spent + (latest if cost is None else cost) <= limit

        cohort = drawn.only([id_ for id_ in drawn if can_pay(id_)])
        while True:
            visits, first = _bytes_by_client(cohort, (timed := run(cohort)).output.metrics, setup)
            costs = {i: cost + first * (id_text(i) not in accounts) for i, cost in visits.items()}
            paying = [id_ for id_ in cohort if can_pay(id_, costs[id_])]
            if len(paying) == len(cohort):
                break
            if not (paying or so_far):
                raise _too_small("a client's first round", min(costs.values()), limit)
            cohort = cohort.only(paying)
        if self.total and so_far + sum(costs.values()) > self.total:
            if not so_far:
                raise _too_small("the first round", sum(costs.values()), self.total)
            return drawn.only([]), run(drawn.only([])), {**ledger, "is_spent": True}
        refusals = [*ledger.get("refusals", ()), *(id_ not in cohort for id_ in drawn)]
        refusals = refusals[-max(_RECENT_DRAWS, len(drawn)) :]
        charged = {
            id_text(i): (accounts.get(id_text(i), (0, 0))[0] + costs[i], visits[i]) for i in cohort
        }
        ledger = {
            "total": so_far + sum(costs.values()),
            "clients": accounts | charged,
            "refusals": refusals,
            "is_spent": sum(refusals) > max(_RECENT_DRAWS, len(refusals)) / 2,
        }
        return cohort, timed, ledger


def _bytes_by_client(
    cohort: Cohort, metrics: Mapping[str, Any], setup: int
) -> tuple[dict[Any, int], int]:
    """Returns what each client sent and received, and what a new one's set-up takes."""
    if CLIENT_SETUP_BYTES not in metrics:
        raise UserError(
            "A budget needs bytes to count, and this aggregator or downlink does not report them. "
            "Remove the budget, or declare the bytes."
        )
    visits = metrics["clients"][UPLINK_BYTES] + metrics["clients"][DOWNLINK_BYTES]
    return dict(zip(cohort, map(int, visits))), int(metrics[CLIENT_SETUP_BYTES]) + setup


def _too_small(what: str, needed: int, limit: float) -> UserError:
    return UserError(
        f"The budget is {format_bytes(limit)}, and {what} takes {format_bytes(needed)}. Raise the "
        f"budget, or send less: fewer bits each way, or a smaller cohort or model."
    )
