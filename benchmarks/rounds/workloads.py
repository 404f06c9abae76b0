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
    data: str = "gray"  # Or "color", or "text".
    size_spread: float = 0.6  # The standard deviation of the logarithm of the clients' sizes.


# linear: 784-10 (7,850 weights). mlp: 784-200-200-10, ReLU (199,210).
# cnn: conv5x5x32, pool, conv5x5x64, pool, dense 512, dense 10; 'same' padding, ReLU (1,663,370).
# benchmarks/RESULTS.md describes the others.
WORKLOADS = {
    "linear": Workload("linear", 2500, 1000, 20, 10, 0.03),
    "mlp": Workload("mlp", 500, 100, 100, 20, 0.05),
    "cnn": Workload("cnn", 500, 32, 100, 20, 0.05),
    "cnn256": Workload("cnn", 500, 256, 100, 20, 0.05),
    "pfl_cifar": Workload("pfl_cifar", 1000, 50, 50, 10, 0.1, "color", size_spread=0),
    "resnet": Workload("resnet", 200, 10, 40, 20, 0.02, "color"),
    "transformer": Workload("transformer", 200, 16, 32, 16, 0.1, "text"),
    "lstm": Workload("lstm", 200, 10, 30, 10, 2.0, "text"),
}
TEXTS = {"transformer": (1000, 64), "lstm": (90, 80)}  # The vocabulary, and a sequence's length.
_TEST_EXAMPLES = {"gray": 10_000, "color": 1000, "text": 200}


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


def _in_color(images: np.ndarray) -> np.ndarray:
    """Gives Fashion-MNIST the shape of CIFAR-10: a border, and a random tint for each image."""
    tints = np.random.RandomState(0).uniform(0.5, 1, (len(images), 1, 1, 3)).astype(np.float32)
    return np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]) * tints


def _text(tokens: int, length: int, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns sequences and their next tokens, from a Markov chain.

    Half the time a token is followed by its own fixed successor, and else by a draw by Zipf's law.
    """
    successors = np.random.RandomState(0).permutation(tokens)
    rng, odds = np.random.RandomState(1 + (split == "train")), 1 / np.arange(1, tokens + 1)
    text = rng.choice(tokens, (10_000, length + 1), p=odds / odds.sum()).astype(np.int32)
    for place in range(length):
        follows = rng.rand(len(text)) < 0.5
        text[follows, place + 1] = successors[text[follows, place]]
    return text[:, :-1], text[:, 1:]


def _examples(workload: Workload, split: str) -> tuple[np.ndarray, np.ndarray]:
    return _text(*TEXTS[workload.model], split) if workload.data == "text" else fashion_mnist(split)


def _select(workload: Workload, examples: tuple, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    features, labels = (array[rows] for array in examples)
    return _in_color(features) if workload.data == "color" else features, labels


def test_set(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    """Returns the examples on which the systems' accuracies are compared."""
    return _select(workload, _examples(workload, "t10k"), np.arange(_TEST_EXAMPLES[workload.data]))


def clients(workload: Workload, seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """Splits the training set into clients whose sizes are log-normal around the mean."""
    examples = _examples(workload, "train")
    rng = np.random.RandomState(seed)
    sizes = rng.lognormal(0.0, workload.size_spread, workload.population)
    sizes = np.maximum(1, np.round(sizes / sizes.mean() * workload.mean_examples)).astype(int)
    rows = np.split(rng.permutation(len(examples[0]))[: sizes.sum()], np.cumsum(sizes)[:-1])
    return [_select(workload, examples, r) for r in rows]


def cohort(workload: Workload, round_num: int) -> np.ndarray:
    """Returns the indices of the clients that train in a round."""
    rng = np.random.RandomState(1000 + round_num)
    return rng.choice(workload.population, workload.cohort, replace=False)
