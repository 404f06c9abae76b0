"""Fits encoders to the training rows. `clients` holds the indices of each client's rows."""

import dataclasses

import numpy as np
import pandas as pd

import fed_runtime
from fed_core.errors import UserError
from fed_data.encoders import Encoder, Scaler, TableEncoder
from fed_data.examples import Examples
from fed_data.phrases import as_text, counted, listing
from fed_data.standardization import build_standardization

MAX_VALUES = 2 * 10**9  # Rows times features of an encoded table: 8 GB.


def features(
    examples: Examples, clients: list[np.ndarray], standardize: bool
) -> tuple[Encoder, list[str]]:
    """Returns the encoder of the examples' features, and sentences on what it does."""
    template, x = examples.encoder, examples.x
    if template is None:
        return _table(examples, clients, standardize)
    if not isinstance(template, Scaler):
        return template, []
    if examples.kind == "images":
        return _pixels(template, x, clients) if standardize else (template, [])
    fitted = scaler(x.reshape(len(x), -1), clients, standardize)
    gaps = np.count_nonzero(np.isnan(x))
    notes = [f"Imputed {counted(gaps, 'missing value')} with the training mean."] if gaps else []
    return dataclasses.replace(fitted, raw_shape=template.raw_shape, shape=template.shape), notes


def scaler(raw: np.ndarray, clients: list[np.ndarray], standardize: bool) -> Scaler:
    """Returns the scaler of a matrix's columns, by federated standardization."""
    shape = raw.shape[1:]
    if shape == (0,):
        return Scaler(shape, shape)
    with fed_runtime.LocalContext():
        rows = [raw[own].astype(np.float64, copy=False) for own in clients]
        _, mean, scale = build_standardization(shape[0])(rows)
    if not np.isfinite(scale).all():
        raise UserError("Values beyond 1e150 cannot be standardized; rescale or remove them.")
    if standardize:
        return Scaler(shape, shape, tuple(mean.tolist()), tuple(scale.tolist()))
    return Scaler(shape, shape, fill=tuple(mean.tolist()))


def _pixels(template: Scaler, x: np.ndarray, clients: list[np.ndarray]) -> tuple[Scaler, list[str]]:
    """Scales the brightest pixel to 1. A white background is inverted, as it slows SGD a lot."""
    rows, flat = np.concatenate(clients), x.reshape(len(x), -1)
    peak = max(float(flat.max(1)[rows].max()), -float(flat.min(1)[rows].min())) or 1.0
    if template.shape[-1] == 1 and np.median(flat[rows[:: 1 + len(rows) // 200]]) == peak:
        note = f"Pixels are inverted: {peak:g} is 0, and 0 is 1."
        return dataclasses.replace(template, mean=(peak,), scale=(-peak,)), [note]
    notes = [] if peak == 1 else [f"Pixels are divided by {peak:g}."]
    return dataclasses.replace(template, scale=(peak,)), notes


def _table(
    examples: Examples, clients: list[np.ndarray], standardize: bool
) -> tuple[TableEncoder, list[str]]:
    table, rows = examples.x, np.concatenate(clients)
    numeric, categories, empty, unseen = [], {}, [], []
    for name, column in table.items():
        if column.isna().to_numpy()[rows].all():
            empty.append(name)
        elif isinstance(column.dtype, pd.CategoricalDtype):
            seen = column.take(rows).cat.remove_unused_categories().cat.categories
            categories[name] = tuple(seen.tolist())
            unseen += [f"{name}={as_text(v)}" for v in column.cat.categories.difference(seen)]
        else:
            numeric.append(name)
    width = len(numeric) + sum(map(len, categories.values()))
    if not 0 < width * len(table) <= MAX_VALUES:
        raise UserError(
            f"{examples.source} gives {len(table):,} rows of {width:,} features, and 1 to "
            f"{MAX_VALUES:,} values are possible; change --drop_columns."
        )
    gaps = table.drop(columns=empty).isna().sum()
    gaps_in = lambda names: [f"{name} ({gaps[name]:,})" for name in names if gaps[name]]
    facts = {
        "Standardized" if standardize else "Numbers": numeric,
        "Categories": [f"{name} ({len(values):,})" for name, values in categories.items()],
        "Imputed with the training mean": gaps_in(numeric),
        "Missing categories, encoded as none": gaps_in(categories),
        "Never seen in training, so encoded as none": unseen,
        "Left out, having no value in training": empty,
    }
    notes = [f"{what}: {listing(items, 20)}." for what, items in facts.items() if items]
    sentinels = {name: examples.sentinels[name] for name in numeric if name in examples.sentinels}
    fitted = scaler(table[numeric].to_numpy(np.float64), clients, standardize)
    return TableEncoder(tuple(numeric), fitted, categories, sentinels), notes
