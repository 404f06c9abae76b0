"""Runs one round for the `Trainer`: draws the cohort, and passes its clients' states in and out."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fed_core.errors import UserError
from fed_core.imports import tff
from simple_fedavg.cohorts.cohort import Cohort
from simple_fedavg.cohorts.network import Network, TimedOutput
from simple_fedavg.process import CohortProcess
from simple_fedavg.training.budgets import ByteBudget, Ledger
from simple_fedavg.training.client_store import ClientStore
from simple_fedavg.training.privacy_account import PrivacyAccount
from simple_fedavg.training.setup_bytes import SetupBytes
from simple_fedavg.training.sinks import Row

Clients = Mapping[Any, Any] | Sequence[Any]


class RoundResult(NamedTuple):
    """What one round produced."""

    state: Any
    ids: list[Any]  # Of the cohort's clients.
    metrics: Mapping[str, Any]  # The process's metrics, with `totals` added.
    totals: Row  # The set-up bytes and the simulated seconds of the run so far.
    seconds: float  # Wall-clock time.
    ledger: Ledger  # What has been spent of the budget.


class RoundRunner:
    """Runs single rounds of a process over a simulated network.

    Args:
        process, cohort, network, privacy, budget: As for `Trainer`.
        clients: The store of the clients' states; None if the process keeps none.
    """

    def __init__(
        self,
        process: tff.templates.IterativeProcess,
        cohort: Callable[[int], Clients] | Clients,
        network: Network | None,
        privacy: PrivacyAccount | None,
        budget: ByteBudget | None,
        clients: ClientStore | None,
    ) -> None:
        if not isinstance(network, Network | None):
            raise UserError(f"network must be a Network, not a {type(network).__name__}.")
        if not isinstance(budget, ByteBudget | None):
            raise UserError(
                f"budget must be a ByteBudget, such as ByteBudget(10**6), not {budget}."
            )
        self._process, self._network = process, network or Network()
        self._cohort = cohort if callable(cohort) else lambda _: Cohort.of(cohort)
        self._privacy, self._budget, self._clients = privacy, budget, clients
        if privacy and privacy.unit == "example" and self._network.deadline:
            raise UserError(
                "A deadline drops a client by how many rows it drew, which DP-SGD's account takes "
                "to be secret. Use client_dropout instead."
            )

    def run(
        self, number: int, state: Any, setup: SetupBytes, before: Row, ledger: Ledger
    ) -> RoundResult:
        """Runs round `number` from `state`, after a round with these `totals` and this `ledger`."""
        began = time.perf_counter()
        given = self._cohort(number)
        cohort, has_ids = Cohort.of(given), isinstance(given, Mapping)
        owned = {
            "a state": self._clients is not None,
            "a speed": self._network.needs_ids,
            "a budget": self._budget,
        }
        for own in (name for name, has in owned.items() if has and not has_ids):
            raise UserError(
                f"Here each client has {own} of its own, so cohort must return a dict from each "
                f"client's id to its data, not a {type(given).__name__}."
            )
        if self._privacy:
            self._privacy.check_batches(cohort)
        run = functools.partial(self._run_process, number, state)
        if self._budget:
            cohort, timed, ledger = self._budget.run_round(
                cohort, run, ledger, setup.besides_weights
            )
        else:
            timed = run(cohort)
        output, simulated = timed
        if self._clients is not None:
            self._clients.put(number, zip(cohort, output.client_states))
        seconds = round(time.perf_counter() - began, 6)
        totals = setup.charge(number, cohort, output.metrics, before, has_ids=has_ids)
        if simulated is not None:
            totals["simulated_seconds"] = before.get("simulated_seconds", 0) + simulated
        if totals:
            output.metrics.update(totals)
        return RoundResult(output.state, list(cohort), output.metrics, totals, seconds, ledger)

    def _run_process(self, number: int, state: Any, cohort: Cohort) -> TimedOutput:
        """Runs the process over the network."""
        kept = () if self._clients is None else (self._clients.fetch(cohort),)

        def run(cohort: Cohort) -> Any:
            if isinstance(self._process, CohortProcess):
                return self._process.next_for(state, cohort, *kept)
            if not cohort.is_plain:
                raise UserError(
                    "A cohort's probabilities, a deadline and dropout need a process from "
                    "build_fed_avg. Use that, or leave them out."
                )
            return self._process.next(state, list(cohort.values()))

        return self._network.run_round(number, cohort, run)
