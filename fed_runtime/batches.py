"""A client's data as arrays and a batch size: the form that needs no `tf.data` pipeline."""

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import xxhash

from fed_core import poisson
from fed_core.checks import check_whole
from fed_core.errors import UserError
from fed_core.imports import tf


class Batched:
    """Batch i is `arrays[rows[bounds[i]:bounds[i + 1]]]`; without `rows`, the rows in order.

    `batch_size` is the size that was asked for, where that is known and is not just all the rows.
    `sampling` says how Poisson batches were drawn, and is None for others.
    """

    __slots__ = ("arrays", "batch_size", "bounds", "leaves", "rows", "sampling")

    def __init__(
        self,
        arrays: Any,
        leaves: list[np.ndarray],
        bounds: tuple[int, ...],
        rows: np.ndarray | None = None,
        batch_size: int | None = None,
        sampling: poisson.Sampling | None = None,
    ) -> None:
        self.arrays, self.leaves, self.bounds, self.rows = arrays, leaves, bounds, rows
        self.batch_size = None if batch_size == bounds[-1] else batch_size
        self.sampling = sampling

    @property
    def longest_batch(self) -> int:
        """The number of rows in its longest batch."""
        if self.batch_size and len(self.bounds) > 1:
            return self.bounds[1]
        return max(map(operator.sub, self.bounds[1:], self.bounds), default=0)

    def content(self) -> Hashable:
        """Returns a key that is equal for equal arrays, in whatever batches."""
        return tuple(map(_digest, self.leaves))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __iter__(self) -> Iterator[Any]:
        for start, stop in zip(self.bounds, self.bounds[1:]):
            rows = slice(start, stop) if self.rows is None else self.rows[start:stop]
            yield tf.nest.pack_sequence_as(self.arrays, [leaf[rows] for leaf in self.leaves])


def _digest(leaf: np.ndarray) -> Hashable:
    leaf = np.ascontiguousarray(leaf.astype(bytes) if leaf.dtype.hasobject else leaf)
    return leaf.dtype, leaf.shape, xxhash.xxh3_128_intdigest(leaf.view(np.uint8))


def batched(
    arrays: Any,
    batch_size: int,
    *,
    epochs: int = 1,
    steps: int | None = None,
    shuffle_seed: Any = None,
) -> Batched:
    """Returns one client's batches. The arrays are not copied, and a short last batch is kept.

    Args:
        arrays: A nest of arrays with a row for each example, such as `(features, labels)`.
        batch_size: Rows in a batch.
        epochs: Passes over the rows.
        steps: If given, exactly this many batches instead, over as many passes as that takes.
        shuffle_seed: If given, each pass has an order of its own, drawn from
            `np.random.default_rng(shuffle_seed)`; so a `Generator` may serve a whole cohort.
    """
    batch_size, epochs = check_whole("batch_size", batch_size, 1), check_whole("epochs", epochs, 1)
    if steps is not None:
        steps = check_whole("steps", steps, 1)
    leaves, size = _leaves(arrays)
    if size == 0 or (epochs == 1 and steps is None and shuffle_seed is None):
        return Batched(arrays, leaves, (*range(0, size, batch_size), size), None, batch_size)

    if steps is not None:
        epochs = -(-steps // -(-size // batch_size))
    starts = [e * size + start for e in range(epochs) for start in range(0, size, batch_size)]
    bounds = (*starts, epochs * size)[: None if steps is None else steps + 1]
    order = np.arange if shuffle_seed is None else np.random.default_rng(shuffle_seed).permutation
    rows = np.concatenate([order(size) for _ in range(epochs)])[: bounds[-1]]
    return Batched(arrays, leaves, bounds, rows, batch_size)


def poisson_batched(
    arrays: Any, batch_size: int, *, epochs: int = 1, steps: int | None = None, seed: Any = None
) -> Batched:
    """Returns one round's batches for DP-SGD: each row joins each batch independently at random.

    A batch has `batch_size` rows on average, or all if there are fewer, and may be empty. The
    number of batches and the other arguments are as for `batched`. Call it again in each round.
    `seed` is for tests only: the privacy guarantee needs the draws to be secret.
    """
    leaves, size = _leaves(arrays)
    sampling, rng = poisson.of_rows(size, batch_size, epochs, steps), np.random.default_rng(seed)
    coins = size * sampling.steps
    heads = np.sort(rng.choice(coins, rng.binomial(coins, sampling.rate), False, shuffle=False))
    bounds = tuple(np.searchsorted(heads, size * np.arange(sampling.steps + 1)).tolist())
    return Batched(arrays, leaves, bounds, heads % max(size, 1), sampling=sampling)


def _leaves(arrays: Any) -> tuple[list[np.ndarray], int]:
    """Returns the arrays of a nest, and the rows that each has."""
    is_flat = type(arrays) is tuple and {*map(type, arrays)} == {np.ndarray}
    leaves = list(arrays) if is_flat else [np.asarray(leaf) for leaf in tf.nest.flatten(arrays)]
    lengths = {len(leaf) if leaf.ndim else -1 for leaf in leaves}
    if len(lengths) != 1 or (size := lengths.pop()) < 0:
        shapes = [leaf.shape for leaf in leaves]
        raise UserError(f"batched needs arrays with one row for each example; found {shapes}.")
    return leaves, size
