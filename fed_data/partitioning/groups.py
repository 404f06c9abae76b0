"""Finds the rows that must stay on one side of a split: one patient's, or copies of one picture."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import xxhash

from fed_data.ambiguity import AmbiguityError
from fed_data.options import Options
from fed_data.phrases import listing
from fed_data.raw_examples import Examples

# A value in over a tenth of the rows, such as a blank page, is as common in new data. It may cross.
_COMMON_SHARE, _COMMON_ROWS = 0.1, 10


class Groups(NamedTuple):
    """Each row's group as a number, in the order of their first rows. None if there are none."""

    named: np.ndarray | None = None  # By `group_column`.
    copies: np.ndarray | None = None  # Equal pictures or texts.


def find(examples: Examples, options: Options) -> Groups:
    """Returns the groups of a source's rows."""
    if options.group_column == "none" or options.window:
        return Groups()
    if examples.groups is None:
        options.refuse("group_column", because=f"on {examples.source}, which has no columns")
        _refuse_repeated_ids(examples, options)
        return Groups(None, _copies(examples))
    return Groups(_numbered(pd.factorize(examples.groups)[0]), _copies(examples))


def chances(examples: Examples, seed: int) -> np.ndarray:
    """Returns a uniform draw from 0 to 1 for each row, which depends only on its group's name."""
    assert examples.groups is not None
    names = (name or f"\n{row}" for row, name in enumerate(examples.groups))
    return np.array([xxhash.xxh3_64_intdigest(name.encode(), seed) / 2**64 for name in names])


def _numbered(codes: np.ndarray) -> np.ndarray:
    """Numbers groups by their first rows. A row with the code -1 is a group of its own."""
    return pd.factorize(np.where(codes < 0, -1 - np.arange(len(codes)), codes))[0]


def _copies(examples: Examples) -> np.ndarray | None:
    if (contents := _contents(examples)) is None:
        return None
    codes = pd.factorize(contents)[0]
    is_common = np.bincount(codes + 1)[codes + 1] > max(_COMMON_ROWS, _COMMON_SHARE * len(codes))
    copies = _numbered(np.where(is_common, -1, codes))
    return copies if copies.max() + 1 < len(copies) else None


def _contents(examples: Examples) -> np.ndarray | None:
    """Returns a value for each row that is equal for copies, and NaN if the row has no text."""
    x = examples.x
    if examples.row_hashes is not None:
        return examples.row_hashes
    if isinstance(x, pd.DataFrame):
        if not (texts := examples.reading.texts or _only_sentences(x)):
            return None
        codes = pd.factorize(pd.util.hash_pandas_object(x[texts], index=False))[0]
        return np.where(x[texts].isna().all(axis=1), np.nan, codes)
    if examples.kind == "table":  # Equal measurements are a coincidence, and recur in new data.
        return None
    if x.dtype == object:
        return x
    return np.fromiter((xxhash.xxh3_64_intdigest(row.tobytes()) for row in x), np.uint64, len(x))


def _only_sentences(table: pd.DataFrame) -> list[str]:
    """Returns a table's only feature if it holds sentences, too few to be read as free text."""
    if table.shape[1] != 1 or not isinstance(table.dtypes.iloc[0], pd.CategoricalDtype):
        return []
    values = table.iloc[:, 0].cat.categories.astype(str)
    return list(table) if len(values) > 30 and np.mean(values.str.count(" ")) >= 2 else []


def _refuse_repeated_ids(examples: Examples, options: Options) -> None:
    """Raises if the split could part the rows of one id, as only the user knows whether it may."""
    is_test = examples.is_test
    if is_test is not None and not options.validation_fraction:
        return  # The source has made the split.
    crossing = {}
    for name, codes in examples.ids.items():
        rows = pd.DataFrame({"id": codes, "owner": examples.owners})
        if is_test is not None:
            if np.isin(codes[is_test & (codes >= 0)], codes[~is_test]).any():
                continue  # The source's own split lets this id cross.
            rows = rows[~is_test]
        if options.split == "clients" and options.partition in (None, "natural"):
            rows = rows if examples.owners is None else rows.drop_duplicates()
        if (known := rows.id[rows.id >= 0]).duplicated().any():
            crossing[name] = known.nunique()
    if crossing:
        finest = max(crossing, key=crossing.__getitem__)
        raise AmbiguityError(
            f"In {examples.source}, ids repeat in {listing(map(repr, crossing))}, so one id could "
            "be both trained on and tested. To score on new ids, as for patients, name the column "
            "in `group_column`. If the model is to know them, as the items of ratings, give "
            "`group_column='none'`.",
            otherwise={"group_column": "none"},
            group_column=finest,
        )
