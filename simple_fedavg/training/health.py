"""Watches a run for bad clients and for divergence."""

import logging
import math
from typing import Any

import numpy as np
import tree

from simple_fedavg.training.sinks import Record, Row

_PATIENCE = 10  # Bad rounds in a row that end a run; a few can be an unlucky cohort.
_EXPLOSION = 1e6  # A loss or a weight this many times the first has diverged, finite or not.
_NAMED_CLIENTS = 50  # The log names each dropped client once, and stops at this many.

_log = logging.getLogger(__name__)


class DivergedError(RuntimeError):
    """Training cannot go on: no client is valid any more, or the loss has left all bounds."""


class Health:
    """Checks each round for divergence, and logs the clients that were dropped.

    Args:
        first_losses: The run's first finite training and test loss, which this fills in.
        privacy_unit: "client" or "example" for a private run. Whether that gives a model must not
            depend on a value without noise, so it is judged by its weights and not by its losses.

    Attributes:
        fault: What was wrong with the latest round; empty if nothing was.
        idle: Whether no update arrived in the latest round, which then counts as neither good nor
            bad.
    """

    def __init__(self, first_losses: dict[str, float], privacy_unit: str | None = None) -> None:
        self._unit = privacy_unit
        self.fault, self.idle = "", False
        self._bad_rounds = self._lost_rounds = 0
        self._first = first_losses
        self._named: set[Any] = set()

    def observe(self, record: Record, scalars: Row) -> None:
        """Checks a round's record and scalar metrics. Raises `DivergedError` to stop the run."""
        self.idle = len(record.ids) == scalars.get("clients_absent", 0)
        self._warn_if_all_are_lost(record)
        # Where clients are protected, the cohort is secret, and an empty one steps by its noise.
        self.idle &= self._unit != "client"
        if self.idle:
            return
        self._name_dropped_clients(record)
        loss = next((value for key, value in scalars.items() if key.endswith("train_loss")), None)
        self.fault = ""
        if not scalars.get("model_updated", True):
            self.fault = "no client gave a finite update, or the server's step was not finite"
        elif not self._unit and loss is not None and self._unbounded("train", loss):
            self.fault = f"the training loss was out of bounds ({loss:.3g})"
        self._bad_rounds = self._bad_rounds + 1 if self.fault else 0
        if self._bad_rounds >= _PATIENCE:
            self.fail(f"in the last {_PATIENCE} rounds, {self.fault}", record)

    def observe_model(self, record: Record, state: Any) -> None:
        """Checks the test loss, or a private run's weights.

        A loss that was never finite is blamed on the data, and ignored.
        """
        if self._unit:
            tensors = tree.flatten(getattr(state, "global_model_weights", ()))
            kind, what = "weight", "the largest weight"
            value = max((float(np.abs(each).max(initial=0)) for each in tensors), default=None)
        else:
            kind, what, value = "test", "the test loss", record.row.get("test_loss")
        if value is not None and self._unbounded(kind, value) and kind in self._first:
            self.fail(f"{what} is {value:.3g}", record)

    def fail(self, reason: str, record: Record) -> None:
        """Raises `DivergedError` with this reason."""
        raise DivergedError(
            f"Training stopped at round {record.row['round']}: {reason}. Lower the learning rate, "
            f"or check the data for NaN and for features far from unit scale."
        )

    def _unbounded(self, kind: str, loss: float) -> bool:
        if not math.isfinite(loss):
            return True
        return abs(loss) > _EXPLOSION * max(abs(self._first.setdefault(kind, float(loss))), 1.0)

    def _warn_if_all_are_lost(self, record: Record) -> None:
        if record.ids and self._lost_rounds < _PATIENCE:
            self._lost_rounds = self._lost_rounds + 1 if self.idle else 0
            if self._lost_rounds == _PATIENCE:
                _log.warning(
                    "In %d rounds in a row, up to round %d, every client was late or dropped out. "
                    "Raise the deadline, or lower the dropout.",
                    _PATIENCE,
                    record.row["round"],
                )

    def _name_dropped_clients(self, record: Record) -> None:
        if not record.metrics.get("clients_dropped") or len(self._named) >= _NAMED_CLIENTS:
            return
        each = record.metrics["clients"]
        sound = each["valid"] | each["absent"] if "absent" in each else each["valid"]
        new = [id_ for id_, ok in zip(record.ids, sound) if not ok and id_ not in self._named]
        if new:
            self._named.update(new)
            _log.warning(
                "Round %d left out clients that were empty or not finite: %s%s.",
                record.row["round"],
                ", ".join(map(repr, new[:_NAMED_CLIENTS])),
                "; later ones are only counted" if len(self._named) >= _NAMED_CLIENTS else "",
            )
