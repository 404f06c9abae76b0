"""Reads a Parquet file, with the Arrow project's reader."""

import collections
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data import unpacking
from fed_data.options import Options
from fed_data.tables.sheets import Sheet, TrainingTable

SUFFIXES = (".parquet", ".pq")
_ROWS_AT_ONCE = 512


def read(path: Path, options: Options, trained_on: TrainingTable | None = None) -> Sheet:
    """Returns the rows, numbered from 1. A nameless index that pandas saved is no column."""
    import arro3.io  # Its library is large, and most runs do not need it.

    options.refuse("column_names", "skip_rows", because=f"on {path}, which names its columns")
    limit, size, pieces = unpacking.table_limit(path), 0, collections.defaultdict(list)
    with path.open("rb") as file:  # Arrow would print a panic of its own.
        file.seek(max(0, path.stat().st_size - 4))
        if file.read() != b"PAR1":
            raise UserError(f"{path} is not a Parquet table, or was cut short; save it again.")
    try:
        batches = arro3.io.read_parquet(path, batch_size=_ROWS_AT_ONCE)
        names = batches.schema.names
        index = json.loads(batches.schema.metadata_str.get("pandas", "{}")).get("index_columns", [])
        for batch in batches:
            size += max(batch.nbytes, 8 * batch.num_rows * batch.num_columns)
            unpacking.check(path, size, limit)
            for place, column in enumerate(batch.columns):
                pieces[place].append(column)
        kept = [i for i, name in enumerate(names) if not (name in index and name[:2] == "__")]
        frame = pd.DataFrame({place: _series(pieces.pop(place, [])) for place in kept}, copy=False)
    except (UserError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # Arrow's errors have no type, and a panic is no Exception.
        raise UserError(f"{path} is not a Parquet table ({error}); save it again.") from error
    frame.index += 1
    frame.columns = pd.Index([names[place] for place in kept])
    return Sheet(str(path), frame, None, options.decimal)


def _series(pieces: list[Any]) -> pd.Series:
    from arro3.core import DataType

    if pieces and DataType.is_floating(pieces[0].type):
        arrays = (np.array(p.to_pylist(), float) if p.null_count else p.to_numpy() for p in pieces)
        return pd.Series(np.concatenate(list(arrays), dtype=float))
    values = [value for piece in pieces for value in piece.to_pylist()]
    if pieces and DataType.is_duration(pieces[0].type):  # Python writes one as a time of day.
        return pd.Series(pd.to_timedelta(values))
    # Beside a gap, pandas would make floats of whole numbers, and round a long id.
    return pd.Series(values, dtype=object if None in values else None)
