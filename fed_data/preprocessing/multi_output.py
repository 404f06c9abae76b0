"""Labels that are not one value a row: several labels, several targets, or none."""

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.ambiguity import AmbiguityError, are_few
from fed_data.encoders import Scaler
from fed_data.options import Options
from fed_data.phrases import as_text
from fed_data.raw_examples import Examples

_MAX_GROUPS = 1000


def applies(examples: Examples, options: Options) -> bool:
    """Whether this module, and not `labels`, encodes the labels."""
    several = examples.y.ndim > 1 and not examples.class_names
    return several or options.task in ("multilabel", "reconstruction")


def encode(examples: Examples, options: Options) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns int32 `[n, labels]` and the classes 0 and 1, or float64 `[n, targets]` and none.

    For reconstruction, it returns classes that serve only for partitions and blocks.
    """
    y, what, task = examples.y, f"The label of {examples.source}", options.task
    options.refuse("domains", because="with several labels, several targets or none")
    if task == "reconstruction":
        options.refuse("label_threshold", because="with `task='reconstruction'`")
        if not isinstance(examples.encoder, Scaler):
            raise UserError("`task='reconstruction'` takes images or arrays of numbers, not text.")
        codes, values = pd.factorize(y, sort=True) if y.ndim == 1 else (y, y[:0])
        if not 2 <= len(values) <= _MAX_GROUPS:
            return np.zeros((len(y), 1)), ()
        return codes.astype(np.int32), tuple(map(as_text, values.tolist()))
    if y.ndim == 1 or examples.class_names:
        raise UserError(f"{what} is one class or value a row; remove `task='multilabel'`.")
    if options.label_threshold is not None:
        y = y > options.label_threshold
    if np.isin(y, (0, 1)).all() and task != "regression":
        if not np.ptp(y.astype(np.int8), 0).any():
            raise UserError(f"{what} is the same in every row, so there is nothing to learn.")
        return y.astype(np.int32), ("0", "1")
    if task in ("classification", "multilabel"):
        raise UserError(
            f"{what} has {y.shape[1]} values a row, which as labels must each be 0 or 1. Give "
            "`label_threshold`, or `task='regression'`."
        )
    if task is None and not options.legacy_reading and are_few(odd := ~np.isin(y, (0, 1)).all(1)):
        raise AmbiguityError(
            f"{what} is 0 or 1, except in {examples.locate(int(odd.argmax()))}. Correct that, or "
            "give `task='regression'`.",
            task="regression",
        )
    if task is None and not (y % 1).any():
        raise AmbiguityError(
            f"{what} has {y.shape[1]} whole numbers a row. For amounts give `task='regression'`; "
            "as labels they must each be 0 or 1, which `label_threshold` can make them.",
            task="regression",
        )
    return y.astype(np.float64), ()
