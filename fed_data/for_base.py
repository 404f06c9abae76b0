"""Makes a source's examples into those that a pretrained base takes, or refuses them."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.ambiguity import AmbiguityError
from fed_data.base_inputs import Subwords
from fed_data.encoders import TokenIds, composed
from fed_data.options import Options
from fed_data.phrases import counted, listing
from fed_data.raw_examples import Examples
from fed_data.readers import texts
from fed_data.tables.column_keys import key
from fed_data.tables.features import TEXT_WORDS

_EXAMPLES = {
    "raw text": "hf://sentence-transformers/all-MiniLM-L6-v2",
    "pictures": "hf://timm/resnet18.a1_in1k",
}


def examples(found: Examples, options: Options) -> Examples:
    """Returns the examples with the encoder of `options.base`, if there is a base."""
    if (base := options.base) is None:
        return found
    if found.kind == "images" and not isinstance(base, Subwords):
        if found.encoder.shape[-1] not in (1, 3):  # type: ignore[union-attr]
            raise UserError(f"The pretrained model takes 1 or 3 channels, unlike {found.source}.")
        if not options.standardize:
            raise UserError("A pretrained model scales pixels its own way; remove `standardize`.")
        return found
    is_text = isinstance(found.x, pd.DataFrame) or found.kind == "text"
    if not (isinstance(base, Subwords) and is_text) or isinstance(found.encoder, TokenIds):
        takes, other = (
            ("raw text", "pictures") if isinstance(base, Subwords) else ("pictures", "raw text")
        )
        raise UserError(
            f"The pretrained model takes {takes}, which {found.source} does not hold. For {other}, "
            f"use one such as {_EXAMPLES[other]}."
        )
    if found.kind == "text":
        return found
    options.refuse("window", because="with a pretrained model")
    if {*map(key, options.categorical_columns)} & {*map(key, found.x)}:
        options.refuse("categorical_columns", because="on a pretrained model's text")
    if not found.x.shape[1]:
        options.refuse("block_column", "weight_column", because="on running text")
        if options.grouped_by:
            options.refuse("group_column", because="on running text")
        return texts.running(found.source, found.y, found.owners, found.is_test, base)
    _refuse_other_columns(found)
    encoder = dataclasses.replace(base, columns=tuple(found.x))
    x = joined(column.to_numpy(object, na_value="") for _, column in found.x.items())
    empty = f", empty in {counted(count, 'row')}" if (count := np.sum(x == "")) else ""
    notes = (*found.notes, f"Text: {listing(found.x)}{empty}. Its features are tokens.")
    return dataclasses.replace(found, kind="text", x=x, encoder=encoder, notes=notes)


def joined(columns: Iterable[Iterable[str]]) -> np.ndarray:
    """Returns each row's text: its cells that are not empty, on a line each."""
    return np.array(composed("\n".join(filter(None, row)) for row in zip(*columns)), object)


def _refuse_other_columns(found: Examples) -> None:
    """Raises if a column beside the wordiest holds no text, or if that one has only numbers."""
    cells = {name: pd.Series(column.cat.categories, dtype=str) for name, column in found.x.items()}
    words = {name: each.str.split().str.len().mean() for name, each in cells.items()}
    wordiest = max(words, key=lambda name: np.nan_to_num(words[name]))
    if not cells[wordiest].map(lambda cell: any(map(str.isalpha, cell))).any():
        raise UserError(
            f"The pretrained model takes text, and no column of {found.source} has any."
        )
    if others := [name for name in words if name != wordiest and not words[name] >= TEXT_WORDS]:
        raise AmbiguityError(
            f"The pretrained model takes text alone, and {found.source} has {listing(others)} too.",
            drop_columns=others,
        )
