"""What a run writes in each round: metrics.csv, clients.csv and TensorBoard's events."""

import csv
import time
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from experiments.folders import history, private_files, run_folder
from experiments.migrations import old_metrics
from fed_core import measurements
from fed_core.imports import tf
from fed_core.tables import open_csv
from simple_fedavg import CsvSink, Record, Sink
from simple_fedavg.training.sinks import Row

_TRAFFIC = ("clients_uploaded", "clients_dropped", "uplink_bytes", "downlink_bytes")
_TOTALS = ("total_uplink_bytes", "total_downlink_bytes", "total_bytes")
_NETWORK = ("setup_bytes", "clients_absent", "simulated_seconds", "staleness")
_CLIENT = ("examples", "loss", "probability", "uplink_bytes", "valid")
_CLIENT_NETWORK = (
    "downlink_bytes",
    "cohort_probability",
    "absent",
    "simulated_seconds",
    "staleness",
)


def sinks(run: run_folder.RunFolder, attackers: Container[str] | None = None) -> list[Sink]:
    """Returns the sinks of a run."""
    folder, flags, score = run.path, run.manifest["flags"], run.manifest["score"]
    blocks, federated = bool(run.manifest["blocks"]), not flags["baseline"]
    first = ["train_loss", "test_loss", f"test_{score}", *_TRAFFIC, "seconds", *_TOTALS]
    sent = (*_CLIENT, *_CLIENT_NETWORK) if federated else ("examples", "loss", "valid")

    mark = private_files.column(flags)

    def client_rows(record: Record) -> list[Row]:
        each = record.metrics.get("clients", {})
        columns = {"id": record.ids} | {name: each[name] for name in sent if name in each}
        if "absent" in columns:  # Nothing of theirs arrived that could be judged.
            columns["valid"] = np.where(each["absent"], None, each["valid"])
        if attackers is not None:
            columns["attacker"] = [id_ in attackers for id_ in record.ids]
        number = record.row["round"]
        return [
            dict(zip(columns, values), round=number, **mark) for values in zip(*columns.values())
        ]

    return [
        CsvSink(
            folder / run_folder.METRICS,
            first + ["block"] * blocks,
            lambda record: [record.row | mark],
            upgrade=old_metrics.with_total,
        ),
        CsvSink(folder / run_folder.CLIENTS, ["id", *_CLIENT], client_rows),
        TensorBoard(folder, private_files.notice(flags)),
    ]


def reduce(metrics: Mapping[str, Any], *, federated: bool) -> Row:
    """Returns a round's cells of metrics.csv. A baseline sends nothing, so it has no bytes."""
    names = (*_TRAFFIC, *_TOTALS, *_NETWORK) if federated else ("clients_dropped",)
    row = {"train_loss": metrics["train"]["loss"]} | {
        name: metrics[name] for name in names if name in metrics
    }
    layer = metrics.get("aggregator")
    while isinstance(layer, Mapping):  # A sampler nests the codec's measurements.
        if measurements.AGGREGATE_ERROR in layer:
            return row | {measurements.AGGREGATE_ERROR: layer[measurements.AGGREGATE_ERROR]}
        layer = layer.get("inner")
    return row


def _text_summary(tag: str, text: str) -> Any:
    summary = tf.compat.v1.Summary()
    value = summary.value.add(tag=tag, tensor=tf.make_tensor_proto(text))
    value.metadata.plugin_data.plugin_name = "text"
    return summary


class TensorBoard(Sink):
    """Mirrors metrics.csv, which must be opened first: a resumed run's events are made from it."""

    def __init__(self, folder: Path, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._folder, self._metrics = folder / "tensorboard", folder / run_folder.METRICS

    def open(self, first_round: int) -> None:
        self._folder.mkdir(exist_ok=True)
        for old in self._folder.glob("events.out.tfevents.*.fedlean"):
            old.unlink()
        path = self._folder / f"events.out.tfevents.{time.time_ns()}.fedlean"
        self._writer = tf.io.TFRecordWriter(str(path))
        self._write(tf.compat.v1.Event(file_version="brain.Event:2"))
        for tag, text in self._texts.items():
            self._write(tf.compat.v1.Event(summary=_text_summary(tag, text)))
        with open_csv(self._metrics, "r") as file:
            for row in csv.DictReader(file):
                self(Record(row, (), {}))

    def __call__(self, record: Record) -> None:
        event = tf.compat.v1.Event(step=int(record.row["round"]))
        for name, value in record.row.items():
            if name != "round" and history.is_number(value):
                event.summary.value.add(tag=name, simple_value=float(value))
        self._write(event)

    def sync(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        self._writer.write(event.SerializeToString())
