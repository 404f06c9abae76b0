"""Measures how memory and time grow with the cohort, the model and the rounds.

    python benchmarks/rounds/scaling.py [CASE...]

Each case is a new process. With no names, all of them run.
"""

import argparse
import multiprocessing
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import workloads

# The widths of the hidden layers. On 784 features, the first two have 25 million weights.
STACKS = {
    "one_matrix": [4600, 4650],
    "many_matrices": [1000] * 25,
    "deep": [64] * 99,
    "deep_uneven": list(range(64, 163)),
}
BLOCKS = 5


def _megabytes(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) / 1024


def _rounds(model: str, sampling: bool = False) -> Callable[[list[int]], float]:
    """Returns a function that runs a round on clients of the given sizes, and returns its time."""
    import fed_runtime
    import simple_fedavg
    from fed_core.imports import keras, tf

    # isort: split
    import keras_cases

    fed_runtime.set_local_context()
    shape = (4,) if model == "tiny" else (28, 28, 1)
    tiny = lambda: keras.Sequential([keras.layers.Dense(10)])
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


def small_rounds() -> str:
    """Memory over thousands of small rounds, in which a leak of a few bytes a tensor would show."""
    run, rng, sizes = _rounds("tiny"), np.random.default_rng(0), {}
    for round_num in range(1, 5001):
        run(rng.integers(0, 60, 10))
        sizes[round_num] = _megabytes("VmRSS")
    return "; ".join(f"after round {n}: {sizes[n]:.1f} MB" for n in (1000, 2000, 5000))


def stack(input_shape: tuple[int, ...], num_outputs: int, name: str) -> Any:
    """Returns one of the `STACKS`; it is also a model for `fedlean-train`."""
    from fed_core.imports import keras

    layers = keras.layers
    hidden = [layers.Dense(width, "tanh") for width in STACKS[name]]
    first = [keras.Input(input_shape), layers.Flatten()]
    return keras.Sequential([*first, *hidden, layers.Dense(num_outputs)])


def _process(name: str, **parts: Any) -> Any:
    import simple_fedavg
    from fed_core.imports import keras, tf

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    spec = tf.TensorSpec([None, 28, 28, 1]), tf.TensorSpec([None], tf.int32)
    return simple_fedavg.build_fed_avg(partial(stack, (28, 28, 1), 10, name), loss, spec, **parts)


def _train_with_replay(name: str, rounds: int, *, checkpoints: Any = None, **parts: Any) -> None:
    """Trains 4 clients of 20 random images. The block changes in every round, which costs most."""
    import block_replay
    import fed_runtime
    import simple_fedavg

    process = _process(name, server_optimizer=block_replay.CovarianceReplay(BLOCKS), **parts)
    rng = np.random.default_rng(0)
    rows = lambda: (rng.random((20, 28, 28, 1), np.float32), rng.integers(0, 10, 20))
    simple_fedavg.Trainer(
        process,
        [fed_runtime.batched(rows(), 20) for _ in range(4)],
        rounds,
        before_round=lambda state, n: block_replay.change_block(process, state, n % BLOCKS, 1),
        checkpoints=checkpoints,
    ).run()


def _binary_with_replay(name: str, rounds: int, *flags: str) -> None:
    """Is `_train_with_replay` through `fedlean-train`, on 500 images, with scores and export."""
    with tempfile.TemporaryDirectory() as folder:
        images, labels = (part[:500] for part in workloads.fashion_mnist("t10k"))
        np.savez(f"{folder}/images.npz", x=images, y=labels)
        command = [sys.executable, "-m", "experiments.train", f"--data={folder}/images.npz"]
        command += ["--model=scaling:stack", f"--option=name={name}", f"--output_dir={folder}/run"]
        command += ["--num_clients=4", "--batch_size=20", "--client_learning_rate=0.01"]
        command += ["--replay=covariance", f"--num_blocks={min(rounds, BLOCKS)}"]
        command += ["--rounds_per_block=1", "--rounds_per_eval=5", f"--total_rounds={rounds}"]
        paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        subprocess.run([*command, *flags], check=True, stdout=subprocess.DEVNULL, env=environment)


