"""Fits encoders to the training rows. `clients` holds the indices of each client's rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

import fed_runtime
from fed_core.errors import UserError
from fed_data import words
from fed_data.encoders import Encoder, Scaler, TableEncoder
from fed_data.images.cache import CachedImages
from fed_data.options import Options
from fed_data.phrases import are_quotable, as_text, counted, listing, sentences
from fed_data.preprocessing import outliers, sum_order
from fed_data.preprocessing.standardization import build_standardization
from fed_data.raw_examples import Examples

MAX_VALUES = 2 * 10**9  # Rows times features of an encoded table: 8 GB.
MAX_EMBEDDED = 2_000_000  # Categories in all the embedded columns; float32 holds their numbers.
_STRAY_FEATURES, _STRAY_TARGETS = 0.01, 0.001  # The largest share that may be outliers.
_NAMED = 5
_BUCKETS = (8192, 4096, 2048, 1024, 512)  # For hashed words. With more, fewer words share one.


def features(
    examples: Examples, clients: list[np.ndarray], options: Options
) -> tuple[Encoder, list[str]]:
    """Returns the fitted encoder of the features, and notes on it for the user."""
    template, x = examples.encoder, examples.x
    if template is None:
        return _table(examples, clients, options)
    if isinstance(template, words.WordTokenizer):
        found = template.fitted(x[np.concatenate(clients)])
        return found, [
            f"A text is its first {found.length} words, of the {len(found.characters):,} commonest."
        ]
    if not isinstance(template, Scaler):
        return template, []
    if examples.kind == "images":
        return _pixels(template, x, clients, options) if options.standardize else (template, [])
    raw = x.reshape(len(x), -1)
    fitted, notes = _numbers(examples, raw, range(raw.shape[1]), clients, options)
    if gaps := np.count_nonzero(np.isnan(x)):
        notes.append(f"Imputed {counted(gaps, 'missing value')} with the training mean.")
    return dataclasses.replace(fitted, raw_shape=template.raw_shape, shape=template.shape), notes


def usable_targets(
    examples: Examples, y: np.ndarray, options: Options
) -> tuple[np.ndarray, list[str]]:
    """Returns a mask of the regression rows to keep, without outlying targets, and notes."""
    stray = outliers.limits(y, _STRAY_TARGETS).is_outlier(y)
    cells = [f"{examples.locate(row)} ({y[row]:g})" for row in np.flatnonzero(stray)]
    if not options.limits_outliers:
        return np.ones_like(stray), _sentence("Labels far from the rest, and kept", cells)
    return ~stray, _sentence("Left out, as the label is far from the rest", cells, hint=True)


def scaler(clients: list[np.ndarray], standardize: bool) -> Scaler:
    """Returns the scaler of the clients' float64 columns, by federated standardization."""
    shape = clients[0].shape[1:]
    with fed_runtime.LocalContext("CPU:0", threads=sum_order.shards()):
        _, mean, scale = build_standardization(shape[0])(clients)
    if not np.isfinite(scale).all():
        raise UserError("Values beyond 1e150 cannot be standardized; rescale or remove them.")
    if standardize:
        return Scaler(shape, shape, tuple(mean.tolist()), tuple(scale.tolist()))
    return Scaler(shape, shape, fill=tuple(mean.tolist()))


def _numbers(
    examples: Examples,
    raw: np.ndarray,
    names: Sequence[str | int],
    clients: list[np.ndarray],
    options: Options,
) -> tuple[Scaler, list[str]]:
    """Returns the scaler of a matrix of features, and sentences on its outliers."""
    if not names:
        return Scaler((0,), (0,)), []
    training, found, cells = np.concatenate(clients), {}, []
    for index, name in enumerate(names):
        column = raw[:, index].astype(np.float64)
        limits = outliers.limits(column[training], _STRAY_FEATURES)
        for row in np.flatnonzero(limits.is_outlier(column)):
            found[index] = limits
            cells.append(f"{examples.locate(row)}, column {name!r} ({column[row]:g})")
    rows = [raw[own].astype(np.float64, copy=False) for own in clients]
    if not options.limits_outliers:
        return scaler(rows, options.standardize), _sentence("Far from the rest, and kept", cells)

    for own in rows:
        for index, limits in found.items():
            own[:, index] = limits.applied(own[:, index])
    fitted = dataclasses.replace(scaler(rows, options.standardize), limits=tuple(found.items()))
    what = "Far from the rest, so read as the nearest usual value"
    notes = _sentence(what, cells, hint=True)
    if not options.standardize:
        mean, scale = (0.0,) * len(names), (1.0,) * len(names)  # Limits index them by column.
        return dataclasses.replace(fitted, mean=mean, scale=scale) if found else fitted, notes
    least = outliers.least_scales(rows, np.array(fitted.mean))
    if widened := [name for name, wider in zip(names, least > fitted.scale) if wider]:
        notes.append(f"Scaled down further, having rare large values: {listing(widened, 20)}.")
    scale = tuple(np.maximum(fitted.scale, least).tolist())
    return dataclasses.replace(fitted, scale=scale), notes


