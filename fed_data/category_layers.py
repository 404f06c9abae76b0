"""Looks up categories in stock Keras layers, whatever their letter case and surrounding space.

No stock layer strips a string, or lowers the case of letters outside ASCII. So a cell is split
into characters, and both are done on their numbers. Its key is then the sum of those numbers times
a random weight for each position, modulo 2⁶⁴, so two cells share a key with a chance of about 2⁻⁶⁴.
"""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from fed_core.imports import keras

layers, ops = keras.layers, keras.ops
Tensor: TypeAlias = keras.KerasTensor
_UNKNOWN = 1  # The token of a character that no category has. That of padding is 0.


def looked_up(
    columns: Sequence[Tensor], categories: Sequence[Sequence[str]], mode: str, keep_case: bool
) -> Tensor:
    """Numbers the categories from 1, through all the columns. Any other cell gives 0.

    Args:
        columns: Strings `[rows, 1]`.
        categories: Those of each column.
        mode: The `output_mode` of a lookup layer.
        keep_case: Whether case counts. It also does if it tells a column's categories apart.
    """
    words = list(itertools.chain(*categories))
    used = set("".join(words))
    folding = str.maketrans({character: _folded(character) for character in used})
    merges = any(len({word.translate(folding) for word in own}) < len(own) for own in categories)
    spelling: Callable[[str], str] = str if keep_case or merges else _folded
    variants = {case(each) for each in used for case in (str, str.upper, str.title, _folded)}
    letters = sorted(each for each in variants - set(string.whitespace) if len(each) == 1)
    characters = [*string.whitespace, *letters]
    numbers = {character: 2 + ord(spelling(character)) for character in characters}

    random, longest = np.random.default_rng(0), max(map(len, words))
    weights, salts = (
        random.integers(2**64, size=size, dtype=np.uint64).view(np.int64)
        for size in (longest + 2, len(columns))
    )
    weights[0] = 0  # For the space before a cell. The last is for all of a cell that is too long.
    known = _keys(words, numbers, weights) + np.repeat(salts, list(map(len, categories)))

    cells = layers.Concatenate()(list(columns)) if len(columns) > 1 else columns[0]
    split = layers.TextVectorization(standardize=None, split="character", vocabulary=characters)
    tokens = split(ops.reshape(cells, (-1, 1)))
    is_solid = np.array([0, 1, *(each not in string.whitespace for each in characters)], np.int32)
    solid = ops.take(is_solid, tokens, 0)
    so_far = ops.cumsum(solid, 1)
    places = ops.minimum(ops.cumsum(ops.minimum(so_far, 1), 1), longest + 1)
    is_trailing = ops.equal(so_far - solid, ops.sum(solid, 1, keepdims=True))
    values = ops.take(np.array([0, _UNKNOWN, *numbers.values()], np.int64), tokens, 0)
    keys = ops.sum(values * ops.take(weights, ops.where(is_trailing, 0, places), 0), 1)
    keys = ops.add(ops.reshape(keys, (-1, len(columns))), salts)
    return layers.IntegerLookup(vocabulary=known.tolist(), output_mode=mode)(keys)


def _keys(words: Sequence[str], numbers: dict[str, int], weights: np.ndarray) -> np.ndarray:
    """Returns the keys that the layers compute."""
    lengths = np.array(list(map(len, words)))
    ends = np.cumsum(lengths)
    values = np.fromiter(map(numbers.__getitem__, "".join(words)), np.int64)
    places = 1 + np.arange(len(values)) - np.repeat(ends - lengths, lengths)
    sums = np.append(np.int64(0), np.cumsum(values * weights[places]))
    return sums[ends] - sums[ends - lengths]


def _folded(character: str) -> str:
    """Returns the same character for each case of a letter: σ for Σ, σ and ς."""
    forms = character.upper().lower(), character.lower(), character
    return next(form for form in forms if len(form) == 1)