def large_replay(name: str, binary: bool) -> str:
    """Peak memory over two cycles of covariance replay, with checkpoints."""
    if binary:
        _binary_with_replay(name, 2 * BLOCKS + 1)
    else:
        with tempfile.TemporaryDirectory() as folder:
            _train_with_replay(name, 2 * BLOCKS + 1, checkpoints=folder)
    whose = resource.RUSAGE_CHILDREN if binary else resource.RUSAGE_SELF
    return f"peak {resource.getrusage(whose).ru_maxrss / 1024:.0f} MB"


def large_drive() -> str:
    """A round with `drive` over a plain one, on 25 million weights and 8 of the mlp's clients."""
    import compression
    import fed_runtime

    workload = workloads.WORKLOADS["mlp"]._replace(cohort=8)
    clients, drive = workloads.clients(workload), compression.build_aggregator("drive", seed=0)
    processes = [_process("one_matrix", aggregator=each) for each in (None, drive)]
    states, seconds = [process.initialize() for process in processes], np.zeros((2, 6))
    for done in range(seconds.shape[1]):
        cohort = workloads.cohort(workload, done)
        data = [fed_runtime.batched(clients[i], workload.batch_size) for i in cohort]
        for side, process in enumerate(processes):
            start = time.perf_counter()
            states[side] = process.next(states[side], data).state
            seconds[side, done] = time.perf_counter() - start
    plain, coded = seconds[:, 1:]  # The first round compiles.
    least, median, most = np.quantile(coded / plain, [0, 0.5, 1])
    return (
        f"{median:.2f} times ({least:.2f} to {most:.2f}) a plain round of {np.median(plain):.1f} s"
    )


def deep(name: str, codec: str = "lowrank") -> str:
    """Three rounds of 100 layers with importance sampling, a codec and covariance replay."""
    import compression
    import simple_fedavg

    inner = compression.build_aggregator(codec, seed=0)
    sampler = simple_fedavg.ImportanceSamplingFactory(2, inner, seed=0)
    _train_with_replay(name, 3, aggregator=sampler, seed=0)
    return "round 3 is over"


def deep_binary(name: str, *flags: str) -> str:
    """The same through `fedlean-train`."""
    _binary_with_replay(name, 3, *flags)
    return "the model and the report are written"


_SAMPLED = "--importance_sampling", "--expected_clients_per_round=2", "--compression=lowrank"
CASES: dict[str, Callable[[], str]] = {
    "cohort_32": partial(peak, 32, False),
    "cohort_1000": partial(peak, 1000, False),
    "sampled_32": partial(peak, 32, True),
    "sampled_232": partial(peak, 232, True),
    "many_clients": many_clients,
    "long_run": long_run,
    "small_rounds": small_rounds,
    "replay_one_matrix": partial(large_replay, "one_matrix", False),
    "replay_one_matrix_binary": partial(large_replay, "one_matrix", True),
    "replay_many_matrices": partial(large_replay, "many_matrices", False),
    "replay_many_matrices_binary": partial(large_replay, "many_matrices", True),
    "large_drive": large_drive,
    "deep": partial(deep, "deep"),
    "deep_uneven": partial(deep, "deep_uneven"),
    "deep_drive": partial(deep, "deep_uneven", "drive"),
    "deep_binary": partial(deep_binary, "deep", *_SAMPLED),
    "deep_lean": partial(deep_binary, "deep_uneven", "--lean"),
}


def _processor_seconds() -> float:
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def _run(case: str, start: float) -> None:
    result, seconds = CASES[case](), time.time() - start
    print(
        f"{case}: {result}, after {seconds:.0f} s ({_processor_seconds():.0f} s of processor time)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; choose from {', '.join(CASES)}")
    for case in cases:
        child = multiprocessing.get_context("spawn").Process(target=_run, args=(case, time.time()))
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"{case} failed.")


if __name__ == "__main__":
    main()
