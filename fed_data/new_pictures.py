"""Files of pictures for an exported model to predict, decoded as they were for training."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fed_data.images import decoding, layouts
from fed_data.phrases import listing
from fed_data.tables.new_rows import NewRows


class Pictures:
    """Decodes the files of whichever slice it is asked for, so that they need not fit in memory."""

    def __init__(
        self, paths: Sequence[str], shape: decoding.Shape, levels: decoding.Levels
    ) -> None:
        self._paths, self._shape, self._levels = paths, shape, levels

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.concatenate(list(decoding.decoded(self._paths[rows], self._shape, self._levels)))


def read(path: Path, shape: decoding.Shape, levels: decoding.Levels) -> NewRows | None:
    """Returns a picture, or all those under a folder by their paths. None if there are none."""
    pictures, others = layouts.scan(path)
    if not pictures:
        return None
    paths, root = [each.path for each in pictures], path if path.is_dir() else path.parent
    cells = pd.DataFrame({"file": [os.path.relpath(each, root) for each in paths]})
    notes = [f"Not read: {listing(others)}."] if others else []
    return NewRows(Pictures(paths, shape, levels), cells, notes, {})
