"""Encodes raw features for a model: in NumPy for training, and as stock Keras layers for export."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.imports import keras, tf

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

    def layers(self) -> tuple[Any, Any]:
        """Returns a Keras input for raw features, and the tensor of encoded features."""
        raw = keras.Input(self.raw_shape, dtype=tf.float64)
        flat = self.scaled(keras.layers.Flatten(dtype=tf.float64)(raw))
        return raw, keras.layers.Reshape(self.shape)(flat)

    def scaled(self, raw: Any) -> Any:
        """Applies the layers to a float64 Keras tensor of `[batch, features]`."""
        layers = keras.layers
        result = layers.Rescaling([1 / scale for scale in self.scale])(_minus(raw, self.mean))
        zeros = tf.zeros_like(result)
        constant = lambda values: layers.Rescaling(1.0, list(values))(zeros)
        if self.limits:
            largest = float(np.finfo(np.float32).max)
            bounds = np.outer([-1, -1, 1, 1], np.full(len(self.mean), largest))
            for column, limits in self.limits:
                bounds[:, column] = (np.array(limits) - self.mean[column]) / self.scale[column]
            floor, low, high, ceiling = map(constant, bounds.clip(-largest, largest).tolist())
            result = tf.where(tf.less(result, floor), low, result)
            result = tf.where(tf.greater(result, ceiling), high, result)
        return tf.where(tf.math.is_nan(result), constant(self.fill), result)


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

    def layers(self) -> tuple[Any, Any]:
        """Returns Keras inputs for the raw columns, by name, and the tensor of features."""
        known = {**self.categories, **self.embedded}
        strings = {*self.texts, *(n for n, values in known.items() if isinstance(values[0], str))}
        inputs = {
            name: keras.Input((1,), dtype=tf.string if name in strings else tf.float64)
            for name in (*self.numeric, *known, *self.texts)
        }
        columns = {name: inputs[name] for name in self.numeric}
        for name, values in self.sentinels.items():
            marked = tf.reduce_any(_equals(inputs[name], values), -1, keepdims=True)
            usable = tf.cast(tf.logical_not(marked), tf.float64)
            columns[name] = inputs[name] * usable / usable  # 0 / 0 is NaN.
        parts = [self.scaler.scaled(tf.concat(list(columns.values()), -1))] if columns else []
        # Neighbouring columns share their layers, as thousands of layers take minutes to save.
        for are_strings, names in itertools.groupby(self.categories, strings.__contains__):
            if are_strings:
                neighbours = {name: known[name] for name in names}
                parts.append(self._looked_up(inputs, neighbours, "multi_hot")[:, 1:])
            else:
                parts += [tf.cast(_equals(inputs[n], known[n]), tf.float32) for n in names]
        parts += [_hashed(tf.reshape(inputs[name], [-1]), self.buckets) for name in self.texts]
        if self.embedded:
            parts.append(tf.cast(self._looked_up(inputs, self.embedded, "int"), tf.float32))
        return inputs, tf.concat(parts, -1)

    def _looked_up(self, inputs: Any, columns: Mapping[str, Sequence[str]], mode: str) -> Any:
        """Looks up these columns' categories, numbered from 1. It ignores case if it can."""
        layers = keras.layers
        raw = tf.strings.strip(tf.concat([inputs[name] for name in columns], -1))
        places = np.repeat(np.arange(len(columns)), list(map(len, columns.values()))).tolist()
        words = list(itertools.chain(*columns.values()))
        lowered = [word.decode() for word in tf.strings.lower(words, "utf-8").numpy()]
        distinct = len(set(zip(places, lowered))) == len(words)
        if distinct and columns.keys().isdisjoint(self.reading.as_written):
            raw, words = tf.strings.lower(raw, "utf-8"), lowered
        numbers = {word: number for number, word in enumerate(dict.fromkeys(words), 1)}
        found = layers.StringLookup(vocabulary=list(numbers), oov_token=" ")(raw)
        # Each (column, word) pair gets the number step * column + word.
        step = len(numbers) + 1
        shifts = tuple(-float(step * place) for place in range(len(columns)))
        pairs = tf.cast(_minus(tf.cast(found, tf.float64), shifts), tf.int64)
        vocabulary = [step * place + numbers[word] for place, word in zip(places, words)]
        return layers.IntegerLookup(vocabulary=vocabulary, output_mode=mode)(pairs)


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

    def layers(self) -> tuple[Any, Any]:
        """Returns a Keras input for raw strings, and the tensor of tokens."""
        raw = keras.Input((1,), dtype=tf.string)
        tokenize = keras.layers.TextVectorization(
            standardize=None, split="character", vocabulary=list(self.characters)
        )
        return raw, tokenize(raw)


Encoder = Scaler | TableEncoder | Tokenizer


def composed(texts: Iterable[str]) -> list[str]:
    """Returns texts in Unicode's NFKC form, as they are hashed. TensorFlow has no op for this."""
    return [unicodedata.normalize("NFKC", text) for text in texts]


def _codes(column: pd.Series, values: tuple[Any, ...]) -> np.ndarray:
    """Returns each cell's index in `values`, or -1."""
    return pd.Categorical(column, values).codes.astype(np.int64)


def _hashed(strings: Any, buckets: int) -> Any:
    """Returns the features of a vector of texts, for a tensor and for a Keras input alike."""
    text = tf.strings.regex_replace(tf.strings.lower(strings, "utf-8"), r"[^\pL\pM\pN]+", " ")
    words = tf.strings.split(tf.strings.regex_replace(text, _UNSPACED, r" \1 "))
    present = tf.keras.layers.Hashing(buckets, output_mode="multi_hot")(words)
    return tf.math.l2_normalize(present, -1)


def _minus(raw: Any, values: tuple[float, ...]) -> Any:
    """Subtracts in float64, by `Normalization`: no other stock layer saves float64 constants."""
    ones = [1.0] * len(values)
    return keras.layers.Normalization(mean=list(values), variance=ones, dtype=tf.float64)(raw)


def _equals(raw: Any, values: tuple[float, ...]) -> Any:
    """Compares with each value; in float32 if it can, since `predict` rounds inputs to that."""
    narrow = tuple(np.array(values, np.float32).tolist())
    if len(set(narrow)) == len(values):
        raw, values = tf.cast(tf.cast(raw, tf.float32), tf.float64), narrow
    distance = _minus(tf.tile(raw, [1, len(values)]), values)
    return tf.equal(distance, tf.zeros_like(distance))


def _stored_text(name: str, encoder: Encoder) -> str:
    """Returns the text that the data's digest hashes. Run folders store that: never change it."""
    shown = (field.name for field in dataclasses.fields(encoder) if field.repr)
    return f"{name}({', '.join(f'{key}={getattr(encoder, key)!r}' for key in shown)})"
