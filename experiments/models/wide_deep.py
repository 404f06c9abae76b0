"""The default model of a table: a linear model, with hidden layers beside it.

After Cheng et al., Wide & Deep Learning for Recommender Systems, 2016. They give the linear path an
optimizer of its own. Here its features have gains: a feature that is multiplied by g learns g²
times as fast, and weight decay shrinks its effect g² times less. So rare categories and words are
learned by plain SGD, under any server, codec or baseline.
"""

import itertools
import zlib
from typing import NamedTuple, TypeAlias

import numpy as np

from fed_core.imports import keras
from fed_data import FederatedData
from fed_data.encoders import TableEncoder
from fed_data.tables import dates

layers, ops = keras.layers, keras.ops
Tensor: TypeAlias = keras.KerasTensor

_HIDDEN = (200, 200)
# Squared gains, which a table's columns of one kind divide among them.
_RAREST_CATEGORY = 90.0  # At the rate of regression, a step on one row must not diverge.
_COMMONEST_CATEGORY = 25.0  # That of a category which all of some client's rows have.
_WORDS, _MOST_CLASSES = 25.0, 100  # For each class, since more classes need larger logits.
_FEW_CLIENTS, _MANY_CLIENTS = 10, 120
_BATCH_SIZE = 10


class Features(NamedTuple):
    """A row's features in their order, with their gains.

    Attributes:
        plain: The gain of each number and each one-hot category.
        calendar: Which of those are parts of a date. A window has them only for its last row.
        words: The inverse document frequency of each hashed word, `[texts, buckets]`.
        words_gain: The gain of a text's weighted words, once they are scaled to length 1.
        embedded: How many categories each of the remaining columns numbers.
        embedded_gain: The gain of all those categories.
    """

    plain: np.ndarray
    calendar: np.ndarray
    words: np.ndarray = np.zeros((0, 0))
    words_gain: float = 1.0
    embedded: tuple[int, ...] = ()
    embedded_gain: float = 1.0

    @property
    def fitted_bytes(self) -> int:
        """The size of the constants that follow the rows: gains, and the words' weights, zipped."""
        gains = np.sum(self.plain != 1) + (self.embedded_gain != 1) + (self.words_gain != 1)
        words = zlib.compress(np.uint8(self.words).tobytes()) if self.words.size else b""
        return 4 * int(gains) + len(words)


def features(data: FederatedData) -> Features:
    """Returns the features, with gains from the counts of categories and words at the clients."""
    encoder, width = data.encoder, data.test[0].shape[-1]
    if not isinstance(encoder, TableEncoder):
        return Features(np.ones(width), np.zeros(width, bool))
    names = [*encoder.numeric, *(n for n, values in encoder.categories.items() for _ in values)]
    of_dates = {f"{name}.{part}" for name in encoder.reading.dates for part in dates.FEATURES}
    found = Features(np.ones(len(names)), np.array([name in of_dates for name in names], bool))
    if encoder.texts:
        found = _with_words(found, data, len(encoder.texts), encoder.buckets)
    if data.window or data.has_domains:  # A window repeats a category; domains fit nothing.
        return found
    groups = [block.clients for block in data.blocks] or [data.clients]
    clients = [x for group in groups for x, _ in group.values()]
    columns = len(encoder.categories) + len(encoder.embedded)
    hot = slice(len(encoder.numeric), len(names))
    shares = np.max([x[:, hot].sum(0) / max(len(x), _BATCH_SIZE) for x in clients], 0)
    found.plain[hot] = _gains(shares, columns)
    if not encoder.embedded:
        return found
    share = max(_largest_share(x[:, -len(encoder.embedded) :]) for x in clients)
    sizes = tuple(map(len, encoder.embedded.values()))
    return found._replace(embedded=sizes, embedded_gain=float(_gains(np.array(share), columns)))


def _gains(shares: np.ndarray, columns: int) -> np.ndarray:
    """Returns categories' gains, from the largest share that each has of any client's rows."""
    squares = _COMMONEST_CATEGORY / np.maximum(shares, _COMMONEST_CATEGORY / _RAREST_CATEGORY)
    return np.sqrt(np.maximum(squares / max(columns, 1), 1))


def _largest_share(numbers: np.ndarray) -> float:
    return np.unique(numbers, return_counts=True)[1].max() / max(len(numbers), _BATCH_SIZE)


