"""Turns raw features into a model's inputs: one array, windows over a series, or lazy images."""

from typing import Any

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_core.padding import PADDING
from fed_data import windows
from fed_data.base_inputs import Subwords
from fed_data.encoders import Encoder, Scaler, TableEncoder
from fed_data.images.cache import CachedImages
from fed_data.lazy_images import LazyImages
from fed_data.options import Options
from fed_data.partitioning.splits import TEST, TRAIN, VALIDATION
from fed_data.phrases import counted, listing
from fed_data.preprocessing.fitting import MAX_VALUES
from fed_data.raw_examples import Examples

_IMAGE_MEGABYTES = 1000


def refuse_unused(examples: Examples, options: Options) -> None:
    """Refuses the options that are for another kind of source."""
    source = examples.source
    if not isinstance(examples.x, CachedImages):
        of_a_base = ("cache_dir", *["image_size"] * (examples.kind == "images"))
        unused = {"image_size", "cache_dir"}.difference(of_a_base if options.base else ())
        options.refuse(*sorted(unused), because=f"on {source}, which is not pictures")
    if examples.kind != "images" or not _is_compact(examples.x):
        options.refuse("image_memory", because=f"on {source}, which is not 8-bit images")
    if not isinstance(examples.x, pd.DataFrame):
        options.refuse("window", because=f"on {source}, which is not rows with a label each")
    if examples.weights is None:
        options.refuse("weight_column", because=f"on {source}")


def windows_of(
    examples: Examples, options: Options, parts: np.ndarray
) -> tuple[windows.Window | None, np.ndarray | None, list[str]]:
    """Returns the requested `Window` or None, the row indices of each row's window, and notes."""
    if not options.window:
        return None, None, []
    window = windows.Window(options.window, 1 if options.horizon is None else options.horizon)
    series = windows.series(len(parts), examples.owners, examples.is_test)
    places, needed = pd.Series(series).groupby(series).cumcount().to_numpy(), sum(window)
    for part, name in ((TRAIN, "training"), (VALIDATION, "validation"), (TEST, "test")):
        if part in parts and (longest := places[parts == part].max() + 1) < needed:
            raise UserError(
                f"A window and its label span {needed:,} rows, and no series of {examples.source} "
                f"has more than {longest:,} up to its last {name} row. Lower `window` or `horizon`."
            )
    _check_size(len(parts), window.length, examples.x.shape[1])
    later = f"{counted(window.horizon, 'row')} after its last" if window.horizon else "of its last"
    note = (
        f"Each window of {counted(window.length, 'row')} predicts the label {later}, whatever time "
        f"lies between rows. Too early in their series to be predicted: "
        f"{counted(np.sum(places < needed - 1), 'row')}."
    )
    return window, window.history(series), [note]


def encoded(
    encoder: Encoder, raw: Any, order: np.ndarray, history: np.ndarray | None, options: Options
) -> Any:
    """Returns the features of these rows, or of their windows if there is a `history`."""
    if history is not None:
        assert isinstance(encoder, TableEncoder)
        if encoder.embedded:
            raise UserError(
                f"`window` cannot embed the many categories of {listing(encoder.embedded)}. Name "
                "that in `client_column`, `categorical_columns` or `drop_columns`."
            )
        _check_size(len(order), history.shape[1], encoder.width)
        return _in_pieces(encoder, raw, np.arange(len(raw)))[history[order]]
    if isinstance(encoder, Subwords):
        return encoder(raw[order])
    if isinstance(encoder, Scaler) and _is_compact(raw) and len(encoder.mean) == 1:
        lazy, megabytes = LazyImages(raw, order, encoder), options.image_memory
        if lazy.ndim == 4 and lazy.nbytes > 1e6 * (
            _IMAGE_MEGABYTES if megabytes is None else megabytes
        ):
            return lazy
    return _in_pieces(encoder, raw, order)


def as_targets(x: Any, encoder: Encoder) -> tuple[Any, Scaler]:
    """Returns the features as an autoencoder's flat targets, and their scaler."""
    assert isinstance(encoder, Scaler)
    return x.flat() if isinstance(x, LazyImages) else x.reshape(len(x), -1), encoder


def notes(x: Any, y: np.ndarray, encoder: Encoder) -> list[str]:
    """Returns a sentence on texts that were cut, or on images that are not held as floats."""
    if isinstance(encoder, Subwords) and y.shape != x.shape and x.shape[1] == encoder.max_tokens:
        full = counted(np.count_nonzero(x[:, -1] != PADDING), "text")
        return [f"Texts are cut at {encoder.max_tokens} tokens, which {full} reached."]
    if not isinstance(x, LazyImages):
        return []
    megabytes = x.size * x.bits / 8e6
    return [f"The images ({megabytes:,.0f} MB) stay {x.bits}-bit, and are read as they are drawn."]


def _is_compact(images: np.ndarray | CachedImages) -> bool:
    return isinstance(images, CachedImages) or images.dtype == np.uint8


def _check_size(rows: int, length: int, features: int) -> None:
    if rows * length * features > MAX_VALUES:
        raise UserError(
            f"{rows:,} windows of {length:,} rows and {features:,} features pass the limit of "
            f"{MAX_VALUES:,} values; lower `window`, or add to `drop_columns`."
        )


def _in_pieces(encoder: Encoder, raw: Any, order: np.ndarray) -> np.ndarray:
    """Encodes the rows a piece at a time, so that no sorted copy of the raw ones is held."""
    first = encoder(raw.take(order[:1], axis=0))
    result = np.empty((len(order), *first.shape[1:]), first.dtype)
    step = 1 + 2**21 // first.size
    for start in range(0, len(order), step):
        result[start : start + step] = encoder(raw.take(order[start : start + step], axis=0))
    return result
