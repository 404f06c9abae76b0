"""Times a round with each feature beside a plain one, in turn, through Python and fedlean-train."""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import block_replay
import compression
import fed_runtime
import simple_fedavg
from experiments import lean, train
from fed_core.imports import tf, tff
from simple_fedavg.training.client_store import ClientStore

# isort: split
import keras_cases
import workloads


class Feature(NamedTuple):
    """The flags of a feature, if it has any, and the same for `build_fed_avg` and for the data.

    `adds_to` is the feature that it is compared with.
    """

    flags: str | None
    options: Callable[[keras_cases.Case], dict[str, Any]] = lambda _: {}
    batches: Callable[[Any, int], Any] = fed_runtime.batched
    adds_to: str = "plain"


def _codec(name: str) -> Feature:
    build = lambda _: {"aggregator": compression.build_aggregator(name, seed=0)}
    return Feature(f"--compression={name}", build)


def _feedback(name: str, factory: type) -> Feature:
    build = lambda _: {"aggregator": factory(compression.TopK(0.01), seed=0)}
    return Feature(f"--compression=topk --error_feedback={name}", build, adds_to="topk")


def _robust(name: str) -> Feature:
    rule = simple_fedavg.ROBUST_RULES[name]
    build = lambda _: {"aggregator": simple_fedavg.RobustFactory(rule(), seed=0)}
    return Feature(f"--aggregator={name}", build)


def _lean(case: keras_cases.Case, **changes: Any) -> dict[str, Any]:
    recipe = lean.recipe(
        case.model_fn().trainable_weights,
        cohort=case.workload.cohort,
        population=case.workload.population,
        examples=sum(len(labels) for _, labels in case.clients),
    )
    return recipe._replace(**changes).arguments(seed=0)


def _sliced(arrays: Any, size: int) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(arrays).batch(size)


CODECS = "float16 binary uniform rotated drive terngrad eden lowrank shared_step"
BASELINES = "qsgd topk randk scaled_sign powersgd"
FEATURES = {
    "plain": Feature(""),
    "importance": Feature(
        "--expected_clients_per_round=6",
        lambda _: {"aggregator": simple_fedavg.ImportanceSamplingFactory(6, seed=0)},
    ),
    "uniform_sampling": Feature(
        "--expected_clients_per_round=6 --noimportance_sampling",
        lambda _: {"aggregator": simple_fedavg.UniformSamplingFactory(6, seed=0)},
    ),
    **{name: _codec(name) for name in f"{CODECS} {BASELINES}".split()},
    "classic": _feedback("classic", compression.ErrorFeedbackFactory),
    "ef21": _feedback("ef21", compression.Ef21Factory),
    "scaffold": Feature(
        "--algorithm=scaffold", lambda _: {"algorithm": simple_fedavg.Scaffold(500)}
    ),
    **{name: _robust(name) for name in simple_fedavg.ROBUST_RULES},
    "downlink": Feature(
        "--downlink_bits=8", lambda _: {"distributor": compression.build_downlink(8, seed=0)}
    ),
    "change": Feature(
        "--downlink=change --nolast_copy",
        lambda _: {"distributor": compression.build_downlink(1, change=True, seed=0)},
    ),
    "lean": Feature("--lean", _lean),
    "lean_no_copies": Feature("--lean --nolast_copy", lambda case: _lean(case, last_copy=False)),
    "gaussian": Feature(
        "--num_blocks=5 --replay=gaussian",
        lambda _: {"server_optimizer": block_replay.GaussianReplay(5, seed=0)},
    ),
    "covariance": Feature(
        "--num_blocks=5 --replay=covariance",
        lambda _: {"server_optimizer": block_replay.CovarianceReplay(5)},
    ),
    "shuffled": Feature(None, batches=lambda a, n: fed_runtime.batched(a, n, shuffle_seed=0)),
    "lists": Feature(None, batches=lambda a, n: list(fed_runtime.batched(a, n))),
    "tf_data": Feature(None, batches=_sliced),
    "tf_data_pipeline": Feature(None, batches=lambda a, n: _sliced(a, n).shuffle(8)),
}


