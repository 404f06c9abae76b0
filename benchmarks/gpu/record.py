"""Records what the host sends the XLA worker over some rounds, and the CPU back end's answers.

Training magnifies rounding, so it also records how far those answers move when the weights are
rounded, as a yardstick for a device's. And it measures the host's own share of a round.

To keep the recording small, every round starts from the same weights and images have 16 shades;
neither changes the work. No GPU is needed: the lanes are planned as for one of --device_gb, and a
stand-in gives the CPU back end's answers.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import fed_runtime
import simple_fedavg
from fed_core.imports import tf
from fed_runtime.backends.xla import shard
from fed_xla import channel, process

sys.path.append(str(Path(__file__).resolve().parents[1] / "rounds"))
# isort: split
import fedlean_round
import keras_cases
import recording
import workloads

TIMED_PASSES = 10
ROUNDING = {"float32": 2.0**-23, "TF32": 2.0**-11}


class StandIn:
    """Takes a worker's place: it copies what it is sent, and answers with the `sums` that it has.

    Attributes:
        waiting: The seconds spent in place of the worker, or beside it.
        beside: Those of them in which the host checked that the cached data is current.
    """

    def __init__(self, memory_bytes: int) -> None:
        self.device = {"memory_bytes": memory_bytes, "cache_words": memory_bytes // 32}
        self.close = mock.Mock(alive=True)
        self.requests: list[dict[str, Any]] | None = []
        self.arrays = recording.Arrays()
        self.sums, self.small_words = np.zeros(0, np.uint32), 0
        self.waiting = self.beside = 0.0
        self._memory = np.zeros(1 << 25, np.uint32)

    def call(self, header: Any, sections: Any = (), meanwhile: Any = None) -> Any:
        """See `fed_xla.process.Worker.call`."""
        ends = np.cumsum([0, *(section.size for section in sections)])
        sent = [self._memory[first:end] for first, end in zip(ends, ends[1:])]
        for section, words in zip(sections, sent):
            channel.write(section, words)
        start = time.perf_counter()
        if meanwhile:
            meanwhile()
            self.beside += time.perf_counter() - start
        if self.requests is not None:
            names = [self.arrays.add(words.copy()) for words in sent]
            self.requests.append({"header": header, "sections": names})
        reply = self._memory[: len(self.sums) + header.get("slots", 0) * self.small_words]
        reply[: len(self.sums)], reply[len(self.sums) :] = self.sums, 0
        self.waiting += time.perf_counter() - start
        return {}, [reply]


def _disturbed(shared: dict[Any, tf.Tensor], size: float) -> dict[Any, tf.Tensor]:
    """Returns the weights with a random relative error, such as rounding gives."""
    rng = np.random.default_rng(0)
    disturb = lambda w: w * np.float32(1 + size * rng.uniform(-1, 1, w.shape))
    is_weight = lambda w: w.dtype == tf.float32 and w.shape.rank
    return {key: disturb(w) if is_weight(w) else w for key, w in shared.items()}


def answer_from_the_cpu(worker: StandIn, answers: list[dict[str, Any]]) -> Any:
    """Returns a patch under which the CPU first computes what each part on the device should."""
    on_device = shard._Wave._on_device

    def run(wave: Any, work: Any, shared: Any, starts: Any) -> Any:
        (part,) = work.parts
        layouts, contents = part.lanes.layouts, part.lanes.contents

        def on_cpu(rounding: float) -> list[np.ndarray]:
            totals = wave._on_host(part, work.forms, _disturbed(shared, rounding), starts)
            return [sum(total[key].numpy() for total in totals) for key in contents["sums"]]

        sums = on_cpu(0)
        samples = [recording.sample(total) for total in sums]
        moved = {name: recording.error(on_cpu(size), samples) for name, size in ROUNDING.items()}
        answers.append({"answers": list(map(worker.arrays.add, samples)), "sensitivity": moved})
        worker.sums = np.zeros(layouts["sums"].words, np.uint32)
        worker.small_words = layouts["small"].words
        for view, total in zip(layouts["sums"].views(worker.sums), sums):
            view[...] = total
        return [on_device(wave, part.lanes, work.forms, shared, starts)]

    return mock.patch.object(shard._Wave, "run", run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=keras_cases.NAMES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--device_gb", type=int, default=60, help="that XLA may use")
    parser.add_argument("--classes", type=int, help="adds accuracy and AUC, as the binaries do")
    args = parser.parse_args()
    case = keras_cases.load(args.workload)
    shade = lambda x: np.round(x * 15) / np.float32(15) if x.ndim == 4 else x
    clients = [(shade(x), y) for x, y in case.clients]
    fed_avg = fedlean_round.build(
        case,
        seed=0,
        metrics_fn=args.classes and (lambda: simple_fedavg.classification_metrics(args.classes)),
    )
    worker, answers = StandIn(args.device_gb << 30), []
    with mock.patch.object(process, "Worker", return_value=worker):
        context = fed_runtime.set_local_context("XLA_CPU:0")
    state = fed_avg.initialize()
    cohorts = [workloads.cohort(case.workload, number) for number in range(args.rounds)]

    def run_round(cohort: np.ndarray) -> tuple[float, float]:
        worker.waiting = worker.beside = 0.0
        start = time.perf_counter()
        data = [fed_runtime.batched(clients[i], case.workload.batch_size) for i in cohort]
        fed_avg.next(state, data)
        return time.perf_counter() - start - worker.waiting, worker.beside

    rounds = []
    with answer_from_the_cpu(worker, answers):
        for cohort in cohorts:
            worker.requests = []
            run_round(cohort)
            rounds.append({"requests": worker.requests, **answers[-1]})
    (device,), worker.requests = context.xla_devices, None
    times = [run_round(cohort) for cohort in cohorts * TIMED_PASSES]
    host, beside = (statistics.median(column) for column in zip(*times))
    facts = {"workload": args.workload, "host_s": host, "beside_s": beside}
    facts["busy_share"] = device.busy_steps / device.steps
    recording.save(args.folder, {**facts, "rounds": rounds}, worker.arrays)
    size = (args.folder / "recording.npz").stat().st_size
    print(
        f"{args.workload}: the host takes {host * 1e3:.1f} ms a round, and {beside * 1e3:.1f} ms "
        f"beside the worker; {facts['busy_share']:.0%} of steps are busy; {size / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    main()
