"""Arrays whose whole numbers are tokens already, and so must reach a model as they are."""

import dataclasses

import numpy as np

from fed_core.errors import UserError
from fed_data.ambiguity import AmbiguityError
from fed_data.encoders import TokenIds
from fed_data.options import Options
from fed_data.raw_examples import Examples

_NAMES = ("input_ids", "tokens", "token_ids")
_MAX_ID, _MIN_LENGTH, _SAMPLE = 1_000_000, 8, 2000


def examples(found: Examples, name: str, options: Options) -> Examples | None:
    """Returns the array `name` as text if it holds token ids, and None if it holds amounts."""
    x, what = found.x, f"{found.source}: {name!r}"
    if options.numeric_ids != "ids":
        is_open = not (options.numeric_ids or options.domains or options.legacy_reading)
        if not (is_open and options.standardize and x.ndim == 2 and x.dtype.kind in "iu"):
            return None
        if name not in _NAMES:
            if _look_like_tokens(x[:: 1 + len(x) // _SAMPLE]):
                raise AmbiguityError(
                    f"{what} may hold token ids, which must not be standardized. Give "
                    "`numeric_ids='ids'` if it does, or else `numeric_ids='amounts'`.",
                    otherwise={"numeric_ids": "amounts"},
                    numeric_ids="ids",
                )
            return None
    # Labels of the same shape are each position's next token.
    arrays = [x, found.y] if found.y.shape == x.shape and options.task is None else [x]
    if x.ndim != 2 or not all(map(_are_ids, arrays)):
        raise UserError(
            f"{what} is read as token ids, which are [rows, length] whole numbers from 0 to "
            f"{_MAX_ID:,}. Correct it, or give `numeric_ids='amounts'`."
        )
    count = 1 + max(1, *(int(each.max()) for each in arrays))
    if len(arrays) > 1:
        names = tuple(map(str, range(count)))
        found = dataclasses.replace(found, y=found.y.astype(np.int32), class_names=names)
    encoder = TokenIds(range(2, count), x.shape[1])  # type: ignore[arg-type]
    notes = (*found.notes, f"Token ids, from 0 to {count - 1:,}.")
    return dataclasses.replace(found, kind="text", encoder=encoder, notes=notes)


def _are_ids(array: np.ndarray) -> bool:
    is_number = array.dtype.kind in "iuf" and array.size > 0
    return bool(is_number and array.min() >= 0 and array.max() <= _MAX_ID and not (array % 1).any())


def _look_like_tokens(x: np.ndarray) -> bool:
    """Whether rows are padded with zeros, or all columns are unrelated draws of many values."""
    if x.shape[1] < _MIN_LENGTH or x.itemsize == 1 or not _are_ids(x) or x.max() < _MIN_LENGTH:
        return False
    gaps = np.count_nonzero(np.diff(x > 0, axis=1), axis=1)
    if np.mean(gaps == 1) > 0.2 and np.mean(gaps > 1) < 0.02:
        return True
    both = (x[:, 1:] > 0) & (x[:, :-1] > 0)
    left, right = x[:, :-1][both], x[:, 1:][both]
    if x.max() <= 255 or not (both.any() and np.ptp(left) and np.ptp(right)):  # Pixels, or levels.
        return False
    spread = np.ptp(np.percentile(x.mean(0), [25, 75]))
    return bool(spread < 0.25 * x.std() and abs(np.corrcoef(left, right)[0, 1]) < 0.3)
