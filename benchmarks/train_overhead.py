"""Times a round through fedlean-train, with its logs and checkpoints, against the bare next().

    python benchmarks/train_overhead.py mlp|cnn [FLAGS OF fedlean-train]

Both times come from the same rounds of one run: the wall clock from the end of round 1 to the end
of the last but one, and the part of it spent inside `process.next`. Evaluation is timed apart.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from experiments import train
from experiments.runs import scoring
from fed_core.imports import tff

WORKLOADS = {
    "mlp": "--model=mlp --train_clients_per_round=100 --total_rounds=152",
    "cnn": "--model=cnn --train_clients_per_round=32 --total_rounds=12",
}
COMMON = "--dataset=fashion_mnist --partition=iid --num_clients=600 --batch_size=20"


def timed(function: Callable, spans: list[tuple[float, float]]) -> Callable:
    def call(*args: Any) -> Any:
        began = time.perf_counter()
        result = function(*args)
        spans.append((began, time.perf_counter()))
        return result

    return call


def main(workload: str, *more: str) -> None:
    rounds: list[tuple[float, float]] = []
    evaluations: list[tuple[float, float]] = []
    process = tff.learning.templates.LearningProcess
    timed_next = property(lambda self: timed(super(process, self).next, rounds))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(process, "next", timed_next),
        mock.patch.object(scoring.Scorer, "__call__", timed(scoring.Scorer.__call__, evaluations)),
    ):
        train.main([*f"{COMMON} {WORKLOADS[workload]}".split(), *more, f"--output_dir={folder}"])
    start, end, count = rounds[1][0], rounds[-1][0], len(rounds) - 2
    each = lambda spans: sum(b - a for a, b in spans if start <= a < end) / count
    bare, evaluation = each(rounds), each(evaluations)
    logged = (end - start) / count - evaluation
    print(
        f"{workload}, seconds a round: bare {bare:.4f}; with cohorts, logs and checkpoints "
        f"{logged:.4f} ({logged / bare:.3f} times); with evaluation too {logged + evaluation:.4f} "
        f"({(logged + evaluation) / bare:.3f} times)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
