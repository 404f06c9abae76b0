"""Reads new rows for a trained model, interpreting each column as it was in training."""

import collections
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data import ambiguity, windows
from fed_data.encoders import Reading, composed
from fed_data.options import Options
from fed_data.phrases import are_quotable, as_text, counted, id_key, listing, sentences
from fed_data.tables import amounts, dates, series
from fed_data.tables.column_keys import ColumnKeys
from fed_data.tables.columns import TableColumn
from fed_data.tables.sheets import Sheet, Table, label_key


class Inputs(NamedTuple):
    """What an exported model takes, by the names of its inputs."""

    is_text: Mapping[str, bool]  # Whether an input is strings, or else float64.
    categories: Mapping[str, Sequence[str]]  # Those seen in training, where it has any.
    reading: Reading

    def source(self, name: str) -> tuple[str, str | None]:
        """Returns an input's column, and which part of it, if that is a date."""
        column, _, part = name.rpartition(".")
        return (
            (column, part) if column in self.reading.dates and part in dates.PARTS else (name, None)
        )


class NewRows(NamedTuple):
    """Rows to be predicted, in the order of their source."""

    inputs: Any  # For the exported model: an array, or a dict of them.
    cells: pd.DataFrame  # What the source says of each row, as it was written.
    notes: list[str]
    unseen: dict[str, list[str]]  # By input, the categories that training did not have.
    series: Any = None  # For a model of windows, the number of each row's series.
    labelled: Any = None  # For a model of windows, whether each row has the label that it takes.


def categories_by_column(features: Sequence[str], columns: Container[str]) -> dict[str, list[str]]:
    """Groups features named `COLUMN=VALUE` by column. Either part may itself contain `=`."""
    found = collections.defaultdict(list)
    for feature in (feature for feature in features if feature not in columns):
        ends = (place for place, mark in enumerate(feature) if mark == "=")
        end = max(end for end in ends if feature[:end] in columns)
        found[feature[:end]].append(feature[end + 1 :])
    return dict(found)


def read(sheets: list[Sheet], inputs: Inputs, options: Options) -> NewRows:
    """Returns every row. Columns that the model does not take may be there or not."""
    by_column = collections.defaultdict(list)
    for name in inputs.is_text:
        by_column[inputs.source(name)[0]].append(name)
    table = Table(sheets, len(sheets), options, by_column)
    for sheet in table.sheets:
        present = set(map(table.key, sheet.frame.columns))
        if lacking := [repr(name) for name in by_column if table.key(name) not in present]:
            raise UserError(
                f"{sheet.name} lacks the column {listing(lacking, 40)}, which the model takes. It "
                f"has {listing(sheet.frame.columns, 40)}."
            )
    table.check_filled("to predict")
    if not inputs.reading.dates:
        options.refuse("date_order", because="as the model takes no date")

    found: list[ambiguity.AmbiguityError] = []
    values, unseen = {}, {}
    for source, names in by_column.items():
        column = table.column(table.key(source), is_needed=True)
        try:
            each = _read(column, source, names, inputs, options)
        except ambiguity.AmbiguityError as error:
            found.append(_for_a_model(error))
            continue
        for name, own in each.items():
            values[name], unseen[name] = _matched(own, name, inputs)
    ambiguity.raise_all(found)
    cells = table.frame.set_axis([table.names[name] for name in table.frame], axis=1)
    if sheets[0].client is not None and "file" not in table.names:
        cells.insert(0, "file", np.array([sheet.client for sheet in sheets], object)[table.files])
    unseen = {name: own for name, own in unseen.items() if own}
    of_windows = (
        (_series(table, inputs, options), _labelled(values, options)) if options.window else ()
    )
    notes = [*dict.fromkeys(table.notes), *sentences(table.facts)]
    return NewRows(values, cells, notes, unseen, *of_windows)


