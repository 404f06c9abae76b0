"""Measures LowRank's error beside EDEN's, and entropy coding, on real client updates.

Each model first trains for some rounds of four clients; then new clients give an update each.
"""

import argparse
import collections
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import compression
import fed_data
import fed_runtime
import simple_fedavg
from experiments.models import zoo
from fed_core.imports import keras, tf, tff

Arrays = list[np.ndarray]
SGD, ADAM = tff.learning.optimizers.build_sgdm, tff.learning.optimizers.build_adam
WORDS, CLASSES, CHARACTERS = 4000, 100, 128


class Case(NamedTuple):
    model_fn: Callable[[], keras.Model]
    data: str = "images"
    optimizer: tff.learning.optimizers.Optimizer = SGD(0.05)
    examples: int = 100
    rounds: int = 3


def on_images(model: Callable) -> Callable[[], keras.Model]:
    return lambda: model((28, 28, 1), 10)


def word_model() -> keras.Model:
    """Predicts a frequent word from the four before it; 91% of the weights are the embedding."""
    layers = keras.layers
    embedding = layers.Embedding(WORDS, 32, keras.initializers.RandomUniform(-1, 1), input_length=4)
    return keras.Sequential([embedding, layers.Flatten(), layers.Dense(CLASSES)])


CASES = {
    "mlp": Case(on_images(zoo.mlp)),
    "mlp, after 30 rounds": Case(on_images(zoo.mlp), rounds=30),
    "cnn": Case(on_images(zoo.cnn)),
    "linear": Case(on_images(zoo.linear)),
    "mlp, Adam": Case(on_images(zoo.mlp), optimizer=ADAM(0.001)),
    "mlp, 2,000 examples": Case(on_images(zoo.mlp), examples=2000),
    "gru": Case(lambda: zoo.gru(CHARACTERS, CHARACTERS, True), "characters", SGD(1.0)),
    "embedding": Case(word_model, "words", SGD(0.5), examples=400),
}


def load(kind: str, args: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    if kind == "images":
        data = fed_data.load_dataset(
            "fashion_mnist", data_dir=args.data_dir, partition="iid", num_clients=1
        )
        return next(iter(data.clients.values()))
    text = args.text.read_text()
    if kind == "characters":
        codes = np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)
        rows = codes[: len(codes) // 81 * 81].reshape(-1, 81)
        return rows[:, :-1], rows[:, 1:]
    words = text.lower().split()
    rank = {word: i for i, (word, _) in enumerate(collections.Counter(words).most_common(WORDS))}
    ids = np.int32([rank.get(word, WORDS - 1) for word in words])
    rows = np.lib.stride_tricks.sliding_window_view(ids, 5)[ids[4:] < CLASSES]
    return rows[:, :4], rows[:, 4]


def updates(case: Case, x: np.ndarray, y: np.ndarray) -> Iterator[Arrays]:
    process = simple_fedavg.build_fed_avg(
        case.model_fn,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        tuple(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in (x, y)),
        client_optimizer=case.optimizer,
        seed=0,
    )
    shares = (slice(i, i + case.examples) for i in itertools.count(0, case.examples))
    clients = (fed_runtime.batched((x[rows], y[rows]), 20) for rows in shares)
    state = process.initialize()
    for _ in range(case.rounds):
        state = process.next(state, list(itertools.islice(clients, 4))).state
    for client in itertools.islice(clients, 3):
        after, before = process.next(state, [client]).state, state
        yield compression.weights.subtract(
            *(list(process.get_model_weights(s).trainable) for s in (after, before))
        )


def error(codec: compression.Codec, samples: list[Arrays]) -> float:
    """Returns ‖decoded - x‖²/‖x‖², averaged over the samples and two seeds."""
    norm, subtract = compression.weights.norm, compression.weights.subtract
    return np.mean(
        [
            (norm(subtract(codec.decode(codec.encode(x, [0, seed]), x), x)) / norm(x)) ** 2
            for x, seed in itertools.product(samples, range(2))
        ]
    )


def over_entropy(codec: compression.Codec, x: Arrays) -> float:
    """Returns the payload's length over the entropy of each tensor's symbols."""
    payload = codec.encode(x, [0, 0])
    counts = [np.unique(t, return_counts=True)[1] for t in codec.decode(payload, x)]
    return 8 * len(payload) / sum(c @ np.log2(c.sum() / c) for c in counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", help="Fashion-MNIST's folder")
    parser.add_argument("--text", type=Path, help="English text, for the gru and the embedding")
    parser.add_argument("--bits", type=float, nargs="+", default=[0.25, 1])
    args = parser.parse_args()

    fed_runtime.set_local_context()
    kinds = ["images", "characters", "words"] if args.text else ["images"]
    data = {kind: load(kind, args) for kind in kinds}
    samples = {n: list(updates(c, *data[c.data])) for n, c in CASES.items() if c.data in data}
    rng = np.random.default_rng(0)
    samples["noise"] = [[rng.standard_normal(t.shape, np.float32) for t in samples["mlp"][0]]]

    print("EDEN's error, LowRank's, and their ratio, at bits of", *args.bits)
    for name, xs in samples.items():
        pairs = [
            [error(c(b), xs) for c in (compression.Eden, compression.LowRank)] for b in args.bits
        ]
        print(f"| {name} |", *(f"{a:.3g} | {b:.2g} | {a / b:.3g} |" for a, b in pairs), flush=True)

    coded = [compression.Uniform(n, entropy_coding=True) for n in (2, 4, 16, 256)]
    coded.append(compression.TernGrad(entropy_coding=True))
    print("Payload over entropy, for Uniform at 2, 4, 16 and 256 levels and TernGrad")
    for name in ("mlp", "cnn", "noise"):
        print(f"| {name} |", *(f"{over_entropy(c, samples[name][0]):.3f} |" for c in coded))


if __name__ == "__main__":
    main()
