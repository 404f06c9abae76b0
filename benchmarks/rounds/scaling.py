"""Measures how memory and time grow with the cohort and over rounds. Each case is a new process."""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def _megabytes(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) / 1024


def _rounds(model: str, sampling: bool = False) -> Callable[[list[int]], float]:
    """Returns a function that runs a round on clients of the given sizes, and returns its time."""
    import fed_runtime
    import simple_fedavg
    from fed_core.imports import tf

    # isort: split
    import keras_cases

    fed_runtime.set_local_context()
    shape = (4,) if model == "tiny" else (28, 28, 1)
    tiny = lambda: tf.keras.Sequential([tf.keras.layers.Dense(10)])
    process = simple_fedavg.build_fed_avg(
        tiny if model == "tiny" else lambda: keras_cases.shared_model(model),
        keras_cases.loss(),
        (tf.TensorSpec([None, *shape]), tf.TensorSpec([None], tf.int64)),
        aggregator=simple_fedavg.ImportanceSamplingFactory(3) if sampling else None,
    )
    rng = np.random.default_rng(0)
    x, y = rng.random((200, *shape), np.float32), rng.integers(0, 10, 200)
    state = process.initialize()

    def run(sizes: list[int]) -> float:
        nonlocal state
        start = time.perf_counter()
        state = process.next(state, [fed_runtime.batched((x[:n], y[:n]), 20) for n in sizes]).state
        return time.perf_counter() - start

    return run


def peak(clients: int, sampling: bool) -> str:
    """Peak memory of a round of cnn clients, which share their data."""
    _rounds("cnn", sampling)([5] * clients)
    return f"{clients} cnn clients{', sampled' * sampling}: peak {_megabytes('VmHWM'):.0f} MB"


def many_clients() -> str:
    """Time of a round of clients with 1 to 5 examples of 4 features."""
    run = _rounds("tiny")
    sizes = lambda count: [1 + i % 5 for i in range(count)]
    times = [np.median([run(sizes(count)) for _ in range(3)]) for count in (10, 10_000, 100_000)]
    return f"10,000 tiny clients: {times[1]:.2f} s a round; 100,000: {times[2]:.2f} s"


def long_run() -> str:
    """Memory over 500 rounds in which the sizes of cohort and clients vary."""
    run, rng, sizes = _rounds("mlp", sampling=True), np.random.default_rng(0), {}
    for round_num in range(1, 501):
        run(rng.integers(0, 60, rng.integers(1, 20)))
        sizes[round_num] = _megabytes("VmRSS")
    return "; ".join(f"after round {n}: {sizes[n]:.0f} MB" for n in (50, 250, 500))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    cases: list[tuple[Any, ...]] = [(peak, 32, False), (peak, 1000, False)]
    cases += [(peak, 32, True), (peak, 232, True), (many_clients,), (long_run,)]
    for case, *args in cases:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(case, args), flush=True)


if __name__ == "__main__":
    main()
