"""What the peer scripts share: arguments, starting weights, the clock and the report (Linux)."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

import workloads

# Kernel shapes: [height, width, in, out] for a convolution, [in, out] for a dense layer.
KERNELS: dict[str, list[tuple[int, ...]]] = {
    "linear": [(784, 10)],
    "mlp": [(784, 200), (200, 200), (200, 10)],
    "cnn": [(5, 5, 1, 32), (5, 5, 32, 64), (3136, 512), (512, 10)],
}


def parser(
    description: str | None, names: Iterable[str] = workloads.WORKLOADS
) -> argparse.ArgumentParser:
    """Returns a parser for WORKLOAD ROUNDS."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("workload", choices=list(names))
    result.add_argument("rounds", type=int, help="rounds timed after one warm-up round")
    return result


def kernel_source() -> Callable[..., np.ndarray]:
    """Returns a function from a shape to the next Glorot-uniform kernel of a fixed series."""
    rng = np.random.RandomState(0)

    def draw(*shape: int) -> np.ndarray:
        limit = np.sqrt(6 / (np.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        return rng.uniform(-limit, limit, shape).astype(np.float32)

    return draw


def initial_layers(model: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns each layer's Glorot-uniform kernel and zero bias, the same for every system."""
    draw = kernel_source()
    return [(draw(*shape), np.zeros(shape[-1], np.float32)) for shape in KERNELS[model]]


def _tree_peak_mb(pid: int) -> float:
    """Sums the peak RSS of a process and its live descendants; shared pages count in each."""
    children: dict[int, list[int]] = {}
    peaks: dict[int, float] = {}
    for path in Path("/proc").glob("[0-9]*/status"):
        try:
            status = dict(line.split(":", 1) for line in path.read_text().splitlines())
        except OSError:  # The process has just ended.
            continue
        children.setdefault(int(status["PPid"]), []).append(int(status["Pid"]))
        peaks[int(status["Pid"])] = int(status.get("VmHWM", "0").split()[0]) / 1024
    tree = [pid]
    for member in tree:
        tree.extend(children.get(member, []))
    return sum(peaks[member] for member in tree)


class Stopwatch:
    """Records when each round ends, counted from the start of the process `pid`."""

    def __init__(self, pid: int | None = None) -> None:
        self._pid = pid or os.getpid()
        stat = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()
        self._start = int(stat[19]) / os.sysconf("SC_CLK_TCK")
        self._ends: list[float] = []
        self._peak_mb = 0.0

    def end_round(self) -> None:
        """Marks the end of a round."""
        self._ends.append(time.clock_gettime(time.CLOCK_BOOTTIME) - self._start)

    def stop(self) -> None:
        """Reads peak memory; call it while the workers live and before the test evaluation."""
        self._peak_mb = _tree_peak_mb(self._pid)

    def report(self, system: str, workload: str, accuracy: float) -> None:
        """Prints the result as one line of JSON."""
        seconds = np.diff(self._ends).tolist()
        result = {
            "system": system,
            "workload": workload,
            "seconds_per_round": round(statistics.median(seconds), 4),
            "round_seconds": [round(value, 5) for value in seconds],
            "first_round_s": round(self._ends[0], 2),
            "peak_rss_mb": round(self._peak_mb),
            "accuracy": round(accuracy, 4),
        }
        print(json.dumps(result), flush=True)
