"""Times this checkout beside another one, round by round, and prints a Markdown table.

Each side is a process that runs its own checkout's workload. The two take turns on the same
cohorts, so the machine's drift falls on both, and a ratio is the median over those pairs.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import compare

CHECKOUT = Path(__file__).resolve().parents[2]
NAMES = [*compare.SHARED, "cnn256", *compare.DEEP, *compare.WIDER, "separable", "layer_norm"]
LEAST_ROUNDS = 3

# One side. It runs a round for each line that it reads, and answers with the two clocks' seconds.
# Those of round 1 count from the start of the process.
_SIDE = """
import sys, time
import fedlean_round, fed_runtime, keras_cases, workloads

case, start = keras_cases.load(sys.argv[1]), (float(sys.argv[2]), 0.0)
fed_runtime.set_local_context()
process = fedlean_round.build(case)
state = process.initialize()
for number, _ in enumerate(sys.stdin):
    start = (time.time(), time.process_time()) if number else start
    cohort = workloads.cohort(case.workload, number)
    data = [fed_runtime.batched(case.clients[i], case.workload.batch_size) for i in cohort]
    state = process.next(state, data).state
    print(time.time() - start[0], time.process_time() - start[1], flush=True)
"""


def rounds(checkout: Path, python: str, workload: str) -> Iterator[list[float]]:
    """Yields the seconds of each round of a new process, by the clock and of processor time."""
    paths = os.pathsep.join(map(str, [checkout, checkout / "benchmarks" / "rounds"]))
    environment = os.environ | {"PYTHONPATH": paths, "TF_CPP_MIN_LOG_LEVEL": "3"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    np.ones(1 << 27)  # A virtual machine is slow to hand out memory that it has not used of late.
    command = [python, "-P", "-c", _SIDE, workload, str(time.time())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as side:
        while True:
            print(file=side.stdin, flush=True)
            if not (answer := side.stdout.readline()):
                sys.exit(f"{workload} failed in {checkout}.")
            yield [float(seconds) for seconds in answer.split()]


def side_by_side(sides: list[tuple[Path, str]], workload: str, seconds: float) -> np.ndarray:
    """Returns seconds as [round, side, clock]. The sides take turns to go first."""
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(contextlib.closing(rounds(*s, workload))) for s in sides]
        found = [[next(run) for run in runs]]
        end = time.time() + seconds
        for order in itertools.cycle([-1, 1]):
            if len(found) > LEAST_ROUNDS and time.time() > end:
                break
            found.append([next(run) for run in runs[::order]][::order])
    return np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="the other checkout")
    parser.add_argument("python", help="the Python of its environment")
    parser.add_argument("--workloads", nargs="+", default=NAMES, choices=NAMES, help="to run")
    parser.add_argument("--seconds", type=float, default=5, help="of rounds, for each workload")
    parser.add_argument("--processor_time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    sides = [(args.checkout.resolve(), args.python), (CHECKOUT, sys.executable)]
    for side in sides:  # Python compiles the modules, and the system reads them from the disk.
        next(rounds(*side, "one_client"))
    print("| Workload | Rounds | Other, s | This, s | Times | Its quartiles ", end="")
    print("| Other, to the end of round 1, s | This, s | Difference, s |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for workload in args.workloads:
        seconds = side_by_side(sides, workload, args.seconds)[..., int(args.processor_time)]
        first, later = seconds[0], seconds[1:]
        other, this = np.median(later, 0)
        low, ratio, high = np.quantile(later[:, 1] / later[:, 0], [0.25, 0.5, 0.75])
        print(
            f"| {workload} | {len(later)} | {other:.3g} | {this:.3g} | {ratio:.2f} "
            f"| {low:.2f} to {high:.2f} | {first[0]:.1f} | {first[1]:.1f} "
            f"| {first[1] - first[0]:+.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
