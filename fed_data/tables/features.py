"""Decides whether each column is read as numbers, categories, text or a date, or is left out."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data.ambiguity import are_few
from fed_data.encoders import Reading
from fed_data.options import Options
from fed_data.phrases import as_text, id_key, key
from fed_data.tables import dates, gap_codes
from fed_data.tables.columns import Numbers, TableColumn
from fed_data.tables.domain_entries import Domains, is_text

MAX_DECLARED_ONE_HOT = 10_000
_ID_NAME = re.compile(
    r"(.*[\W_]|user|item|movie|product|customer|client|passenger|patient|student|employee|person"
    r"|order|account|session|transaction|record|row|store|book|song|subject|sample|device)?id"
)
_CAMEL_ID = re.compile(r".*[a-z]I[dD]")
_POSTCODE_NAME = re.compile(r"(.*[\W_])?(zip|zip.?code|post(al)?.?code|plz|postleitzahl|fips)5?")
_ZERO_PADDED = re.compile(r"0\d+")
_WORD = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff\u0e00-\u0e7f]|[^\s\u3040-\u30ff\u4e00-\u9fff]+")
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
TEXT_WORDS = 1.8  # A column with fewer words in a cell holds categories, ids or numbers.
_SAMPLE = 1000


def names_ids(name: str, options: Options) -> bool:
    """Whether whole numbers under this name are ids, and not amounts."""
    named = _ID_NAME.fullmatch(key(name)) or _CAMEL_ID.fullmatch(name)
    return bool(named) and _detects_codes(options)


def _names_postcodes(name: str, options: Options) -> bool:
    words = key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    is_named = bool(_POSTCODE_NAME.fullmatch(words))
    return is_named and _detects_codes(options) and not options.legacy_reading


def has_leading_zeros(cells: Iterable[str | None], options: Options) -> bool:
    """Whether a leading zero, as in the postcode 01234, shows that these cells are codes."""
    padded = (cell and _ZERO_PADDED.fullmatch(cell.strip()) for cell in cells)
    return _detects_codes(options) and any(padded)


def _detects_codes(options: Options) -> bool:
    """Whether whole numbers may be read as ids, codes or dates."""
    return options.numeric_ids != "amounts" and not options.domains


def read(column: TableColumn, declared: bool, domains: Domains, reading: Reading) -> dict[str, Any]:
    """Returns a column's features by name, as float64 or categories, and adds to `reading`.

    The user has `declared` some columns categorical, whatever they hold.
    """
    name, options, domain = column.name, column.options, domains.of(column.name)
    if options.reads_by_domains:  # What is found of the cells below can only lead to a refusal.
        if not declared and any(f"{name}.{part}" in domains for part in dates.FEATURES):
            return _dates(column, reading)
        if is_text(domain):
            return {name: column.as_words()}
        declared = declared and not isinstance(domain, list)
    if declared:
        values = pd.Categorical(column.as_written())
        if len(set(map(key, values.categories))) < len(values.categories):
            reading.as_written.append(name)
        if len(values.categories) > MAX_DECLARED_ONE_HOT:
            reading.embedded.append(name)
            values = values.rename_categories(as_text)
        return {name: values}
    if dates.holds_dates(column) or (_detects_codes(options) and dates.holds_compact_dates(column)):
        return _dates(column, reading)
    numbers = column.numbers()
    if numbers is None and options.domains:  # They, and not the rows, say what it holds.
        return {name: column.as_written()}
    if numbers is None:
        return _text(column, column.categories(), reading)
    if _are_ids(column, numbers):
        known = numbers.values[~np.isnan(numbers.values)]
        if len(pd.unique(known)) == len(known):
            return _left_out(column)
        column.facts["Ids and not amounts, unless `numeric_ids='amounts'`"].append(name)
        ids = column.categories(id_key)
        ids[np.isnan(numbers.values)] = np.nan
        return _text(column, ids.remove_unused_categories(), reading)
    gap_codes.check(column, numbers, domain)
    if numbers.unit:
        reading.units[name] = numbers.unit
    return {name: numbers.values}


def add(features: dict[str, Any], more: dict[str, Any]) -> None:
    """Adds a column's features, unless one has the name of another."""
    for name in more.keys() & features.keys():
        raise UserError(f"{name!r} is both a column and a part of a date; rename the column.")
    features.update(more)


def _dates(column: TableColumn, reading: Reading) -> dict[str, Any]:
    name, options = column.name, column.options
    times, order = dates.read(column, options.date_order)
    reading.dates[name] = order
    column.facts["Dates"].append(f"{name} ({_ORDERS[order]})" if order else name)
    parts = dates.FEATURES if options.domains else dates.varying_parts(times)
    return {f"{name}.{part}": dates.part(times, part) for part in parts}


def _are_ids(column: TableColumn, numbers: Numbers) -> bool:
    """Whether these are whole numbers with the name of ids, or with leading zeros."""
    options = column.options
    is_named = names_ids(column.name, options) or _names_postcodes(column.name, options)
    is_padded = column.cells.dtype.kind not in "biuf" and has_leading_zeros(column.words, options)
    if is_padded and numbers.unit and not options.legacy_reading:
        with_unit = column.rows([not (word or "0").isdecimal() for word in column.words])
        if are_few(with_unit):
            raise column.odd_cells_error(with_unit, "is an amount among codes.")
    if not (is_named or (is_padded and not numbers.unit)):
        return False
    fractions = np.nan_to_num(numbers.values) % 1 != 0
    if pd.Series(numbers.values).nunique() <= 2:
        return False
    if are_few(fractions) and not options.legacy_reading:
        raise column.odd_cells_error(fractions, "is a fraction among ids or codes.")
    if not (is_named or fractions.any() or options.legacy_reading):
        padded = column.rows([has_leading_zeros([word], options) for word in column.words])
        if are_few(padded):
            problem = "has a leading zero, as a code would, and hardly another cell has one."
            if len({len(word) for word in column.words if word}) == 1:
                raise column.ambiguity_error(padded, problem, categorical_columns=[column.name])
            raise column.ambiguity_error(padded, problem, numeric_ids="amounts")
    return not fractions.any()


def _text(column: TableColumn, values: pd.Categorical, reading: Reading) -> dict[str, Any]:
    """Reads text as categories (one-hot or embedded) or free text, or leaves it out as ids."""
    count = len(values.categories)
    if count > column.most_one_hot:
        repeats = 2 * count <= np.count_nonzero(values.codes >= 0)
        sample = values.categories[:: 1 + count // _SAMPLE]
        words = np.mean([len(_WORD.findall(text)) for text in sample])
        if words >= (5 if repeats else TEXT_WORDS):  # Titles have a few words, and repeat.
            reading.texts.append(column.name)
        elif repeats:
            reading.embedded.append(column.name)
        else:
            return _left_out(column)
    return {column.name: values}


def _left_out(column: TableColumn) -> dict[str, Any]:
    column.facts["Left out as ids"].append(column.name)
    return {}
