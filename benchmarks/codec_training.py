"""Measures the uplink bytes and rounds in which each method trains Fashion-MNIST to a target.

Images are pooled to 14 × 14 and the model is 196-64-10, which keeps the study to minutes. 500
Dirichlet(0.5) clients train in cohorts of 32, for one epoch in batches of 20. Each method's rates
are those that reach the target soonest on validation data, with a seed of their own; three more
seeds are then scored on test data. A target is reached when the last five rounds average it.
"""

import argparse
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

import compression
import fed_data
import fed_runtime
import simple_fedavg
from fed_core.imports import tf, tff

METHODS = ["none", "drive", "eden:0.1", "eden:0.04", "eden:0.025", "lowrank:0.1"]
METHODS += ["shared_step:0.05"]
SEEDS, TUNING_SEED = (0, 1, 2), 3


class Result(NamedTuple):
    rounds: float = math.inf
    megabits: float = math.inf


def pooled(rows: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return rows[0].reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196), rows[1]


@functools.cache
def load(data_dir: str, size_skew: float) -> tuple[list, tuple, tuple]:
    """Returns the clients, the validation rows and the test rows."""
    data = fed_data.load_dataset(
        "fashion_mnist",
        data_dir=data_dir,
        partition="dirichlet",
        num_clients=500,
        size_skew=size_skew,
        validation_fraction=0.1,
    )
    return [*map(pooled, data.clients.values())], pooled(data.validation), pooled(data.test)


def model(seed: int = 0) -> tf.keras.Model:
    start, dense = tf.keras.initializers.GlorotUniform(seed), tf.keras.layers.Dense
    return tf.keras.Sequential(
        [dense(64, "relu", True, start, input_shape=[196]), dense(10, None, True, start)]
    )


def build(method: str) -> tff.learning.templates.LearningProcess:
    name, _, value = method.partition(":")
    aggregator = None
    if name != "none":
        options = dict(zip(compression.METHODS[name].options, [float(value)] if value else []))
        aggregator = compression.build_aggregator(name, seed=0, **options)
    return simple_fedavg.build_fed_avg(
        model,
        tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 196]), tf.TensorSpec([None], tf.int32)),
        aggregator=aggregator,
        seed=0,
    )


def train(process, clients, scored, rates, seed: int, target: float, most_rounds: float) -> Result:
    """Returns the cost of reaching `target` on the rows `scored`, or infinity."""
    state = process.initialize()
    state = process.set_model_weights(
        state, tff.learning.models.ModelWeights(model(seed).get_weights(), [])
    )
    hparams = process.get_hparams(state)
    hparams["client_work"]["learning_rate"], hparams["finalizer"]["learning_rate"] = rates
    state, rng, accuracies = process.set_hparams(state, hparams), np.random.default_rng(seed), []
    while len(accuracies) < most_rounds:
        chosen = rng.choice(len(clients), 32, replace=False)
        cohort = [fed_runtime.batched(clients[i], 20, shuffle_seed=rng) for i in chosen]
        output = process.next(state, cohort)
        state = output.state
        w1, b1, w2, b2 = state.global_model_weights.trainable
        guesses = (np.maximum(scored[0] @ w1 + b1, 0) @ w2 + b2).argmax(1)
        accuracies.append(np.mean(guesses == scored[1]))
        if sum(accuracies[-5:]) / 5 >= target:
            return Result(len(accuracies), output.metrics["total_uplink_bytes"] * 8 / 1e6)
    return Result()


def study(process, size_skew: float, args: argparse.Namespace) -> str:
    """Tunes, runs the seeds, and returns the cells of a table's row."""
    clients, validation, test = load(args.data_dir, size_skew)
    run = functools.partial(train, process, clients, target=args.target)
    best, fewest = None, args.most_rounds
    for rates in itertools.product(args.client_rates, args.server_rates):
        rounds = run(validation, rates, TUNING_SEED, most_rounds=fewest).rounds
        if rounds < fewest:
            best, fewest = rates, rounds
    if best is None:
        return f"not in {args.most_rounds} rounds |"
    results = [run(test, best, seed, most_rounds=2 * args.most_rounds) for seed in SEEDS]
    rounds, megabits = np.transpose(results)
    each = ", ".join(f"{r:.0f}" for r in rounds)
    return f"{best[0]}, {best[1]} | {rounds.mean():.0f} ({each}) | {megabits.mean():.3g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS, help="NAME, or NAME:SETTING")
    parser.add_argument("--data_dir", help="Fashion-MNIST's folder")
    parser.add_argument("--size_skews", type=float, nargs="+", default=[0, 2])
    parser.add_argument("--client_rates", type=float, nargs="+", default=[0.4, 0.2, 0.1])
    parser.add_argument("--server_rates", type=float, nargs="+", default=[1.0])
    parser.add_argument("--target", type=float, default=0.8)
    parser.add_argument("--most_rounds", type=int, default=150)
    args = parser.parse_args()

    fed_runtime.set_local_context()
    print("| Method | Size skew | Client and server rate | Rounds | Megabits |")
    for method in args.methods:
        process = build(method)
        for size_skew in args.size_skews:
            print(f"| {method} | {size_skew:g} | {study(process, size_skew, args)}", flush=True)


if __name__ == "__main__":
    main()
