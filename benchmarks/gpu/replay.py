"""Drives the real XLA worker with recordings, checks its answers, and times it beside FedJAX.

It needs JAX and not TensorFlow. FedJAX is timed if it is installed, on the same cohorts of random
images. A round's time is the host's recorded share, plus the longer of the worker's reply and the
host's work beside it.
"""

import argparse
import hashlib
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import recording

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT))
from fed_xla import process, records  # noqa: E402

# An answer may be off by MARGIN times what rounding the weights does to the CPU's own, plus FLOOR.
# In float32 a round either agrees to rounding, or has a ReLU that flips and moves it as TF32 would.
# So the worst round is held to TF32's rounding, and the closest to that of the products in use.
MARGIN, FLOOR = 3, 1e-5
FEDJAX_ROUNDS = 12


def replay(folder: Path, gpu: str | None, tf32: bool, passes: int) -> dict[str, Any]:
    """Returns the figures of one recording in a new worker."""
    facts, arrays = recording.load(folder)
    requests = [request for each in facts["rounds"] for request in each["requests"]]
    worker = process.Worker(gpu, tf32=tf32, cache_bytes=None if gpu else 1 << 28)
    (program,) = (r["header"]["program"] for r in requests if r["header"]["request"] == "load")
    layout = records.Layout(program["records"]["sums"])

    def run(each: dict[str, Any], kinds: tuple[str, ...]) -> tuple[float, list[np.ndarray]]:
        """Returns the seconds that a round waits for the worker, and its sums."""
        waits, parts = [], []
        for request in each["requests"]:
            if (kind := request["header"]["request"]) in kinds:
                sent = lambda: waits.append(-time.perf_counter())  # The copy is the host's share.
                _, words = worker.call(
                    request["header"], [arrays[n] for n in request["sections"]], sent
                )
                waits.append(time.perf_counter())
                parts += [layout.views(words[0].copy())] if kind == "run" else []
        return sum(waits), [sum(column) for column in zip(*parts)]

    first = [run(each, ("load", "write", "run")) for each in facts["rounds"]]
    errors = [
        recording.error(sums, [arrays[name] for name in each["answers"]])
        for each, (_, sums) in zip(facts["rounds"], first)
    ]
    products = "TF32" if tf32 and gpu else "float32"
    moved = lambda precision: max(each["sensitivity"][precision] for each in facts["rounds"])
    limits = [MARGIN * moved(precision) + FLOOR for precision in (products, "TF32")]
    digest = lambda rounds: hashlib.sha256(b"".join(s.tobytes() for _, r in rounds for s in r))
    later = [[run(each, ("run",)) for each in facts["rounds"]] for _ in range(passes)]
    waits = [seconds for rounds in later for seconds, _ in rounds]
    whole = [facts["host_s"] + max(seconds, facts["beside_s"]) for seconds in waits]
    with_data = [run(facts["rounds"][0], ("write", "run"))[0] for _ in range(passes)]
    worker.close()
    return {
        "workload": facts["workload"],
        "device": f"{worker.device['kind']}, JAX {worker.device['version']}",
        "products": products,
        "error": float(np.max(errors)),
        "closest_error": float(np.min(errors)),
        "sensitivity": moved(products),
        "agrees": bool(np.min(errors) <= limits[0] and np.max(errors) <= limits[1]),
        "bits": digest(first).hexdigest()[:8],
        "repeats": all(digest(rounds).digest() == digest(first).digest() for rounds in later),
        "compilations": worker.compilations,
        "first_round_s": first[0][0],
        "worker_with_new_data_ms": 1e3 * statistics.median(with_data),
        "worker_ms": 1e3 * statistics.median(waits),
        "host_ms": 1e3 * facts["host_s"],
        "round_ms": 1e3 * statistics.median(whole),
    }


def fedjax_ms(workload: str, rounds: int) -> float:
    """Returns the median round of FedJAX, in a process of its own."""
    command = [sys.executable, "fedjax_round.py", workload, str(rounds)]
    environment = {**os.environ, "FASHION_MNIST": "random"}
    output = subprocess.check_output(command, cwd=ROOT / "benchmarks" / "rounds", env=environment)
    return 1e3 * json.loads(output.splitlines()[-1])["seconds_per_round"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--tf32", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--fedjax", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--passes", type=int, default=5, help="timed, after the checked one")
    args = parser.parse_args()
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if shutil.which("nvidia-smi") else ""
    wrong = []
    for folder in args.folders:
        result = replay(folder, gpu.split(",")[0] or None, args.tf32, args.passes)
        is_shared = result["workload"] in ("linear", "mlp", "cnn", "cnn256")
        if args.fedjax and is_shared and importlib.util.find_spec("fedjax"):
            result["fedjax_ms"] = fedjax_ms(result["workload"], FEDJAX_ROUNDS)
            result["times_faster"] = result["fedjax_ms"] / result["round_ms"]
        shown = {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in result.items()}
        print(json.dumps(shown), flush=True)
        if not (result["agrees"] and result["repeats"]):
            wrong.append(result["workload"])
    if wrong:
        sys.exit(f"These differ from the CPU back end, or do not repeat: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
