"""Checks FedBuff against a published figure, and times a visit against a synchronous round's.

    python benchmarks/fedbuff.py gaps mushrooms.libsvm
    python benchmarks/fedbuff.py visits

The figure is that of plain FedBuff in QAFeL (Ortega and Jafarkhani, 2023): logistic regression on
LIBSVM's mushrooms, with 100 clients that always train, for durations of |N(0, 1)|.
"""

import argparse
import functools
import statistics

import numpy as np
from sklearn.datasets import load_svmlight_file

import fed_runtime
import simple_fedavg
from experiments import lean
from fed_core.imports import keras, tf, tff

LEAST_LOSS = 0.014484174216922
PUBLISHED_GAPS = {8: 5.5e-4, 16: 1.9e-3}  # By local steps.
RNG = np.random.default_rng(0)


class RandomDurations(simple_fedavg.Network):
    def seconds(self, ids, counts):
        return np.zeros(len(ids)), np.abs(RNG.normal(size=len(ids)))


def gaps(path, rounds=10_000):
    x, y = load_svmlight_file(path)
    x, y = np.c_[np.ones(len(y)), x.toarray()], (y - 1)[:, None]
    process = simple_fedavg.build_fed_avg(
        lambda: keras.Sequential([keras.layers.Dense(1, None, False, "zeros")]),
        keras.losses.BinaryCrossentropy(from_logits=True),
        (tf.TensorSpec([None, x.shape[1]]), tf.TensorSpec([None, 1])),
        client_optimizer=tff.learning.optimizers.build_sgdm(2.0),
        server_optimizer=tff.learning.optimizers.build_sgdm(0.1),
        client_weighting="uniform",
        weight_decay=1 / len(y),
    )

    def gap(state):
        w = np.float64(state.global_model_weights.trainable[0])
        loss = np.mean(np.logaddexp(0, x @ w) - y * (x @ w)) + np.sum(w**2) / 2 / len(y)
        return {"gap": loss - LEAST_LOSS}

    parts = list(zip(*(np.array_split(np.float32(each), 100) for each in (x, y))))
    for steps, published in PUBLISHED_GAPS.items():
        clients = {i: fed_runtime.batched(rows, 100, steps=steps) for i, rows in enumerate(parts)}
        rows = []
        simple_fedavg.Trainer(
            process,
            clients,
            rounds,
            network=RandomDurations(uplink_mbps=1),
            buffer=simple_fedavg.Buffer(10, staleness_exponent=0),
            evaluate=gap,
            rounds_per_eval=20,
            sinks=[lambda record, rows=rows: rows.append(record.row)],
            progress=False,
        ).run()
        last = rows[-rounds // 10 :]
        found = statistics.mean(row["gap"] for row in last if "gap" in row)
        staleness = statistics.mean(row["staleness"] for row in last)
        print(f"{steps} steps: gap {found:.2e}, published {published}; staleness {staleness:.1f}")


def visits(size=16, at_work=64, population=400, rounds=30):
    """A synchronous cohort is as large as the buffer, so that both take as many steps."""
    x, y = RNG.random((population, 100, 784), np.float32), RNG.integers(10, size=(population, 100))
    clients = dict(enumerate(fed_runtime.batched(rows, 10) for rows in zip(x, y.astype("i"))))
    network = simple_fedavg.Network(uplink_mbps=10, examples_per_second=100, speed_skew=0.5)
    for name, widths, is_lean in [
        ("linear", [10], 0),
        ("mlp", [200, 200, 10], 0),
        ("mlp, lean", [200, 200, 10], 1),
    ]:

        def model(widths=widths):
            hidden = [keras.layers.Dense(width, "relu") for width in widths[:-1]]
            return keras.Sequential([keras.Input([784]), *hidden, keras.layers.Dense(widths[-1])])

        sizes = {"cohort": size, "population": population, "examples": y.size}
        process = simple_fedavg.build_fed_avg(
            model,
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            (tf.TensorSpec([None, 784]), tf.TensorSpec([None], tf.int32)),
            seed=0,
            **lean.recipe(model().trainable_weights, **sizes).arguments(0) if is_lean else {},
        )
        seconds = []
        for cohort, buffer in [(size, None), (at_work, simple_fedavg.Buffer(size))] * 2:
            sampler, records = simple_fedavg.CohortSampler(dict.fromkeys(clients, 1), cohort), []
            options = {"network": network, "buffer": buffer, "progress": False}
            draw = functools.partial(sampler.draw, clients.get)
            simple_fedavg.Trainer(process, draw, rounds, sinks=[records.append], **options).run()
            seconds.append(statistics.mean(record.row["seconds"] for record in records[3:]))
        together, buffered = (1000 * min(seconds[first::2]) / size for first in (0, 1))
        print(f"{name}: {together:.2f} ms, buffered {buffered:.2f} ms: {buffered / together:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["gaps", "visits"])
    parser.add_argument("file", nargs="?")
    args = parser.parse_args()
    gaps(args.file) if args.check == "gaps" else visits()