def _sentence(what: str, cells: list[str], *, hint: bool = False) -> list[str]:
    more = f"; and {len(cells) - _NAMED:,} more" if len(cells) > _NAMED else ""
    advice = " If that is no mistake, give `outliers='keep'`." if hint else ""
    return [f"{what}: {'; '.join(cells[:_NAMED])}{more}.{advice}"] if cells else []


def _pixels(
    template: Scaler, x: Any, clients: list[np.ndarray], options: Options
) -> tuple[Scaler, list[str]]:
    """Scales the brightest pixel to 1. A white background is inverted, as it slows SGD a lot."""
    rows = np.concatenate(clients)
    if isinstance(x, CachedImages):
        peak = 255.0 if options.base else float(x.peaks[rows].max()) or 1.0
    else:
        flat = x.reshape(len(x), -1)
        peak = max(float(flat.max(1)[rows].max()), -float(flat.min(1)[rows].min())) or 1.0
    may_invert = template.shape[-1] == 1 and not options.base
    if may_invert and np.median(x[rows[:: 1 + len(rows) // 200]]) == peak:
        note = f"Pixels are inverted: {peak:g} is 0, and 0 is 1."
        return dataclasses.replace(template, mean=(peak,), scale=(-peak,)), [note]
    then = ", and then standardized as the pretrained model's own were" if options.base else ""
    notes = [] if peak == 1 else [f"Pixels are divided by {peak:g}{then}."]
    return dataclasses.replace(template, scale=(peak,)), notes


def _buckets(texts: int, options: Options) -> int:
    """Returns the most buckets at which this many texts fill at most a quarter of `MAX_VALUES`."""
    room = 0 if options.legacy_reading else MAX_VALUES // 4
    copies = options.window or 1
    return next((size for size in _BUCKETS if texts * copies * size <= room), _BUCKETS[-1])


def _table(
    examples: Examples, clients: list[np.ndarray], options: Options
) -> tuple[TableEncoder, list[str]]:
    table, rows = examples.x, np.concatenate(clients)
    numeric, texts, categories, empty, unseen = [], [], {}, [], []
    for name, column in table.items():
        if column.isna().to_numpy()[rows].all():
            empty.append(name)
        elif name in examples.reading.texts:
            texts.append(name)
        elif isinstance(column.dtype, pd.CategoricalDtype):
            seen = column.take(rows).cat.remove_unused_categories().cat.categories
            categories[name] = tuple(seen.tolist())
            new = column.cat.categories.difference(seen)
            if name not in examples.reading.embedded and are_quotable(column.cat.categories):
                unseen += [f"{name}={as_text(value)}" for value in new]
            elif len(new):
                unseen.append(f"{counted(len(new), 'value')} of {name}")
        else:
            numeric.append(name)
    embedded = {n: categories.pop(n) for n in examples.reading.embedded if n in categories}
    if sum(map(len, embedded.values())) > MAX_EMBEDDED:
        raise UserError(
            f"{listing(embedded)} have more than the {MAX_EMBEDDED:,} categories that can be "
            "embedded; put one in `drop_columns`."
        )
    sentinels = {name: examples.sentinels[name] for name in numeric if name in examples.sentinels}
    parts = (categories, sentinels, tuple(texts), embedded, examples.reading)
    encoder = TableEncoder(tuple(numeric), Scaler((0,), (0,)), *parts)
    encoder = dataclasses.replace(encoder, buckets=_buckets(len(table) * len(texts), options))
    width = encoder.width
    if not 0 < width * len(table) <= MAX_VALUES:
        raise UserError(
            f"{examples.source} gives {len(table):,} rows of {width:,} features, and 1 to "
            f"{MAX_VALUES:,} values are possible; change `drop_columns`."
        )
    gaps = table.drop(columns=empty).isna().sum()
    gaps_in = lambda names: [f"{name} ({gaps[name]:,})" for name in names if gaps[name]]
    sized = lambda columns: [f"{name} ({len(values):,})" for name, values in columns.items()]
    facts = {
        "Standardized" if options.standardize else "Numbers": numeric,
        "Categories": sized(categories),
        "Categories with an embedding": sized(embedded),
        f"Free text, as words hashed to {encoder.buckets:,} features": texts,
        "Imputed with the training mean": gaps_in(numeric),
        "Missing categories, encoded as none": gaps_in([*categories, *embedded]),
        "Never seen in training, so encoded as none": unseen,
        "Left out, having no value in training": empty,
    }
    raw = table[numeric].to_numpy(np.float64)
    fitted, on_outliers = _numbers(examples, raw, numeric, clients, options)
    return dataclasses.replace(encoder, scaler=fitted), sentences(facts) + on_outliers
