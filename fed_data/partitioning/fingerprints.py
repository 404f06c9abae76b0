"""Checksums that recognize the rows a model was trained on, and those a run is scored on."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fed_data import lazy_images
from fed_data.federated_data import TrainedRows
from fed_data.raw_examples import Examples


def trained_rows(examples: Examples, trained: np.ndarray) -> TrainedRows:
    """Returns the record of the rows that the mask `trained` marks."""
    own = _sources(examples)[0]
    marks = base64.b64encode(np.packbits(trained[own]).tobytes()).decode()
    return TrainedRows(len(own), _checksum(examples.y[own]), marks)


def seen(examples: Examples, records: Sequence[TrainedRows]) -> np.ndarray:
    """Returns a mask of the rows that any of the records lists as trained on."""
    found = np.zeros(len(examples.y), bool)
    for record in records:
        for rows in (source[: record.rows] for source in _sources(examples)):
            if len(rows) == record.rows and _checksum(examples.y[rows]) == record.labels:
                marks = np.frombuffer(base64.b64decode(record.marks), np.uint8)
                found[rows] |= np.unpackbits(marks, count=record.rows).astype(bool)
    return found


def held_out(examples: Examples, y: np.ndarray, *parts: np.ndarray, window: Any = None) -> str:
    """Returns a checksum of these rows' raw features and labels, whatever their clients."""
    names = np.array(sorted(examples.x) if examples.encoder is None else [], object)
    x = examples.x if examples.row_hashes is None else examples.row_hashes

    def arrays() -> Iterator[Any]:
        yield from (names, np.array(window or (), np.int64))
        for rows in map(np.sort, parts):
            if examples.encoder is None:
                yield x.take(rows)[names] if len(names) else rows[:0]
            else:  # Images may not fit in memory.
                step = lazy_images.piece_rows(x)
                yield from (x[rows[start : start + step]] for start in range(0, len(rows), step))
            yield y[rows]

    return _checksum_of(arrays())


def of_images(examples: Examples, order: np.ndarray) -> str:
    """Returns a checksum of these rows' images if their hashes are known, or else ""."""
    return "" if examples.row_hashes is None else _checksum(examples.row_hashes[order])


def _sources(examples: Examples) -> list[np.ndarray]:
    if examples.is_test is None:
        return [np.arange(len(examples.y))]
    return [np.flatnonzero(~examples.is_test), np.flatnonzero(examples.is_test)]


def _checksum(*arrays: Any) -> str:
    return _checksum_of(arrays)


def _checksum_of(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if isinstance(array, pd.DataFrame):
            array = pd.util.hash_pandas_object(array, index=False).to_numpy()
        elif array.dtype == object:
            array = pd.util.hash_array(array.ravel())
        digest.update(np.ascontiguousarray(array))
    return digest.hexdigest()[:16]
