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
from simple_fedavg.training.buffer import Buffer, BufferedRound
from simple_fedavg.training.client_store import ClientStore
from simple_fedavg.training.privacy_account import PrivacyAccount
from simple_fedavg.training.setup_bytes import SetupBytes
from simple_fedavg.training.sinks import Row
from simple_fedavg.training.visits import Visit

Clients = Mapping[Any, Any] | Sequence[Any]


class RoundResult(NamedTuple):
    """What one round produced."""

    state: Any
    ids: list[Any]  # Of the cohort's clients.
    metrics: Mapping[str, Any]  # The process's metrics, with `totals` added.
    totals: Row  # The set-up bytes and the simulated seconds of the run so far.
    seconds: float  # Wall-clock time.
    ledger: Ledger  # What has been spent of the budget.
    at_work: tuple[Visit, ...] = ()  # The visits that go on past an asynchronous round.


class RoundRunner:
    """Runs single rounds of a process over a simulated network.

    Args:
        process, cohort, network, privacy, budget, buffer: As for `Trainer`.
        clients: The store of the clients' states; None if the process keeps none.
    """

    def __init__(
        self,
        process: tff.templates.IterativeProcess,
        cohort: Callable[[int], Clients] | Clients,
        network: Network | None,
        privacy: PrivacyAccount | None,
        budget: ByteBudget | None,
        buffer: Buffer | None,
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
        self._buffer = buffer
        if buffer is not None:
            self._check_buffer()
        if privacy and privacy.unit == "example" and self._network.deadline:
            raise UserError(
                "A deadline drops a client by how many rows it drew, which DP-SGD's account takes "
                "to be secret. Use client_dropout instead."
            )

    def run(
        self,
        number: int,
        state: Any,
        setup: SetupBytes,
        before: Row,
        ledger: Ledger,
        at_work: Sequence[Visit],
    ) -> RoundResult:
        """Runs round `number` from `state`. The last three are as the round before left them."""
        began = time.perf_counter()
        given = self._cohort(number)
        cohort, has_ids = Cohort.of(given), isinstance(given, Mapping)
        owned = {
            "a state": self._clients is not None,
            "a speed": self._network.needs_ids,
            "a budget": self._budget,
            "a pace": self._buffer,
        }
        for own in (name for name, has in owned.items() if has and not has_ids):
            raise UserError(
                f"Here each client has {own} of its own, so cohort must return a dict from each "
                f"client's id to its data, not a {type(given).__name__}."
            )
        if self._privacy:
            self._privacy.check_batches(cohort)
        if self._buffer:
            parts = self._buffer, self._process, self._network, self._clients
            timed, events = BufferedRound(*parts, number, state, cohort).run(at_work)
            started = list(dict.fromkeys(visit.id for visit in events.started))
            ended, at_work = [visit.id for visit in events.ended], events.at_work
        else:
            cohort, timed, ledger = self._run_at_once(number, state, cohort, ledger, setup)
            started = ended = list(cohort)
        output, simulated = timed
        seconds = round(time.perf_counter() - began, 6)
        totals = setup.charge(number, started, output.metrics, before, has_ids=has_ids)
        if simulated is not None:
            totals["simulated_seconds"] = before.get("simulated_seconds", 0) + simulated
        if totals:
            output.metrics.update(totals)
        metrics, at_work = output.metrics, tuple(at_work)
        return RoundResult(output.state, ended, metrics, totals, seconds, ledger, at_work)

    def _check_buffer(self) -> None:
        if not (isinstance(self._buffer, Buffer) and isinstance(self._process, CohortProcess)):
            raise UserError("buffer must be a Buffer, and needs a process from build_fed_avg.")
        if not self._network.has_clock:
            raise UserError("A buffer needs a network with a speed, to tell whose upload is first.")
        if self._budget or self._privacy:
            raise UserError("A budget or a privacy account goes by whole cohorts; remove buffer.")
        self._process.split_round  # noqa: B018  It refuses the methods that cannot wait.

    def _run_at_once(
        self, number: int, state: Any, cohort: Cohort, ledger: Ledger, setup: SetupBytes
    ) -> tuple[Cohort, TimedOutput, Ledger]:
        """Runs a synchronous round, with the part of the cohort that a budget allows."""
        run = functools.partial(self._run_process, number, state)
        if self._budget:
            cohort, timed, ledger = self._budget.run_round(
                cohort, run, ledger, setup.besides_weights
            )
        else:
            timed = run(cohort)
        if self._clients is not None:
            self._clients.put(number, zip(cohort, timed.output.client_states))
        return cohort, timed, ledger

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
