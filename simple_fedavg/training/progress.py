"""A progress bar for terminals, notebooks and log files."""

import math
import sys
import warnings

from tqdm import TqdmWarning

from fed_core.epsilon import statement
from fed_core.metrics import METRICS
from fed_core.tables import format_bytes
from simple_fedavg.training.sinks import Record, Sink

with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm  # It warns in a notebook that has no widgets, and draws text.

_FORMAT = "{desc}{n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"


class Progress(Sink):
    """Shows the round, the latest loss and test score, and the bytes and ε so far."""

    def __init__(self, total_rounds: int, metric: str | None = None) -> None:
        self._forms = {"train_loss": "loss {:.4g}"}
        for name in [metric] if metric else ["accuracy", "rmse"]:
            known = METRICS.get(name) if name != "loss" else None
            form = f"{known.title} {{:{known.form}}}" if known else f"test {name} {{:.4g}}"
            self._forms[f"test_{name}"] = form
        self._total = total_rounds
        self._shown: dict[str, str] = {}

    def open(self, first_round: int) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc="Round ",
            initial=max(first_round - 1, 0),
            total=self._total,
            bar_format=_FORMAT,
            mininterval=0.2 if watched else 10,  # A log file keeps every redraw.
            dynamic_ncols=sys.stderr.isatty(),
        )

    def __call__(self, record: Record) -> None:
        row, forms = record.row, self._forms
        known = [key for key in forms if key in row and not math.isnan(row[key])]
        self._shown |= {key: forms[key].format(row[key]) for key in known}
        parts = [self._shown[key] for key in forms if key in self._shown]
        if "total_bytes" in row:
            setup = " + set-up" if row.get("setup_bytes") else ""
            parts.append(f"{format_bytes(row['total_bytes'])} up + down{setup}")
        elif "total_uplink_bytes" in row:  # The downlink is unknown.
            parts.append(f"{format_bytes(row['total_uplink_bytes'])} up")
        if "privacy_unit" in row:
            parts.append(statement(row))
        self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update(row["round"] - self._bar.n)

    def close(self) -> None:
        self._bar.close()