def _with_words(found: Features, data: FederatedData, texts: int, buckets: int) -> Features:
    """Weights a word that d of the n rows have by 1 + ln((1 + n) / (1 + d)), as TF-IDF does.

    That is rounded to a whole number, since every client must be sent it.
    """
    columns = slice(len(found.plain), len(found.plain) + texts * buckets)
    last_rows = [x[:, -1] if data.window else x for x, _ in data.clients.values()]
    counts = sum(np.count_nonzero(x[:, columns], axis=0) for x in last_rows)
    weights = np.round(1 + np.log((1 + sum(map(len, last_rows))) / (1 + counts)))
    # The mean over many clients dilutes the step of a word that few of them have.
    sizes = np.float64(list(map(len, last_rows)))
    clients = np.clip(sizes.sum() ** 2 / np.square(sizes).sum(), _FEW_CLIENTS, _MANY_CLIENTS)
    classes = np.clip(data.num_classes, 1, _MOST_CLASSES)
    square = _WORDS * classes * np.sqrt(clients / _FEW_CLIENTS) / texts
    return found._replace(words=weights.reshape(texts, buckets), words_gain=float(np.sqrt(square)))


def build(shape: tuple[int, ...], outputs: int, found: Features) -> keras.Model:
    """Returns the model. It starts as a constant, so the hidden layers add no noise of their own.

    The hidden layers see the numbers, the one-hot categories, and the linear model's effects of the
    embedded ones. They see no words: by enlarging those effects they would undo the weight decay.
    """
    inputs = layers.Input(shape)
    plain, gains = _plain(inputs, found)
    words, embedded = _words(inputs, outputs, found), _embedded(inputs, outputs, found)
    effects = words + embedded
    if not plain + embedded:
        return keras.Model(inputs, layers.Add()(effects) if len(effects) > 1 else effects[0])
    hidden = _joined(plain + embedded)
    for width in _HIDDEN:
        hidden = layers.Dense(width, activation="relu")(hidden)
    wide = [_times(_joined(plain), gains)] if plain else []
    result = layers.Dense(outputs, kernel_initializer="zeros")(_joined([*wide, hidden]))
    return keras.Model(inputs, layers.Add()([result, *effects]) if effects else result)


def _plain(inputs: Tensor, found: Features) -> tuple[list[Tensor], np.ndarray]:
    """Returns the numbers and the one-hot categories in flat pieces, and their gains."""
    rows = int(np.prod(inputs.shape[1:-1]))
    pieces, gains, start = [], [np.zeros(0)], 0
    for once, run in itertools.groupby(found.calendar & (rows > 1)):
        stop = start + len(list(run))
        pieces.append(_columns(inputs[:, -1] if once else inputs, start, stop))
        gains.append(np.tile(found.plain[start:stop], 1 if once else rows))
        start = stop
    return pieces, np.concatenate(gains)


def _words(inputs: Tensor, outputs: int, found: Features) -> list[Tensor]:
    """Returns each text's effect on the outputs."""
    effects = []
    for place, weights in enumerate(found.words):
        start = len(found.plain) + place * len(weights)
        words = _columns(inputs, start, start + len(weights))
        words = _times(words, np.tile(weights, words.shape[-1] // len(weights)))
        words = _times(layers.UnitNormalization()(words), found.words_gain)
        effects.append(layers.Dense(outputs, kernel_initializer="zeros")(words))
    return effects


def _embedded(inputs: Tensor, outputs: int, found: Features) -> list[Tensor]:
    """Returns the summed effects of the embedded categories on the outputs, if there are any."""
    if not (count := len(found.embedded)):
        return []
    numbers = _columns(inputs, inputs.shape[-1] - count, inputs.shape[-1])
    each = layers.Embedding(1 + sum(found.embedded), outputs, "zeros")(numbers)
    return [_times(ops.sum(each, 1), found.embedded_gain)]


def _columns(inputs: Tensor, start: int, stop: int) -> Tensor:
    """Returns these features as a flat vector, with a window's rows one after another."""
    chosen = inputs if stop - start == inputs.shape[-1] else inputs[..., start:stop]
    return chosen if chosen.ndim == 2 else layers.Flatten()(chosen)


def _times(values: Tensor, gains: np.ndarray | float) -> Tensor:
    if np.all(gains == 1):
        return values
    return layers.Rescaling(np.round(gains, 3).tolist())(values)


def _joined(pieces: list[Tensor]) -> Tensor:
    return layers.Concatenate()(pieces) if len(pieces) > 1 else pieces[0]
