"""Encodes rows by the ranges or categories that the user declares, so nothing is fitted."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.base_inputs import Subwords
from fed_data.encoders import Encoder, Reading, Scaler, TableEncoder
from fed_data.images.cache import CachedImages
from fed_data.options import Options
from fed_data.phrases import as_text, counted, key, listing
from fed_data.preprocessing import labels
from fed_data.raw_examples import Examples
from fed_data.tables.domain_entries import FORMS, Domain, Domains, Range


class Declared(NamedTuple):
    """A source's rows, with the encoding that their declared domains give.

    Attributes:
        x: The raw features, in which categories have the type of those declared.
        labels: As `labels.encode` gives them.
        features: The encoder, and sentences on what it does.
        target: The scaler of a regression's targets.
    """

    x: Any
    labels: tuple[np.ndarray, tuple[str, ...]]
    features: tuple[Encoder, list[str]]
    target: Scaler | None


def declare(examples: Examples, options: Options) -> Declared:
    """Returns the rows and their encoding. Every column, and the label, must have a domain."""
    is_public = isinstance(examples.encoder, Subwords) and examples.y.ndim == 1
    if examples.kind == "text" and not is_public:
        options.refuse("domains", because="on text, but for labelled text and a pretrained model")
    options.refuse("outliers", because="with `domains`, under which nothing is fitted")
    columns = list(examples.x) if examples.encoder is None else []
    domains = Domains(options, columns)
    if unknown := domains.unknown:
        known = listing([*columns, "*", "label"], 40)
        raise UserError(f"`domains` names {min(unknown)!r}, which is none of {known}.")
    y, class_names, target = _labels(examples, domains.of_label, options)
    encoder: Encoder
    if isinstance(examples.encoder, Subwords):
        if "*" in domains:
            raise UserError("A pretrained model's text needs no domain; remove * from `domains`.")
        x, encoder = examples.x, examples.encoder
    elif isinstance(examples.encoder, Scaler):
        x, encoder = examples.x, _of_arrays(examples.encoder, examples, domains.of("*"), options)
    else:
        x, encoder = _of_table(examples, domains, options)
    return Declared(x, (y, class_names), (encoder, _notes(x, encoder)), target)


def _labels(
    examples: Examples, domain: Domain | None, options: Options
) -> tuple[np.ndarray, tuple[str, ...], Scaler | None]:
    if options.label_threshold is not None or examples.class_names:
        if domain:
            raise UserError("The classes are known already; remove the label from `domains`.")
        return *labels.encode(examples, options), None
    if domain is None:
        raise UserError(
            "`domains` lacks the label. Add label=A|B|C for classes, or label=LOW:HIGH for "
            "regression; or give `label_threshold`."
        )
    task = "regression" if isinstance(domain, Range) else "classification"
    if options.task not in (None, task):
        raise UserError(f"The label's entry in `domains` is for {task}; change it, or `task`.")
    if isinstance(domain, Range):
        y = _numbers(examples, "the label", pd.Series(examples.y)).to_numpy()
        return y, (), _scaler([domain], options)
    codes = _categories(examples, "the label", pd.Series(examples.y), domain).codes
    return codes.astype(np.int32), tuple(map(as_text, domain)), None


def _of_arrays(template: Scaler, examples: Examples, domain: Any, options: Options) -> Scaler:
    if not isinstance(domain, Range):
        raise UserError(f"{examples.source} has no named columns; add *=LOW:HIGH to `domains`.")
    if examples.kind == "images" and options.standardize:
        return dataclasses.replace(template, mean=(domain.low,), scale=(domain.high - domain.low,))
    scaler = _scaler([domain], options)
    return dataclasses.replace(scaler, raw_shape=template.raw_shape, shape=template.shape)


def _of_table(
    examples: Examples, domains: Domains, options: Options
) -> tuple[pd.DataFrame, TableEncoder]:
    found: dict[str, Any] = {name: domains.of(name) for name in examples.x}
    if lacking := [name for name, domain in found.items() if domain is None]:
        raise UserError(
            f"`domains` lacks {listing(lacking, 40)}. Add {FORMS}, with * as the name of all the "
            f"rest; or use `drop_columns`."
        )
    if not found:
        raise UserError(f"{examples.source} has no features; change `drop_columns`.")
    ranges = {name: domain for name, domain in found.items() if isinstance(domain, Range)}
    categories = {name: tuple(domain) for name, domain in found.items() if name not in ranges}
    table = {
        name: _numbers(examples, f"column {name!r}", column)
        if name in ranges
        else _categories(examples, f"column {name!r}", column, found[name])
        for name, column in examples.x.items()
    }
    sentinels = {name: examples.sentinels[name] for name in ranges if name in examples.sentinels}
    scaler = _scaler(list(ranges.values()), options)
    # For privacy, the exported model keeps nothing that a single row could have decided.
    reading = Reading(
        dates=dict.fromkeys(examples.reading.dates, options.date_order or ""),
        header=examples.reading.header,
        any_unit=True,
    )
    encoder = TableEncoder(tuple(ranges), scaler, categories, sentinels, reading=reading)
    return pd.DataFrame(table), encoder


def _scaler(ranges: list[Range], options: Options) -> Scaler:
    """Maps each range to [-2, 2], like standardized values. A missing value gets its middle."""
    shape, middles = (len(ranges),), tuple(low / 2 + high / 2 for low, high in ranges)
    if not options.standardize:
        return Scaler(shape, shape, (0.0,) * len(ranges), (1.0,) * len(ranges), middles)
    return Scaler(shape, shape, middles, tuple(high / 4 - low / 4 for low, high in ranges))


def _numbers(examples: Examples, what: str, column: pd.Series) -> pd.Series:
    if column.dtype.kind not in "biuf":
        raise UserError(
            f"In {examples.source}, {what} holds categories, and `domains` gives it a range; list "
            f"them as NAME=A|B|C."
        )
    return column.astype(np.float64)


def _categories(examples: Examples, what: str, column: pd.Series, domain: Any) -> pd.Categorical:
    """Returns the cells as the declared categories, whatever type the reader took them for."""
    codes, values = pd.factorize(column)
    texts = [as_text(value) for value in np.asarray(values).tolist()]
    if not isinstance(domain[0], str):
        places = pd.Index(domain).get_indexer(pd.to_numeric(texts, errors="coerce"))
    elif (keys := pd.Index(map(key, domain))).is_unique:
        places = keys.get_indexer(list(map(key, texts)))
    else:  # Letter case tells these categories apart.
        places = pd.Index(domain).get_indexer(texts)
    if (places < 0).any():
        stray = int(np.argmax(places < 0))
        raise UserError(
            f"{examples.locate(int(np.argmax(codes == stray)))}, {what}: {texts[stray]!r} is not "
            f"among {listing(map(as_text, domain))}. Correct it, or add it to `domains`."
        )
    return pd.Categorical.from_codes(np.append(places, -1)[codes], domain)


def _notes(x: Any, encoder: Encoder) -> list[str]:
    numbers = x[list(encoder.numeric)] if isinstance(encoder, TableEncoder) else x
    gaps = 0 if isinstance(x, CachedImages) else np.count_nonzero(pd.isna(numbers))
    imputed = (
        [f"Imputed {counted(gaps, 'missing value')} with the middle of the range."] if gaps else []
    )
    return ["Encoded by the declared domains.", *imputed]
