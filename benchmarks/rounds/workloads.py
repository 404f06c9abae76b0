"""The benchmark workloads: the same clients, models and steps for every system timed."""

import gzip
import os
from typing import NamedTuple

import numpy as np

# By default, where Debian's package dataset-fashion-mnist has the files. "random" stands for
# noise of the same shapes, on a machine that only times.
FOLDER = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")


class Workload(NamedTuple):
    """One local epoch of SGD, server step 1.0, example-weighted mean, float32, last batch kept."""

    model: str
    population: int
    cohort: int
    mean_examples: int
    batch_size: int
    learning_rate: float


# linear: 784-10 (7,850 weights). mlp: 784-200-200-10, ReLU (199,210).
# cnn: conv5x5x32, pool, conv5x5x64, pool, dense 512, dense 10; 'same' padding, ReLU (1,663,370).
WORKLOADS = {
    "linear": Workload("linear", 2500, 1000, 20, 10, 0.03),
    "mlp": Workload("mlp", 500, 100, 100, 20, 0.05),
    "cnn": Workload("cnn", 500, 32, 100, 20, 0.05),
    "cnn256": Workload("cnn", 500, 256, 100, 20, 0.05),
}


def _idx(name: str, header: int) -> np.ndarray:
    with gzip.open(os.path.join(FOLDER, name)) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)


def fashion_mnist(split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 images [n, 28, 28, 1] in [0, 1] and int32 labels; split is train or t10k."""
    if FOLDER == "random":
        rng, count = np.random.default_rng(0), 60_000 if split == "train" else 10_000
        return rng.random((count, 28, 28, 1), np.float32), rng.integers(0, 10, count, np.int32)
    images = _idx(f"{split}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
    labels = _idx(f"{split}-labels-idx1-ubyte.gz", 8)
    return images.astype(np.float32) / 255, labels.astype(np.int32)


def clients(workload: Workload, seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """Splits the training set into clients whose sizes are log-normal around the mean."""
    images, labels = fashion_mnist()
    rng = np.random.RandomState(seed)
    sizes = rng.lognormal(0.0, 0.6, workload.population)
    sizes = np.maximum(1, np.round(sizes / sizes.mean() * workload.mean_examples)).astype(int)
    rows = np.split(rng.permutation(len(labels))[: sizes.sum()], np.cumsum(sizes)[:-1])
    return [(images[r], labels[r]) for r in rows]


def cohort(workload: Workload, round_num: int) -> np.ndarray:
    """Returns the indices of the clients that train in a round."""
    rng = np.random.RandomState(1000 + round_num)
    return rng.choice(workload.population, workload.cohort, replace=False)