class Training:
    """A process with its state, and with its clients' states in a store as a `Trainer` has them."""

    def __init__(self, process: Any, client_memory: int) -> None:
        self._process, self.state, self._store = process, process.initialize(), None
        if isinstance(process, simple_fedavg.StatefulProcess):
            self._store = ClientStore(process.initial_client_state(), client_memory)

    def run_round(self, number: int, ids: Any, data: list[Any]) -> None:
        """Trains these clients. Rounds count from 1."""
        if self._store is None:
            self.state = self._process.next(self.state, data).state
            return
        self.state, _, kept = self._process.next(self.state, data, self._store.fetch(ids))
        self._store.put(number, zip(ids, kept))
        self._store.retain({number - 1})


def through_python(
    case: keras_cases.Case,
    names: list[str],
    rounds: int,
    client_memory: int,
    clock: Callable[[], float],
) -> dict[str, np.ndarray]:
    """Returns each feature's seconds in each round, and those of evaluating 10,000 examples."""
    model = case.model_fn, keras_cases.loss(), case.input_spec
    optimizer = tff.learning.optimizers.build_sgdm(case.workload.learning_rate)
    build = lambda name: simple_fedavg.build_fed_avg(
        *model, client_optimizer=optimizer, **FEATURES[name].options(case)
    )
    runs = {name: Training(build(name), client_memory) for name in names}
    evaluate, (images, labels) = simple_fedavg.build_fed_eval(*model), case.test()
    test = [fed_runtime.batched((images[i::4], labels[i::4]), 250) for i in range(4)]
    seconds: dict[str, list[float]] = {name: [] for name in [*names, "evaluation"]}
    for round_num in range(rounds + 1):
        ids = workloads.cohort(case.workload, round_num)
        cohort = [case.clients[i] for i in ids]
        for name, times in seconds.items():
            start = clock()
            if name == "evaluation":
                evaluate(runs["plain"].state.global_model_weights, test)
            else:
                data = [FEATURES[name].batches(c, case.workload.batch_size) for c in cohort]
                runs[name].run_round(round_num + 1, ids, data)
            times.append(clock() - start)
    return {name: np.array(times[1:]) for name, times in seconds.items()}


def through_binary(workload: workloads.Workload, flags: str, rounds: int) -> float:
    """Returns the seconds a round that fedlean-train reports, on clients of the same mean size."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        train.main(
            f"--dataset=fashion_mnist --data_dir={workloads.FOLDER} --partition=iid "
            f"--num_clients={54000 // workload.mean_examples} --size_skew=0.6 "
            f"--model={workload.model} --train_clients_per_round={workload.cohort} "
            f"--batch_size={workload.batch_size} --client_learning_rate={workload.learning_rate} "
            f"--total_rounds={rounds + 1} --noprogress --output_dir={folder}/run {flags}".split()
        )
        return json.loads(Path(folder, "run", "summary.json").read_text())["seconds_per_round"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    parser.add_argument("--features", nargs="+", default=list(FEATURES), choices=FEATURES)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--binary", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--client_memory", type=float, default=5e8, help="As for a Trainer.")
    parser.add_argument("--processor_time", action="store_true", help="In the Python column.")
    args = parser.parse_args()
    case = keras_cases.load(args.workload)
    fed_runtime.set_local_context()
    bases = [FEATURES[name].adds_to for name in args.features]
    names = list(dict.fromkeys(["plain", *bases, *args.features]))
    clock = time.process_time if args.processor_time else time.perf_counter
    seconds = through_python(case, names, args.rounds, int(args.client_memory), clock)
    print("| Feature | Python, s | Times plain | Its quartiles | fedlean-train, s |")
    print("|---|--:|--:|--:|--:|")
    for name, value in seconds.items():
        flags = FEATURES[name].flags if args.binary and name in FEATURES else None
        binary = "" if flags is None else f"{through_binary(case.workload, flags, args.rounds):.3g}"
        low, median, high = np.quantile(value / seconds["plain"], [0.25, 0.5, 0.75])
        ratio, spread = f"{median:.2f}", f"{low:.2f} to {high:.2f}"
        if name in FEATURES and (base := FEATURES[name].adds_to) != "plain":
            ratio += f" ({np.median(value / seconds[base]):.2f} times {base})"
        print(f"| {name} | {np.median(value):.3g} | {ratio} | {spread} | {binary} |", flush=True)


if __name__ == "__main__":
    main()
