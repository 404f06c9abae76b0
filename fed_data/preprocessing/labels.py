"""Decides the task, and numbers the classes."""

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.ambiguity import AmbiguityError, are_few
from fed_data.options import Options
from fed_data.phrases import as_text, listing
from fed_data.raw_examples import Examples

MAX_CLASSES = 20_000


def encode(examples: Examples, options: Options) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns int32 classes and their names, or for regression float64 targets and no names."""
    y, threshold = examples.y, options.label_threshold
    what = f"The label of {examples.source}"
    is_text = y.dtype.kind not in "biuf"
    if (is_text or examples.class_names) and (
        options.task == "regression" or threshold is not None
    ):
        raise UserError(f"{what} is a class; remove `task='regression'` and `label_threshold`.")
    if examples.class_names:
        return y.astype(np.int32), examples.class_names
    if threshold is not None:
        y, is_text = np.where(y > threshold, "above ", "at most "), True
    codes, values = pd.factorize(y, sort=True)
    if len(values) < 2:
        found = as_text(values[0]) + ("" if threshold is None else as_text(threshold))
        raise UserError(f"{what} is always {found}, so there is nothing to learn.")
    if threshold is not None:
        return 1 - codes.astype(np.int32), tuple(v + as_text(threshold) for v in values[::-1])

    whole = not is_text and (values.astype(float) % 1 == 0).all()
    task = options.task
    if task is None and whole and len(values) > 2 and examples.kind == "table":
        raise AmbiguityError(
            f"{what} takes {len(values):,} whole values ({listing(map(as_text, values), 5)}), "
            "which may be classes or amounts; give `task='classification'`, `task='regression'` or "
            "`label_threshold`.",
            task="classification" if len(values) <= 10 else "regression",
        )
    if task is None and not (is_text or whole or len(values) == 2 or options.legacy_reading):
        _refuse_odd_amounts(examples, codes)
    if task == "regression" or (task is None and not (is_text or whole or len(values) == 2)):
        return y.astype(np.float64), ()
    if len(values) > MAX_CLASSES or len(values) > max(100, len(y) / 2):
        raise UserError(
            f"{what} has {len(values):,} values in {len(y):,} rows, too many for classes; check "
            "`label_column`, or give `task='regression'`."
        )
    if whole and values[0] == 0 and values[-1] < 2 * len(values) and len(values) > 2:
        # These are class numbers already, of which a sample may lack a few.
        return y.astype(np.int32), tuple(map(str, range(int(values[-1]) + 1)))
    return codes.astype(np.int32), tuple(map(as_text, values.tolist()))


def _refuse_odd_amounts(examples: Examples, codes: np.ndarray) -> None:
    """Raises if the labels would be classes but for a few, which would make this a regression."""
    counts = np.bincount(codes)
    is_common = counts >= np.sort(counts)[-2]
    beside_two = ~is_common[codes] & (is_common.sum() == 2)
    for odd in (examples.y % 1 != 0, beside_two):
        if are_few(odd):
            row = int(odd.argmax())
            raise AmbiguityError(
                f"{examples.locate(row)}: the label {examples.y[row]:g} is unlike the others, "
                "which may be classes. Correct it, or give `task`.",
                task="regression",
            )
