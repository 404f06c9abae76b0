"""Times fedlean beside the other simulators, in turn, and prints a Markdown table of the results.

Each peer gets a virtual environment under benchmarks/.envs, made with the Python that the first
line of its requirements names, which must be on PATH. Every system runs in a network namespace that
has only loopback, because TFF's worker listens on every interface and Ray probes the network.
"""

import argparse
import collections
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
ENVS = HERE.parent / ".envs"
SHARED = ["linear", "mlp", "cnn"]
DEEP = ["pfl_cifar", "resnet", "transformer", "lstm"]
WIDER = ["gru", "femnist", "batch_norm", "table", "adam", "large_clients", "one_client"]
CONFINE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
ACCURACY_TOLERANCE = 0.02  # Early training amplifies rounding, most of all in the cnn.
TOLERANCES = {
    "pfl_cifar": 0.05,  # Each system draws its own dropout, and 1,000 images are scored.
    "batch_norm": math.inf,  # Stock TFF never updates its statistics.
}


class System(NamedTuple):
    """How to run one system, and on which workloads; None means on all."""

    script: str
    flags: tuple[str, ...] = ()
    only: list[str] | None = SHARED
    launcher: tuple[str, ...] = ()
    once: bool = False  # It is so far behind that a second run would only cost time.
    keras_2: bool = False  # TFF's own `from_keras_model` takes no other.


TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=cpu", "--master-addr=127.0.0.1")
SYSTEMS = {
    "fedlean": System("fedlean_round", only=None),
    "tff": System("tff_round", only=None, once=True, keras_2=True),
    "fedjax": System("fedjax_round"),
    "pfl": System("pfl_round", only=SHARED + DEEP),
    "pfl_processes": System("pfl_round", only=SHARED + DEEP, launcher=TORCHRUN),
    "pfl_channels_first": System("pfl_round", ("--channels-first",), ["resnet"], TORCHRUN),
    "flower": System("flower_round", once=True),
    "jax": System("jax_round"),
    "torch": System("torch_round", ("--processes=2", "--threads=1")),
    "keras": System("keras_round", only=["one_client"]),
    "fedlean_stock": System("fedlean_round", ("--stock",), keras_2=True),
    "fedlean_ray": System("fedlean_round", ("--ray",), ["cnn"]),
}


def interpreter(script: str) -> str:
    """Returns the Python that runs a script, after installing its requirements if it has any."""
    requirements = HERE / f"{script}.requirements.txt"
    if not requirements.exists():
        return sys.executable
    env, wanted = ENVS / script, requirements.read_text()
    python, installed = env / "bin" / "python", env / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted:
        base = "python" + wanted.splitlines()[0].removeprefix("# Python ")
        if not shutil.which(base):
            sys.exit(f"{script} needs {base} on PATH. Install it, or leave it out of --systems.")
        subprocess.run([base, "-m", "venv", "--clear", env], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
        installed.write_text(wanted)
    return str(python)


def run(name: str, workload: str, rounds: int) -> dict:
    """Runs one system once, and returns what it reports."""
    system = SYSTEMS[name]
    command = [interpreter(system.script), *system.launcher, f"{system.script}.py"]
    command += [workload, str(rounds), *system.flags]
    environment = os.environ | {"TF_USE_LEGACY_KERAS": str(int(system.keras_2))}
    done = subprocess.run(
        [*CONFINE, *command], cwd=HERE, env=environment, capture_output=True, text=True
    )
    reports = [line for line in done.stdout.splitlines() if line.startswith('{"system"')]
    if not reports:
        sys.exit(f"{name} failed on {workload}:\n{done.stderr[-2000:]}")
    print(name, reports[-1], file=sys.stderr, flush=True)
    return json.loads(reports[-1])


def _rounds(runs: list[dict]) -> list[float]:
    return [seconds for run in runs for seconds in run["round_seconds"]]


def saved_runs(path: Path | None) -> dict[tuple[str, str], list[dict]]:
    """Returns the runs in a file of results, by workload and system."""
    results = collections.defaultdict(list)
    for line in path.read_text().splitlines() if path and path.exists() else []:
        report = json.loads(line)
        results[report["workload"], report["name"]].append(report)
    return results


def table(results: dict[tuple[str, str], list[dict]]) -> tuple[str, list[str]]:
    """Returns the results as Markdown, and the systems whose accuracy is not fedlean's."""
    lines = [
        "| Workload | System | Rounds | Seconds a round | Quartiles | Times fedlean's "
        "| To the end of round 1, s | Peak MB | Accuracy |",
        "|---|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    disagree = []
    for (workload, name), runs in results.items():
        ours = results[workload, "fedlean"]
        median = lambda key, runs=runs: statistics.median(run[key] for run in runs)
        low, seconds, high = statistics.quantiles(_rounds(runs), method="inclusive")
        accuracy = median("accuracy")
        lines.append(
            f"| {workload} | {name} | {len(_rounds(runs))} | {seconds:.3g} "
            f"| {low:.3g} to {high:.3g} | {seconds / statistics.median(_rounds(ours)):.2f} "
            f"| {median('first_round_s'):.1f} "
            f"| {median('peak_rss_mb'):.0f} | {accuracy:.3f} |"
        )
        if abs(accuracy - median("accuracy", ours)) > TOLERANCES.get(workload, ACCURACY_TOLERANCE):
            disagree.append(f"{name} on {workload}")
    return "\n".join(lines), disagree


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--workloads", nargs="+", default=SHARED, choices=SHARED + DEEP + WIDER, help="to run"
    )
    parser.add_argument(
        "--systems",
        nargs="+",
        default=list(SYSTEMS),
        choices=SYSTEMS,
        help="to run beside fedlean",
    )
    parser.add_argument("--rounds", type=int, default=10, help="timed after one warm-up round")
    parser.add_argument(
        "--repeats", type=int, default=3, help="runs of each system but TFF and Flower"
    )
    parser.add_argument(
        "--results",
        type=Path,
        help="a file that gets each run as a line of JSON; the runs already in it are not repeated",
    )
    parser.add_argument("--write", type=Path, help="a page whose table to replace")
    args = parser.parse_args()
    if args.rounds < 2 or args.repeats < 1:
        parser.error("A spread needs --rounds of at least 2, and --repeats of at least 1.")
    mark = f"<!-- {' '.join(args.workloads)} -->\n"
    if args.write and args.write.read_text().count(mark) != 2:
        parser.error(f"{args.write} needs the line {mark.strip()} before and after its table.")
    names = list(dict.fromkeys(["fedlean", *args.systems]))
    for name in names:
        interpreter(SYSTEMS[name].script)

    saved = saved_runs(args.results)
    results = {
        (workload, name): saved[workload, name]
        for workload in args.workloads
        for name in names
        if workload in (SYSTEMS[name].only or [workload])
    }
    for repeat in range(args.repeats):
        for (workload, name), runs in results.items():
            if len(runs) <= (0 if SYSTEMS[name].once else repeat):
                runs.append({**run(name, workload, args.rounds), "name": name})
                if args.results:
                    with args.results.open("a") as file:
                        print(json.dumps(runs[-1]), file=file)
    text, disagree = table(results)
    print(text)
    if disagree:
        sys.exit(f"These do not reach the same accuracy as fedlean: {', '.join(disagree)}.")
    if args.write:
        before, _, after = args.write.read_text().split(mark)
        args.write.write_text(f"{before}{mark}{text}\n{mark}{after}")


if __name__ == "__main__":
    main()
