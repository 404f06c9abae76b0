"""What every reader returns: a source's rows, pooled and still raw."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from fed_data.encoders import Encoder, Reading
from fed_data.federated_data import Kind


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """A source's rows, before they are split or encoded. Each array has one entry a row."""

    source: str  # Its name in messages.
    kind: Kind
    x: Any  # An array, cached images, or a DataFrame of float64 and categorical columns.
    y: np.ndarray  # Numbers or strings, none of them missing. A row may have several numbers.
    owners: np.ndarray | None = None  # Client ids as strings; None in a test row that has none.
    is_test: np.ndarray | None = None  # Where the source comes with its own test set.
    block_values: Any = None  # From the block column: numbers, strings, or categories in order.
    encoder: Encoder | None = None  # Yet to be fitted; a DataFrame has none.
    class_names: tuple[str, ...] = ()  # If given, `y` already holds indices into these.
    sentinels: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    reading: Reading = dataclasses.field(default_factory=Reading)  # Of a DataFrame.
    locate: Callable[[int], str] = "row {}".format  # Names a row in a message.
    notes: tuple[str, ...] = ()  # Sentences on what was left out or assumed.
    weights: np.ndarray | None = None  # From the weight column. Those of test rows are not used.
    row_hashes: np.ndarray | None = None  # If given, they stand for `x` in checksums.
    groups: np.ndarray | None = None  # From the group column: strings, or None for a row with none.
    # For each column that was taken for ids, a code for each row; -1 if it has none.
    ids: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
