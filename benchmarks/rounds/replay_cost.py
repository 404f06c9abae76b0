"""What replay over 5 blocks adds to a round of a workload, in time and in the state's size.

    python benchmarks/rounds/replay_cost.py mlp --visit 5 --rounds 100

The processes take turns on the same cohorts. Times are means, so that they include the rounds
in which the block changes.
"""

import argparse
import time

import block_replay
import fed_runtime
import simple_fedavg
from fed_core import weights
from fed_core.imports import tff

# isort: split
import keras_cases
import workloads

BLOCKS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=keras_cases.NAMES)
    parser.add_argument("--visit", type=int, default=5, help="rounds in each block")
    parser.add_argument("--rounds", type=int, default=25)
    args = parser.parse_args()
    case = keras_cases.load(args.workload)
    fed_runtime.set_local_context()
    servers = {
        "none": None,
        "gaussian": block_replay.GaussianReplay(BLOCKS, seed=0),
        "covariance": block_replay.CovarianceReplay(BLOCKS),
        "average": block_replay.CycleAverage(BLOCKS * args.visit),
    }
    client = tff.learning.optimizers.build_sgdm(case.workload.learning_rate)
    model = (case.model_fn, keras_cases.loss(), case.input_spec)
    processes = {
        name: simple_fedavg.build_fed_avg(*model, client_optimizer=client, server_optimizer=server)
        for name, server in servers.items()
    }
    states = {name: process.initialize() for name, process in processes.items()}
    seconds = dict.fromkeys(processes, 0.0)
    for done in range(args.rounds + 1):
        cohort = workloads.cohort(case.workload, done)
        data = [fed_runtime.batched(case.clients[i], case.workload.batch_size) for i in cohort]
        for name, process in processes.items():
            start, state = time.perf_counter(), states[name]
            if name in ("gaussian", "covariance") and done % args.visit == 0:
                state = block_replay.change_block(process, state, done // args.visit % BLOCKS, 1)
            states[name] = process.next(state, data).state
            if done:  # The first round compiles.
                seconds[name] += (time.perf_counter() - start) / args.rounds
    for name, state in states.items():
        copies = weights.num_bytes(state.finalizer) / weights.num_bytes(state.global_model_weights)
        added = seconds[name] / seconds["none"] - 1
        print(f"{name:11} {seconds[name]:.4f} s a round  {added:+.1%}  state {copies:.1f} models")


if __name__ == "__main__":
    main()
