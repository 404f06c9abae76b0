"""Times whole rounds of the cnn on Fashion-MNIST, with and without a codec, in turn.

A round has 32 clients of 100 examples, in batches of 20.
"""

import argparse
import statistics
import time

import compression
import fed_data
import fed_runtime
import simple_fedavg
from experiments import zoo
from fed_core.imports import tf, tff


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=["lowrank"])
    parser.add_argument("--data_dir", help="Fashion-MNIST's folder")
    parser.add_argument("--rounds", type=int, default=3, help="timed, after one to warm up")
    args = parser.parse_args()

    fed_runtime.set_local_context()
    data = fed_data.load_dataset(
        "fashion_mnist", data_dir=args.data_dir, partition="iid", num_clients=600
    )
    cohort = [fed_runtime.batched(rows, 20) for rows in list(data.clients.values())[:32]]
    processes = {
        name: simple_fedavg.build_fed_avg(
            lambda: zoo.cnn((28, 28, 1), 10),
            tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            data.input_spec,
            client_optimizer=tff.learning.optimizers.build_sgdm(0.05),
            aggregator=None if name == "none" else compression.build_aggregator(name, seed=0),
            seed=0,
        )
        for name in ["none", *args.methods]
    }
    states = {name: process.initialize() for name, process in processes.items()}
    seconds = {name: [] for name in processes}
    for _ in range(args.rounds + 1):
        for name, process in processes.items():
            start = time.perf_counter()
            states[name] = process.next(states[name], cohort).state
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        print(f"| {name} | {statistics.median(times[1:]):.2f} |")


if __name__ == "__main__":
    main()
