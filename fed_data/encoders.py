"""Raw features into a model's input: in NumPy for training, in stock Keras layers for export."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.imports import tf

_CHUNK = 1 << 16  # Values converted to float64 at a time; they stay in the cache.


class Limits(NamedTuple):
    """A value below `floor` or above `ceiling` is stray. All others seen lie in `low` to `high`."""

    floor: float
    low: float
    high: float
    ceiling: float

    def strays(self, values: np.ndarray) -> np.ndarray:
        """Marks the stray values."""
        return (values < self.floor) | (values > self.ceiling)

    def applied(self, values: np.ndarray) -> np.ndarray:
        """Returns the values, with each stray one replaced by the nearer of `low` and `high`."""
        return np.where(self.strays(values), np.clip(values, self.low, self.high), values)


@dataclasses.dataclass(frozen=True)
class Scaler:
    """(x - mean) / scale, in float64; a missing value gives 0, which imputes the mean.

    `mean` and `scale` hold one value, or one for each element of an example.
    """

    raw_shape: tuple[int, ...]
    shape: tuple[int, ...]
    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    fill: tuple[float, ...] = (0.0,)  # What a missing value gives; the mean if nothing is scaled.
    # By column, where one has stray values. They are no part of the data's digest.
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
        """Returns Keras inputs for raw features, and what a model is to be called on."""
        raw = tf.keras.Input(self.raw_shape, dtype=tf.float64)
        flat = self.scaled(tf.keras.layers.Flatten(dtype=tf.float64)(raw))
        return raw, tf.keras.layers.Reshape(self.shape)(flat)

    def scaled(self, raw: Any) -> Any:
        """Applies the layers to a float64 Keras tensor of `[batch, features]`."""
        layers = tf.keras.layers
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
class TableEncoder:
    """The numeric columns, scaled, then a 0 or 1 for each category of the other columns.

    A missing category, or one that training never saw, is all zeros.
    """

    numeric: tuple[str, ...]
    scaler: Scaler
    categories: dict[str, tuple[Any, ...]]
    sentinels: dict[str, tuple[float, ...]]  # Numbers that stand for a missing value in a column.

    def __repr__(self) -> str:
        return _stored_text("TableEncoder", self)

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        start = len(self.numeric)
        width = start + sum(map(len, self.categories.values()))
        result = np.zeros((len(table), width), np.float32)
        result[:, :start] = self.scaler(table[list(self.numeric)].to_numpy(np.float64))
        for name, values in self.categories.items():
            codes = pd.Categorical(table[name], values).codes.astype(np.int64)
            result[codes >= 0, start + codes[codes >= 0]] = 1
            start += len(values)
        return result

    def layers(self) -> tuple[Any, Any]:
        """Returns Keras inputs for raw columns, by name, and what a model is to be called on."""
        layers = tf.keras.layers
        inputs = {name: tf.keras.Input((1,), dtype=tf.float64) for name in self.numeric}
        columns = dict(inputs)
        for name, values in self.sentinels.items():
            marked = tf.reduce_any(_equals(inputs[name], values), -1, keepdims=True)
            usable = tf.cast(tf.logical_not(marked), tf.float64)
            columns[name] = inputs[name] * usable / usable  # 0 / 0 is NaN.
        parts = []
        if columns:
            parts.append(self.scaler.scaled(tf.concat(list(columns.values()), -1)))
        for name, values in self.categories.items():
            if isinstance(values[0], str):
                inputs[name] = tf.keras.Input((1,), dtype=tf.string)
                lookup = layers.StringLookup(vocabulary=list(values), output_mode="one_hot")
                parts.append(lookup(tf.strings.strip(inputs[name]))[:, 1:])
            else:
                inputs[name] = tf.keras.Input((1,), dtype=tf.float64)
                parts.append(tf.cast(_equals(inputs[name], values), tf.float32))
        return inputs, tf.concat(parts, -1)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A token for each character, numbered as Keras does: 0 is padding and 1 is unknown."""

    characters: str  # Sorted.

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
        """Returns a Keras input for raw strings, and what a model is to be called on."""
        raw = tf.keras.Input((1,), dtype=tf.string)
        tokenize = tf.keras.layers.TextVectorization(
            standardize=None, split="character", vocabulary=list(self.characters)
        )
        return raw, tokenize(raw)


Encoder = Scaler | TableEncoder | Tokenizer


def _minus(raw: Any, values: tuple[float, ...]) -> Any:
    """Subtracts in float64. Of the stock layers, only this one keeps its constants that exact."""
    ones = [1.0] * len(values)
    return tf.keras.layers.Normalization(mean=list(values), variance=ones, dtype=tf.float64)(raw)


def _equals(raw: Any, values: tuple[float, ...]) -> Any:
    """Compares in float32 where that tells the values apart, as `predict` rounds its input so."""
    narrow = tuple(np.array(values, np.float32).tolist())
    if len(set(narrow)) == len(values):
        raw, values = tf.cast(tf.cast(raw, tf.float32), tf.float64), narrow
    distance = _minus(tf.tile(raw, [1, len(values)]), values)
    return tf.equal(distance, tf.zeros_like(distance))


def _stored_text(name: str, encoder: Encoder) -> str:
    """Returns the text that the data's digest hashes. Run folders hold that: never change it."""
    shown = (field.name for field in dataclasses.fields(encoder) if field.repr)
    return f"{name}({', '.join(f'{key}={getattr(encoder, key)!r}' for key in shown)})"
