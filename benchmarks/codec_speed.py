"""Times encoding, decoding and averaging a cohort's Gaussian updates, in turn with FedJAX.

FedJAX 0.0.17 needs an environment of its own: give its interpreter as --fedjax_python.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import compression
import fed_runtime
from experiments.models import zoo
from fed_core.imports import tff

COMPARED = ["uniform", "terngrad", "rotated", "drive"]
OPTIONS = {"uniform": {"num_levels": 4}, "rotated": {"num_levels": 4}}


@contextlib.contextmanager
def fedjax(python: str | None, shapes: list, clients: int) -> Iterator[Callable | None]:
    """Yields a function from an aggregator's name to the seconds of one call, or None."""
    if not python:
        yield None
        return
    command = [python, Path(__file__).with_name("codec_fedjax.py"), json.dumps([shapes, clients])]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def seconds(name: str) -> float:
            print(name, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=COMPARED, help="NAME, or NAME+entropy")
    parser.add_argument("--fedjax_python")
    parser.add_argument("--model", default="cnn", choices=["linear", "mlp", "cnn"])
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--calls", type=int, default=3, help="timed, after one to warm up")
    args = parser.parse_args()

    fed_runtime.set_local_context()
    shapes = [w.shape.as_list() for w in getattr(zoo, args.model)((28, 28, 1), 10).weights]
    rng = np.random.default_rng(0)
    updates = [[rng.standard_normal(s, np.float32) for s in shapes] for _ in range(args.clients)]
    value_type = tff.to_type([tff.TensorType(np.float32, shape) for shape in shapes])
    size = args.clients * sum(np.prod(shape) for shape in shapes)

    print("| Method | Bits | Seconds | FedJAX | Times faster |\n|---|---|---|---|---|")
    with fedjax(args.fedjax_python, shapes, args.clients) as peer:
        for method in args.methods:
            name, _, coded = method.partition("+")
            options = OPTIONS.get(name, {}) | {"entropy_coding": bool(coded), "seed": 0}
            factory = compression.build_aggregator(name, **options)
            process = factory.create(value_type, tff.TensorType(np.float32))
            state, ours, theirs = process.initialize(), [], []
            for _ in range(args.calls + 1):
                start = time.perf_counter()
                output = process.next(state, updates, [1.0] * args.clients)
                ours.append(time.perf_counter() - start)
                theirs.append(peer(name) if peer and method in COMPARED else np.nan)
            mine, other = statistics.median(ours[1:]), statistics.median(theirs[1:])
            bits = 8 * output.measurements["uplink_bytes"] / size
            row = f"| {method} | {bits:.3f} | {mine:.3f} | {other:.2f} | {other / mine:.1f} |"
            print(row.replace("nan", ""), flush=True)


if __name__ == "__main__":
    main()
