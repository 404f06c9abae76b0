"""Packs several tensors into one record of 32-bit words, to reach a device in a single copy."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Spec = tuple[str, Sequence[int]]  # The name of a NumPy type, and a shape.
WORD_BYTES = 4


class Layout:
    """Where each tensor lies in a record. Each begins at a whole word.

    Attributes:
        fields: Each tensor's type, shape, first word and end.
        words: The length of a record.
    """

    def __init__(self, specs: Sequence[Spec]) -> None:
        types = [(np.dtype(dtype), tuple(shape)) for dtype, shape in specs]
        sizes = [-(-math.prod(shape) * dtype.itemsize // WORD_BYTES) for dtype, shape in types]
        bounds = [0, *itertools.accumulate(sizes)]
        self.fields = [(*type_, *span) for type_, span in zip(types, itertools.pairwise(bounds))]
        self.words = bounds[-1]

    def views(self, records: np.ndarray) -> list[np.ndarray]:
        """Returns the tensors of `uint32[..., words]` records, in the same memory."""
        views = []
        for dtype, shape, first, end in self.fields:
            raw = records[..., first:end].view(np.uint8)[..., : math.prod(shape) * dtype.itemsize]
            views.append(raw.view(dtype).reshape((*records.shape[:-1], *shape)))
        return views


class Records(NamedTuple):
    """Records that are yet to be packed. They are written straight into the shared memory.

    Attributes:
        layout: That of one record.
        length: How many there are.
        columns: For each tensor, arrays whose rows follow one another.
    """

    layout: Layout
    length: int
    columns: Sequence[Sequence[Any]]

    @classmethod
    def of_one(cls, layout: Layout, tensors: Sequence[Any]) -> "Records":
        """Returns one record."""
        return cls(layout, 1, [[np.asarray(tensor)[np.newaxis]] for tensor in tensors])

    @property
    def size(self) -> int:
        """The total number of words."""
        return self.length * self.layout.words

    def write(self, words: np.ndarray) -> None:
        """Packs the records into `words`, which has `size` elements."""
        views = self.layout.views(words.reshape(self.length, self.layout.words))
        for view, arrays in zip(views, self.columns, strict=True):
            np.concatenate(arrays, out=view, casting="unsafe")
