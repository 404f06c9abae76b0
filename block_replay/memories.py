"""Every block's memory, as a replay's state stores it.

A memory is a named tuple of scalars and float32 vectors. A block's vectors are stored as one
tensor of its own, so a change of block copies no other block's, and successive states share them.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from block_replay import wrapper
from fed_core.imports import tf


class Stored(NamedTuple):
    """The memories, between rounds."""

    scalars: tuple[tf.Tensor, ...]  # For each scalar of a memory, its value in every block.
    vectors: tuple[tf.Tensor, ...]  # For each block, its memory's vectors, joined.

    def read_only(self) -> "Stored":
        """Returns views that cannot be written, which a runtime hands through without a copy."""
        return self._replace(vectors=tuple(map(_read_only, self.vectors)))


def repeated(memory: Any, num_blocks: int) -> Stored:
    """Returns the same memory for every block."""
    scalars, vector = _packed(memory)
    return Stored(tuple(tf.fill([num_blocks], s) for s in scalars), (vector,) * num_blocks)


class Memories:
    """Reads and replaces stored memories by a block's index, which may be a tensor.

    Args:
        stored: The memories.
        like: Any one memory, for its fields and their sizes.
    """

    def __init__(self, stored: Stored, like: Any) -> None:
        self._scalars, self._like, self._count = stored.scalars, like, len(stored.vectors)
        self._vectors = tf.TensorArray(tf.float32, self._count, clear_after_read=False)
        for block, vector in enumerate(stored.vectors):
            self._vectors = self._vectors.write(block, vector)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, block: tf.Tensor) -> Any:
        scalars = (tf.gather(values, block) for values in self._scalars)
        vector, sizes = self._vectors.read(block), [f.shape[0] for f in self._like if f.shape != ()]
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        # Slices, and no split, so that a field that is not used is not copied.
        vectors = (vector[start:stop] for start, stop in bounds)
        return self._like._make(next(scalars if f.shape == () else vectors) for f in self._like)

    def replaced(self, block: tf.Tensor, memory: Any) -> Stored:
        """Returns what is stored once `memory` is that block's."""
        scalars, vector = _packed(memory)
        vectors = self._vectors.write(block, vector)
        return Stored(
            wrapper.put_row(self._scalars, block, scalars),
            tuple(vectors.read(each) for each in range(self._count)),
        )

    def sum(self, terms: Callable[[tf.Tensor], Sequence[tf.Tensor]]) -> list[tf.Tensor]:
        """Returns the sums of `terms(block)` over the blocks."""

        def add(block: tf.Tensor, totals: list[tf.Tensor]) -> tuple:
            return block + 1, list(map(tf.add, totals, terms(block)))

        start = tf.constant(1), list(terms(tf.constant(0)))
        more = lambda block, _: block < self._count
        return tf.while_loop(more, add, start, parallel_iterations=1)[1]


def _packed(memory: Any) -> tuple[tuple[tf.Tensor, ...], tf.Tensor]:
    scalars = tuple(field for field in memory if field.shape == ())
    return scalars, tf.concat([field for field in memory if field.shape != ()], 0)


def _read_only(vector: Any) -> Any:
    if not (isinstance(vector, np.ndarray) and vector.flags.writeable):
        return vector
    view = vector.view()
    view.flags.writeable = False
    return view