def _series(table: Table, inputs: Inputs, options: Options) -> np.ndarray:
    """Numbers each row's series: by the run's client column if it is there, or else by file."""
    owners = table.files
    if options.client_column and (client := table.key(options.client_column)) in table.names:
        owners = table.column(client).ids()
        owners = np.array([*map(id_key, owners)]) if options.alike_clients == "merge" else owners
    numbers = windows.series(len(owners), owners)
    dated = [(table.key(name), order) for name, order in inputs.reading.dates.items()]
    columns = [(table.column(n), options.date_order or o) for n, o in dated if n in table.names]
    if options.client_column and client not in table.names and len(table.sheets) == 1:
        if series.times_repeat(columns):
            raise UserError(
                f"{table.sheets[0].name} has several rows of one time, and lacks the column "
                f"{options.client_column!r}, which tells the series apart. Add it."
            )
        table.notes.append(f"All rows are one series, as there is no {options.client_column!r}.")
    series.check_order(columns, numbers)
    return numbers


def _labelled(values: Mapping[str, np.ndarray], options: Options) -> np.ndarray:
    """Marks the rows that have a label; all, if the model does not take it."""
    keys = ColumnKeys(values)
    keyed = {keys(name): own for name, own in values.items()}
    if (label := keyed.get(keys(options.label_column or label_key(keyed, options)))) is None:
        return np.ones(len(next(iter(values.values()))), bool)
    return label != "" if label.dtype == object else ~np.isnan(label)


def _read(
    column: TableColumn, source: str, names: list[str], inputs: Inputs, options: Options
) -> dict[str, Any]:
    """Returns numbers or categories for each input that is made of this column."""
    if source in inputs.reading.dates:
        times, _ = dates.read(column, options.date_order or inputs.reading.dates[source])
        if f"{source}.hour" in names and not times.dropna().hour.any():
            column.facts["The model takes the hour, and every row is at midnight"].append(source)
        return {name: dates.part(times, str(inputs.source(name)[1])) for name in names}
    if inputs.is_text[source]:
        return {source: column.as_words()}
    numbers = column.numbers(needed=True)
    assert numbers
    if inputs.reading.any_unit:
        return {source: numbers.values}
    trained, given = inputs.reading.units.get(source, ""), np.nan_to_num(numbers.values) != 0
    # 20 where training had 20% may be a hundred times too much, and 20% where it had 20 too little.
    fractions = numbers.unit == "" and trained == "%" and not (np.abs(numbers.values) > 1).any()
    differ = not amounts.same_unit(numbers.unit, trained) and given.any() and not fractions
    if differ and ("%" in (numbers.unit, trained) or (numbers.unit and trained)):
        had = f"in {trained}" if trained else "plain numbers"
        raise column.error(given, f"is unlike the model's training rows, which were {had}.")
    return {source: numbers.values}


def _for_a_model(error: ambiguity.AmbiguityError) -> ambiguity.AmbiguityError:
    """Replaces advice to drop a column or make it categorical, which a trained model rules out."""
    if error.fix.keys() & {"categorical_columns", "drop_columns"}:
        return ambiguity.AmbiguityError(
            f"{error} Correct the column, or name its gaps in `missing`."
        )
    return error


def _matched(values: Any, name: str, inputs: Inputs) -> tuple[np.ndarray, list[str]]:
    """Returns the values as the model spells them, and those that it has never seen."""
    if name not in inputs.categories:
        return (
            _strings(values, composed(values.categories)) if inputs.is_text[name] else values
        ), []
    values, known = pd.Categorical(values), set(inputs.categories[name])
    alike = collections.defaultdict(list)
    for word in () if name in inputs.reading.as_written else known:
        alike[id_key(word)].append(word)
    words = [as_text(value) for value in values.categories]
    words = [w if w in known or len(alike[id_key(w)]) != 1 else alike[id_key(w)][0] for w in words]
    counts = np.bincount(values.codes[values.codes >= 0], minlength=len(words))
    new = sorted((-count, word) for word, count in zip(words, counts) if word not in known)
    unseen = [f"{word!r} ({counted(-count, 'row')})" for count, word in new]
    if new and not are_quotable(word for _, word in new):
        unseen = [counted(len(new), "value")]
    return (_strings(values, words) if inputs.is_text[name] else np.asarray(values, float)), unseen


def _strings(values: pd.Categorical, words: Any) -> np.ndarray:
    return np.array([*words, ""], object)[values.codes]
