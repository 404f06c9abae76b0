"""The training loop, which both the binaries and Python programs use."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tff
from fed_core.slow_steps import announced
from simple_fedavg.cohorts.network import Network
from simple_fedavg.process import StatefulProcess
from simple_fedavg.training import running
from simple_fedavg.training.budgets import ByteBudget
from simple_fedavg.training.buffer import Buffer
from simple_fedavg.training.checkpoints import Checkpoint, Checkpoints
from simple_fedavg.training.client_store import ClientStore
from simple_fedavg.training.early_stopping import Best, EarlyStopping, best_rounds
from simple_fedavg.training.health import DivergedError, Health
from simple_fedavg.training.privacy_account import PrivacyAccount
from simple_fedavg.training.progress import Progress
from simple_fedavg.training.round_runner import Clients, RoundResult, RoundRunner
from simple_fedavg.training.setup_bytes import SetupBytes
from simple_fedavg.training.sinks import Record, Row, Sink, scalars

_log = logging.getLogger(__name__)


class Trainer:
    """Runs the rounds of a TFF process, with evaluation, checkpoints and a progress bar.

    Rounds count from 1. Ctrl-C, SIGTERM, `stop()` and any error save the last whole round, and a
    trainer with the same checkpoints carries on from there.

    Args:
        process: A `LearningProcess`, ours or TFF's, or a `StatefulProcess`.
        cohort: Gives a round's clients: a list of their data, or a dict from id to data. A run
            resumes exactly if this depends on the round alone. A list or dict serves every round.
            For a `StatefulProcess`, a function must give dicts. A `Cohort` is such a dict.
        total_rounds: The round to end at.
        network: Simulates each round's duration, and the clients that are late or drop out.
        buffer: Makes the rounds asynchronous, on that network's clock.
        evaluate: Gives a state's scores as a dict, such as `scorer` makes. It is called at the
            start, at the end and every `rounds_per_eval` rounds.
        early_stopping: Keeps the `best` round by a validation score, and may end the run.
        before_round: `(state, round) -> state`, to change hyperparameters or the active block.
        reduce_metrics: Turns a round's metrics into a flat dict. By default, all their scalars.
        sinks: Functions that take each `Record`; a `Sink` also rewinds when a run resumes.
        checkpoints: A folder, or `Checkpoints` for other settings than the default.
        notes: A dict of JSON values, saved with each checkpoint and refilled from it on resuming.
        initial_state: Where a new run starts, instead of `process.initialize()`.
        initial_client_states: The `client_states` that go with that state, by id.
        client_memory: The bytes of clients' states that stay in memory; the rest go to disk.
        progress: Whether to show the bar, and a line for each slow step of the set-up.
        metric: The test score that the bar shows, such as `auc`. By default, accuracy or RMSE.
        privacy: The accountant of a private process. It adds ε to each row, and enforces a budget.
        budget: Limits the bytes of the run or of each client, and may end the run.
        client_setup_bytes: What each client is sent once besides weights: `data.setup_bytes`.
    """

    def __init__(
        self,
        process: tff.templates.IterativeProcess,
        cohort: Callable[[int], Clients] | Clients,
        total_rounds: int,
        *,
        network: Network | None = None,
        buffer: Buffer | None = None,
        evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
        rounds_per_eval: int = 10,
        early_stopping: EarlyStopping | None = None,
        before_round: Callable[[Any, int], Any] = lambda state, _: state,
        reduce_metrics: Callable[[Any], Mapping[str, Any]] = scalars,
        sinks: Sequence[Callable[[Record], None]] = (),
        checkpoints: Checkpoints | str | os.PathLike | None = None,
        notes: dict[str, Any] | None = None,
        initial_state: Any = None,
        initial_client_states: Mapping[Any, Any] | None = None,
        client_memory: int = 500_000_000,
        progress: bool = True,
        metric: str | None = None,
        privacy: PrivacyAccount | None = None,
        budget: ByteBudget | None = None,
        client_setup_bytes: int = 0,
    ) -> None:
        total_rounds = check_whole("total_rounds", total_rounds, 1)
        rounds_per_eval = check_whole("rounds_per_eval", rounds_per_eval, 1)
        if privacy:
            privacy.check_budget(total_rounds)
        self._privacy, self._early_stopping = privacy, early_stopping
        self._privacy_unit = privacy.unit if privacy else getattr(process, "privacy_unit", None)
        _check_early_stopping(early_stopping, evaluate, self._privacy_unit)
        if budget and self._privacy_unit == "client":
            raise UserError(
                "A budget would end the run by its cohorts' sizes, which the privacy account takes "
                "to be secret. Limit total_rounds instead."
            )
        self._setup_bytes = check_whole("client_setup_bytes", client_setup_bytes, 0)
        if isinstance(checkpoints, str | os.PathLike):
            checkpoints = Checkpoints(checkpoints)
        self._process, self._total_rounds = process, total_rounds
        self._clients = _client_store(process, initial_state, initial_client_states, client_memory)
        self._rounds = RoundRunner(process, cohort, network, privacy, budget, buffer, self._clients)
        self._has_buffer = buffer is not None
        self._initial_client_states = initial_client_states or {}
        self._evaluate, self._rounds_per_eval = evaluate, rounds_per_eval
        self._before_round, self._reduce_metrics = before_round, reduce_metrics
        self._sinks = list(sinks)
        self._progress = progress
        if progress:
            self._sinks.append(Progress(total_rounds, metric))
        self._checkpoints = checkpoints
        # `_latest` is the last finished round; -1 until the start has been recorded. A single
        # assignment advances it, so an interrupt always finds a round number with its own state.
        kept = {"user": {} if notes is None else notes, "first_losses": {}}
        kept |= {"first_rounds": {}, "totals": {}, "validation": {}, "ledger": {}}
        self._latest = Checkpoint(-1, initial_state, kept)
        self._saved_round = -1
        self._rounds_on_disk: list[int] = []
        self._stopping = threading.Event()
        self._running: futures.Future | None = None

    @property
    def round(self) -> int:
        """How many rounds are done."""
        return max(self._latest.round, 0)

    @property
    def state(self) -> Any:
        """The state after those rounds."""
        return self._latest.state

    @property
    def client_states(self) -> Mapping[Any, Any]:
        """The state of each client whose state has changed, by id. It is read as it is needed."""
        return {} if self._clients is None else self._clients

    @property
    def best(self) -> Best:
        """The best round so far, by the score of `early_stopping`."""
        at = self._latest
        if not (notes := at.notes["validation"]):
            raise UserError("There is no best round: give the trainer early_stopping, and run it.")
        if notes.get("best_between") == at.round:
            return Best(at.round, at.state, self.client_states)
        [number] = best_rounds(notes, [at.round])
        return Best(number, at.best, {} if self._clients is None else self._clients.after(number))

    @property
    def stopped_early(self) -> bool:
        """Whether the `budget` or the patience of `early_stopping` ended the run."""
        stopping, notes = self._early_stopping, self._latest.notes["validation"]
        is_over = bool(stopping and stopping.is_over(notes)) and self.round < self._total_rounds
        return is_over or self.budget_spent

    @property
    def budget_spent(self) -> bool:
        """Whether the `budget` allows no more rounds."""
        return self._latest.notes["ledger"].get("is_spent", False)

    def run(self) -> Any:
        """Trains up to `total_rounds`, or until it is stopped, and returns the state.

        Raises:
            DivergedError: Training could not go on. `state` is then the last good one.
        """
        self._get_ready()
        with running.sigterm_as_exit():
            return self._train()

    def start(self) -> None:
        """Starts `run` on a background thread, in the TFF context of the calling thread."""
        self._get_ready()
        self._running = running.in_background(self._train)

    def stop(self) -> None:
        """Asks the run to save and end after the round in progress."""
        self._stopping.set()

    def join(self, timeout: float | None = None) -> Any:
        """Waits for the thread and returns the state, or raises what the thread raised.

        Raises:
            TimeoutError: The thread is still running after `timeout` seconds.
        """
        if self._running is None:
            raise UserError("join() needs a run: call start() first.")
        try:
            return self._running.result(timeout)
        except KeyboardInterrupt:
            self.stop()
            futures.wait([self._running])
            raise

    def _get_ready(self) -> None:
        if self._running and not self._running.done():
            raise UserError("This trainer is already running: call stop() and join() first.")
        self._stopping.clear()

    def _train(self) -> Any:
        with contextlib.ExitStack() as stack:
            if self._latest.state is None:
                with announced("Initializing the state", self._progress):
                    self._latest = self._latest._replace(state=self._process.initialize())
            if self._checkpoints:
                stack.enter_context(self._checkpoints.held())
                with announced("Loading the checkpoint", self._progress):
                    self._resume(self._checkpoints)
            if self._clients is not None:
                self._open_clients(self._clients)
                stack.callback(self._rewind_clients, self._clients)
            for sink in self._sinks:
                if isinstance(sink, Sink):
                    sink.open(self._latest.round + 1)
                    stack.callback(sink.close)
            stack.callback(self._save)
            self._loop()
        return self.state

    def _resume(self, checkpoints: Checkpoints) -> None:
        saved = checkpoints.load(self.state, self._clients)
        self._rounds_on_disk = checkpoints.rounds()
        if saved is None:
            return
        if saved.round > self._total_rounds:
            raise UserError(
                f"The run in {checkpoints.folder} is at round {saved.round}, past total_rounds="
                f"{self._total_rounds}. Ask for more rounds, or choose another folder."
            )
        if saved.at_work and not self._has_buffer:
            raise UserError(
                f"The run in {checkpoints.folder} has clients at work: give its buffer."
            )
        if self._early_stopping:
            self._early_stopping.check_resumes(
                saved.notes.get("validation", {}), checkpoints.folder
            )
        else:
            saved = saved._replace(notes=saved.notes | {"validation": {}}, best=None)
        self._latest = self._latest._replace(notes=self._latest.notes | {"validation": {}})
        for name, part in self._latest.notes.items():
            part.update(saved.notes.get(name, {}))
        self._latest, self._saved_round = saved._replace(notes=self._latest.notes), saved.round
        _log.info("Resuming after round %d.", saved.round)

    def _open_clients(self, clients: ClientStore) -> None:
        """Starts the store of a new run. One that resumes has it from its checkpoint."""
        if self._latest.round < 0:
            clients.open(self._checkpoints.clients_file if self._checkpoints else None)
            clients.put(0, self._initial_client_states.items())

    def _rewind_clients(self, clients: ClientStore) -> None:
        """Drops what came after the round that the run ends at, unless a checkpoint needs it."""
        saved = self._checkpoints.rounds() if self._checkpoints else []
        clients.rewind(max([self._latest.round, *saved]))

    def _loop(self) -> None:
        health = Health(self._latest.notes["first_losses"], self._privacy_unit)
        setup = SetupBytes(self._latest.notes["first_rounds"], self.round, self._setup_bytes)
        if self._latest.round < 0:
            with announced("Evaluating the initial model", self._progress):
                first = self._record(RoundResult(self.state, [], {}, {}, 0, {}), {"round": 0})
            health.observe_model(first, self.state)
            self._save()
        good = self._latest  # The latest state that a round has started from without a fault.
        start = self.round
        try:
            while self.round < self._total_rounds:
                if self._stopping.is_set() or self.stopped_early:
                    break
                before = self._latest
                is_first = self.round == start
                with announced(
                    "Compiling and running the first round", self._progress and is_first
                ):
                    record, found = self._round(self.round + 1, setup)
                health.observe(record, found)
                if not (health.fault or health.idle):
                    good = before
                health.observe_model(record, self.state)
                if not health.fault and self._checkpoints and self._checkpoints.due():
                    self._save()
                if self._clients is not None:
                    needed = [good.round, *self._rounds_on_disk]
                    bests = best_rounds(self._latest.notes["validation"], [*needed, self.round])
                    self._clients.retain({*needed, *bests})
                if health.fault and self.round == self._total_rounds and good.round == 0:
                    health.fail(health.fault, record)
        except DivergedError:
            self._latest = good
            raise

    def _round(self, number: int, setup: SetupBytes) -> tuple[Record, Row]:
        """Runs and records a round. Returns its record, and all the scalars of its metrics."""
        state = self._before_round(self.state, number)
        notes, at_work = self._latest.notes, self._latest.at_work
        result = self._rounds.run(number, state, setup, notes["totals"], notes["ledger"], at_work)
        found = scalars(result.metrics)
        reduced = found if self._reduce_metrics is scalars else self._reduce_metrics(result.metrics)
        return self._record(result, {"round": number, **reduced, "seconds": result.seconds}), found

    def _record(self, result: RoundResult, row: Row) -> Record:
        """Evaluates if that is due, passes the record to the sinks, and advances the round."""
        record, number = Record(row, result.ids, result.metrics), row["round"]
        state, totals, ledger = result.state, result.totals, result.ledger
        if self._privacy:
            record.row.update(self._privacy.row(number))
        regular, judged = number % self._rounds_per_eval == 0, self._latest.notes["validation"]
        if self._evaluate and (regular or number == self._total_rounds or ledger.get("is_spent")):
            record.row.update(self._evaluate(state))
            if self._early_stopping:
                judged = self._early_stopping.after(judged, record.row, regular=regular)
        for sink in self._sinks:
            sink(record)
        best = state if number in best_rounds(judged, [number]) else self._latest.best
        notes = self._latest.notes | {"totals": totals, "validation": judged, "ledger": ledger}
        self._latest = Checkpoint(number, state, notes, best, result.at_work)
        return record

    def _save(self) -> None:
        if self._checkpoints and self._latest.round != self._saved_round:
            for sink in self._sinks:
                if isinstance(sink, Sink):
                    sink.sync()
            with announced("Saving a checkpoint", self._progress):
                self._checkpoints.save(self._latest, self._clients)
            self._saved_round, self._rounds_on_disk = self._latest.round, self._checkpoints.rounds()


def _check_early_stopping(stopping: Any, evaluate: Any, privacy_unit: str | None) -> None:
    if stopping is not None and not (isinstance(stopping, EarlyStopping) and evaluate):
        raise UserError(
            "early_stopping must be an EarlyStopping, and needs evaluate for its score."
        )
    if stopping and privacy_unit:
        raise UserError(
            "early_stopping would choose a round by scores that have no noise, outside the privacy "
            "account. Fix total_rounds beforehand, and keep the last."
        )


def _client_store(
    process: Any, state: Any, client_states: Mapping[Any, Any] | None, max_bytes: int
) -> ClientStore | None:
    """Returns an empty store, or None for a process whose clients keep nothing."""
    max_bytes = check_whole("client_memory", max_bytes, 0)
    if not isinstance(process, StatefulProcess):
        if client_states:
            raise UserError("This process's clients keep no state: remove initial_client_states.")
        return None
    trained = state is not None and process.rounds_done(state) > 0
    if (client_states is None and trained) or (client_states and not trained):
        raise UserError(
            "A trained initial_state and its initial_client_states go together: give both, as a "
            "trainer's state and client_states. To keep only the model, use set_model_weights."
        )
    return ClientStore(process.initial_client_state(), max_bytes)
