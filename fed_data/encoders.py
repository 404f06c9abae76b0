"""Encodes raw features for training. `stock_layers` does the same in an exported model."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.imports import tf
from fed_data.base_inputs import Subwords

_CHUNK = 1 << 16  # Values converted to float64 at a time; they stay in the cache.
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])"  # Each such character counts as a word.


class Limits(NamedTuple):
    """A column's outliers lie outside [`floor`, `ceiling`]; its other values in [`low`, `high`]."""

    floor: float
    low: float
    high: float
    ceiling: float

    def is_outlier(self, values: np.ndarray) -> np.ndarray:
        """Returns a mask of the outliers."""
        return (values < self.floor) | (values > self.ceiling)

    def applied(self, values: np.ndarray) -> np.ndarray:
        """Returns the values, with each outlier replaced by the nearer of `low` and `high`."""
        return np.where(self.is_outlier(values), np.clip(values, self.low, self.high), values)


@dataclasses.dataclass(frozen=True)
class Scaler:
    """Standardizes: (x - mean) / scale, in float64. A missing value gives `fill`.

    `mean` and `scale` hold one value, or one for each element of an example.
    """

    raw_shape: tuple[int, ...]
    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    fill: tuple[float, ...] = (0.0,)  # What a missing value gives; the mean if nothing is scaled.
    # (column, limits) for each column with outliers. They are not part of the data's digest.
    limits: tuple[tuple[int, Limits], ...] = dataclasses.field(default=(), repr=False)

    def __repr__(self) -> str:
        return _stored_text("Scaler", self)

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        raw = raw.reshape(len(raw), np.prod(self.shape))
        mean, scale, fill = np.array(self.mean), np.array(self.scale), np.array(self.fill)
        result = np.empty(raw.shape, np.float32)
        step = 1 + _CHUNK // max(1, raw.shape[1])
        for start in range(0, len(raw), step):
            rows = slice(start, start + step)
            centered = raw[rows] - mean
            for column, limits in self.limits:
                centered[:, column] = limits.applied(raw[rows, column]) - mean[column]
            np.divide(centered, scale, out=result[rows], casting="same_kind")
            if raw.dtype.kind == "f":
                np.copyto(result[rows], fill, "same_kind", where=np.isnan(raw[rows]))
        return result.reshape(len(raw), *self.shape)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a table's columns were interpreted, so that new rows can be read the same way.

    An exported model stores these fields as JSON. Add fields with defaults, and rename none.
    """

    texts: list[str] = dataclasses.field(default_factory=list)  # Free text.
    embedded: list[str] = dataclasses.field(default_factory=list)  # Too many values for one-hot.
    as_written: list[str] = dataclasses.field(default_factory=list)  # Where letter case counts.
    dates: dict[str, str] = dataclasses.field(default_factory=dict)  # With their fields' order.
    units: dict[str, str] = dataclasses.field(default_factory=dict)  # As % or $.
    header: list[str] = dataclasses.field(default_factory=list)  # If the file itself had none.
    decimal_comma: bool = False
    any_unit: bool = False  # Whether `units` were not recorded, as they follow the rows.


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """Encodes a table's columns as one vector of features, in four groups.

    1. The numeric columns, scaled.
    2. A 0 or 1 for each of the `categories`.
    3. `buckets` for each of the `texts`: which hashed words it has, scaled to length 1.
    4. One number for each `embedded` column: its category's index among all such, from 1.

    A missing category, or one that training never saw, gives 0.
    """

    numeric: tuple[str, ...]
    scaler: Scaler
    categories: dict[str, tuple[Any, ...]]
    sentinels: dict[str, tuple[float, ...]]  # Numbers that stand for a missing value in a column.
    # These came after the first release. The data's digest covers them through the features.
    texts: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    embedded: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict, repr=False)
    reading: Reading = dataclasses.field(default_factory=Reading, repr=False)
    buckets: int = dataclasses.field(default=512, repr=False)  # Into which words are hashed.

    def __repr__(self) -> str:
        return _stored_text("TableEncoder", self)

    @property
    def width(self) -> int:
        """The number of features."""
        hot = sum(map(len, self.categories.values()))
        return len(self.numeric) + hot + self.buckets * len(self.texts) + len(self.embedded)

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        start = len(self.numeric)
        result = np.zeros((len(table), self.width), np.float32)
        result[:, :start] = self.scaler(table[list(self.numeric)].to_numpy(np.float64))
        for name, values in self.categories.items():
            codes = _codes(table[name], values)
            result[codes >= 0, start + codes[codes >= 0]] = 1
            start += len(values)
        for name in self.texts:
            strings = composed(table[name].to_numpy(object, na_value=""))
            hashed = _hashed(tf.constant(strings, tf.string), self.buckets)
            result[:, start : start + self.buckets] = hashed
            start += self.buckets
        first = 1
        for place, (name, values) in enumerate(self.embedded.items(), start):
            codes = _codes(table[name], values)
            result[:, place] = np.where(codes < 0, 0, first + codes)
            first += len(values)
        return result


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A token for each character, numbered as Keras does: 0 is padding and 1 is unknown."""

    characters: Sequence[str]  # Sorted.

    def __repr__(self) -> str:
        return _stored_text("Tokenizer", self)

    def __call__(self, texts: np.ndarray) -> np.ndarray:
        """Takes strings of one length, as a NumPy array of dtype `str`."""
        points = np.ascontiguousarray(texts).view(np.uint32).reshape(-1, texts.itemsize // 4)
        known = [ord(character) for character in self.characters]
        table = np.ones(max(known[-1], points.max(initial=0)) + 1, np.int32)
        table[known] = np.arange(len(known)) + 2
        table[0] = 0
        return table[points]


@dataclasses.dataclass(frozen=True, repr=False)
class TokenIds(Tokenizer):
    """Leaves ids as they are. `characters` is their range from 2, as a `Tokenizer` counts."""

    length: int = 1

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        return ids.astype(np.int32)


Encoder = Scaler | TableEncoder | Tokenizer | Subwords


def composed(texts: Iterable[str]) -> list[str]:
    """Returns texts in Unicode's NFKC form, as they are hashed. TensorFlow has no op for this."""
    return [unicodedata.normalize("NFKC", text) for text in texts]


def _codes(column: pd.Series, values: tuple[Any, ...]) -> np.ndarray:
    """Returns each cell's index in `values`, or -1."""
    return pd.Index(values).get_indexer(column).astype(np.int64)


def split_words(strings: tf.Tensor) -> tf.RaggedTensor:
    """Returns the words of `composed` free texts, in lower case."""
    text = tf.strings.regex_replace(tf.strings.lower(strings, "utf-8"), r"[^\pL\pM\pN]+", " ")
    return tf.strings.split(tf.strings.regex_replace(text, _UNSPACED, r" \1 "))


def _hashed(strings: tf.Tensor, buckets: int) -> tf.Tensor:
    """Returns the features of a vector of texts."""
    words = split_words(strings)
    present = np.zeros((len(strings), buckets), np.float32)
    present[words.value_rowids(), tf.strings.to_hash_bucket_fast(words.values, buckets)] = 1
    return tf.math.l2_normalize(present, -1)


def _stored_text(name: str, encoder: Encoder) -> str:
    """Returns the text that the data's digest hashes. Run folders store that: never change it."""
    shown = (field.name for field in dataclasses.fields(encoder) if field.repr)
    return f"{name}({', '.join(f'{key}={getattr(encoder, key)!r}' for key in shown)})"
