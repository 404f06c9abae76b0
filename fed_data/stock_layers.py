"""The encoders as stock Keras layers and ops, which an exported model begins with.

Numbers are float32 wherever that keeps them apart, because JAX and LiteRT have no float64.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fed_core.imports import keras
from fed_data import category_layers
from fed_data.base_inputs import Subwords
from fed_data.encoders import Encoder, Scaler, TableEncoder, TokenIds, Tokenizer
from fed_data.windows import Window
from fed_data.words import WordTokenizer

layers, ops = keras.layers, keras.ops
Tensor: TypeAlias = keras.KerasTensor
WORDS = ".words"  # Ends the name of the input for a column of free text, which takes its words.
# At this many scales from 0, rounding to float32 moves a value by up to 0.0006 of a scale.
_FARTHEST = 1e4
_LARGEST_SCALE = 1e30  # With its inverse, well within the range of float32.


def encoding(
    encoder: Encoder, window: Window | None = None
) -> tuple[Tensor | dict[str, Tensor], Tensor]:
    """Returns Keras inputs for raw data, by name for a table, and the tensor of its features."""
    if isinstance(encoder, TableEncoder):
        return _of_table(encoder, window)
    if isinstance(encoder, WordTokenizer):
        words = keras.Input((encoder.length,), dtype="string", name="words")
        lookup = layers.StringLookup(vocabulary=list(encoder.characters), mask_token="")
        return words, ops.cast(lookup(words), "int32")
    if isinstance(encoder, TokenIds | Subwords):
        ids = keras.Input((getattr(encoder, "length", None),), dtype="int32")
        return ids, ids
    if isinstance(encoder, Tokenizer):
        text = keras.Input((1,), dtype="string")
        tokenize = layers.TextVectorization(
            standardize=None, split="character", vocabulary=list(encoder.characters)
        )
        return text, ops.cast(tokenize(text), "int32")
    raw = keras.Input(encoder.raw_shape, dtype=precision(encoder.mean, encoder.scale))
    flat = ops.reshape(raw, (-1, int(np.prod(encoder.shape))))
    return raw, ops.reshape(_scaled(encoder, flat), (-1, *encoder.shape))


def precision(mean: ArrayLike, scale: ArrayLike) -> str:
    """Returns the dtype that values of this mean and scale need."""
    size = np.abs(scale)
    fits = (np.abs(mean) <= _FARTHEST * size) & (np.abs(np.log(size)) < np.log(_LARGEST_SCALE))
    return "float32" if np.all(fits) else "float64"


def rescaled(values: Tensor, scale: ArrayLike, offset: ArrayLike, dtype: str) -> Tensor:
    """Returns `values * scale + offset`. Keras would round a list or a number to float32."""
    scale, offset = (np.array(each, dtype, ndmin=1) for each in (scale, offset))
    return layers.Rescaling(scale, offset, dtype=dtype)(values)


def _scaled(scaler: Scaler, raw: Tensor) -> Tensor:
    """Applies the scaler to `[rows, features]`."""
    mean, scale = np.array(scaler.mean), np.array(scaler.scale)
    center = mean.astype(raw.dtype)
    centered = rescaled(raw, 1, -center, raw.dtype)
    result = rescaled(centered, 1 / scale, (center - mean) / scale, raw.dtype)
    result = ops.cast(result, "float32")
    if scaler.limits:
        largest = float(np.finfo(np.float32).max)
        bounds = np.outer([-1, -1, 1, 1], np.full(len(mean), largest))
        for column, limits in scaler.limits:
            bounds[:, column] = (np.array(limits) - mean[column]) / scale[column]
        floor, low, high, ceiling = bounds.clip(-largest, largest).astype(np.float32)
        result = ops.where(ops.less(result, floor), low, result)
        result = ops.where(ops.greater(result, ceiling), high, result)
    return ops.where(ops.isnan(result), np.array(scaler.fill, np.float32), result)


def _of_table(encoder: TableEncoder, window: Window | None) -> tuple[dict[str, Tensor], Tensor]:
    length = window.length if window else 1
    known = {**encoder.categories, **encoder.embedded}
    strings = {name for name, values in known.items() if isinstance(values[0], str)}
    compared = {name: known[name] for name in known if name not in strings} | encoder.sentinels
    numbers = precision(encoder.scaler.mean, encoder.scaler.scale)
    numbers = numbers if all(map(_differ_in_float32, compared.values())) else "float64"
    inputs = {
        name: keras.Input((length,), dtype="string" if name in strings else numbers)
        for name in (*encoder.numeric, *known)
    }
    rows = {name: ops.reshape(x, (-1, 1)) for name, x in inputs.items()} if window else dict(inputs)
    for name, values in encoder.sentinels.items():
        marked = ops.any(_equals(rows[name], values), -1, keepdims=True)
        usable = ops.cast(ops.logical_not(marked), numbers)
        rows[name] = rows[name] * usable / usable  # 0 / 0 is NaN.
    amounts = [rows[name] for name in encoder.numeric]
    parts = [_scaled(encoder.scaler, _joined(amounts))] if amounts else []

    def looked_up(columns: Mapping[str, Sequence[str]], mode: str) -> Tensor:
        keep_case = not columns.keys().isdisjoint(encoder.reading.as_written)
        cells, categories = [rows[name] for name in columns], list(columns.values())
        return ops.cast(category_layers.looked_up(cells, categories, mode, keep_case), "float32")

    # Neighbouring columns share their layers, as thousands of layers take minutes to save.
    for are_strings, names in itertools.groupby(encoder.categories, strings.__contains__):
        if are_strings:
            parts.append(looked_up({name: known[name] for name in names}, "multi_hot")[:, 1:])
        else:
            parts += [ops.cast(_equals(rows[name], known[name]), "float32") for name in names]
    for name in encoder.texts:
        shape = (length, None) if window else (None,)
        words = inputs[name + WORDS] = keras.Input(shape, dtype="string")
        parts.append(_hashed(words, encoder.buckets))
    if encoder.embedded:
        parts.append(looked_up(encoder.embedded, "int"))
    features = _joined(parts)
    return inputs, ops.reshape(features, (-1, length, encoder.width)) if window else features


def _joined(parts: list[Tensor]) -> Tensor:
    return ops.concatenate(parts, -1) if len(parts) > 1 else parts[0]


def _hashed(words: Tensor, buckets: int) -> Tensor:
    """Returns a row of features for each text, whose words are padded with empty strings."""
    hashing = layers.Hashing(1 + buckets, "", output_mode="multi_hot", dtype="float32")
    if words.ndim == 2:
        present = hashing(words)
    else:
        steps = [hashing(words[:, step]) for step in range(words.shape[1])]
        present = ops.reshape(ops.stack(steps, 1), (-1, 1 + buckets))
    return layers.UnitNormalization(dtype="float32")(present[:, 1:])


def _differ_in_float32(values: Sequence[float]) -> bool:
    return len(np.unique(np.array(values, np.float32))) == len(values)


def _equals(raw: Tensor, values: Sequence[float]) -> Tensor:
    """Compares with each value; in float32 if it can, since `predict` rounds inputs to that."""
    dtype = "float32" if _differ_in_float32(values) else "float64"
    return ops.equal(raw if raw.dtype == dtype else ops.cast(raw, dtype), np.array(values, dtype))
