"""Makes examples of a table: its label, clients, blocks and features."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data import ambiguity, windows
from fed_data.base_inputs import Subwords
from fed_data.encoders import Reading
from fed_data.options import Options
from fed_data.phrases import counted, id_key, key, listing, sentences
from fed_data.raw_examples import Examples
from fed_data.tables import dates, features, gap_codes, row_roles, series
from fed_data.tables.columns import TableColumn
from fed_data.tables.domain_entries import NONE_LEFT_OUT, Domain, Domains, is_text
from fed_data.tables.sheets import Sheet, Table, label_key


def examples(source: str, train: list[Sheet], test: list[Sheet], options: Options) -> Examples:
    """Reads a table's label, clients and features. All ambiguous columns are reported at once."""
    if options.task in ("multilabel", "reconstruction"):
        raise UserError(
            f"`task={options.task!r}` takes images, or arrays with a vector a row, and {source} is "
            "a table. Save its numbers as .npz."
        )
    table = Table(train + test, len(train), options)
    names, first = table.names, table.sheets[0]
    label = table.find("label_column", options.label_column or label_key(names, options) or None)
    client = options.client_column and table.find("client_column", options.client_column)
    block, block_part = _block_column(table, options)
    dropped = [table.find("drop_columns", name) for name in options.drop_columns]
    declared = {table.find("categorical_columns", name) for name in options.categorical_columns}
    declared |= {table.key(name) for name in first.frame.select_dtypes("category")}
    if label == client or label in dropped:
        raise UserError(f"{names[label]!r} is the label; it cannot be the client, or be dropped.")
    weight = options.weight_column and table.find("weight_column", options.weight_column)
    if weight and weight in (label, client):
        raise UserError(f"{names[weight]!r} is the label or the client; it cannot be the weight.")
    group = options.grouped_by and table.find("group_column", options.grouped_by)
    if group == label:
        raise UserError(f"{names[label]!r} is the label; it cannot be the group too.")
    for owner in filter(None, (entry.rpartition("=")[0] for entry in options.missing)):
        table.find("missing", owner)
    table.check_alike({*dropped, weight or "", group or ""} - {client, block}, client)

    domains = Domains(options, [names[name] for name in names if name != label])
    takes_text = isinstance(options.base, Subwords)
    # With no other column, a pretrained model is to continue the label's own text.
    is_running = takes_text and not {*table.frame} - {label, client, weight, group, *dropped}
    labels = table.column(label, is_needed=True)
    y = labels.as_words() if is_running else _labels(labels, label in declared, domains.of_label)
    if options.reads_by_domains and (unlabelled := np.asarray(pd.isna(y))).any():
        raise table.column(label).error(unlabelled, f"is no label. {NONE_LEFT_OUT}")
    if options.window and options.horizon == 0 and (unlabelled := np.asarray(pd.isna(y))).any():
        raise table.column(label).error(
            unlabelled,
            "is no label, and with `horizon` 0 a window would join the rows on either side of it. "
            "Give such rows a label of their own, or remove them.",
        )
    y = _with_labels(table, y, names[label])
    found: list[ambiguity.AmbiguityError] = []
    owners = blocks = None
    with _collected(found):
        if client:
            owners = _owners(table.column(client), options)
        elif first.client is not None:
            owners = np.array([sheet.client for sheet in table.sheets], object)[table.files]

    reading = Reading(
        header=[] if first.has_header else list(train[0].frame.columns),
        decimal_comma=any(sheet.decimal == "," for sheet in train),
    )
    x: dict[str, Any] = {}
    sentinels, ids = {}, {}
    hidden = None if options.window and options.horizon != 0 else label  # Its past is a feature.
    read = [name for name in table.frame if name not in (hidden, client, weight, *dropped)]
    # No test row's group is trained on, so it is a feature only where there is no other.
    for name in [name for name in read if name != group] or ([] if takes_text else read):
        column = table.column(name, is_needed=name == block)
        if takes_text:
            x |= {} if name == block else {column.name: column.as_words()}
            continue
        with _collected(found):
            features.add(x, features.read(column, name in declared, domains, reading))
        if name not in declared and _holds_ids(column, x, options):
            ids[column.name] = pd.factorize(_groups(column))[0]
        has_gaps = reading.units.get(column.name) != "%" or options.reads_by_domains
        if column.missing and column.sentinels and has_gaps:
            sentinels[column.name] = column.sentinels
    ambiguity.raise_all(found)
    if options.window:
        if owners is not None and pd.isna(owners).any():
            raise UserError(f"`window` needs the client of every test row of {source}; add it.")
        dated = [(table.column(table.key(name)), order) for name, order in reading.dates.items()]
        series.check_order(dated, windows.series(len(y), owners, table.is_test))
        if owners is None and series.times_repeat(dated):
            table.notes.insert(
                0, "All rows are one series, though times repeat; if not, give `client_column`."
            )
    weights = table.column(weight).numbers(needed=True) if weight else None
    if block:
        column = table.column(block, is_needed=True)
        blocks = _blocks(column, block_part, block == client, block in declared, options)
    if not reading.dates and not block_part:
        options.refuse("date_order", because=f"as no feature of {source} is a date")
    if not client and options.alike_clients == "merge":
        options.refuse("alike_clients", because="without `client_column`")
    table.facts["Dropped"] = [names[name] for name in dropped]
    return Examples(
        source,
        "table",
        pd.DataFrame(x, index=range(len(y)), copy=False),
        y,
        owners,
        table.is_test if test else None,
        blocks,
        sentinels=sentinels,
        weights=weights.values if weights else None,
        groups=_groups(table.column(group)) if group else None,
        ids=ids,
        reading=reading,
        locate=table.locate,
        notes=(f"Label: {names[label]}.", *_first_notes(table.notes), *sentences(table.facts)),
    )


@contextlib.contextmanager
def _collected(found: list[ambiguity.AmbiguityError]) -> Iterator[None]:
    """Collects an ambiguity of the block in `found`, so that other columns are still read."""
    try:
        yield
    except ambiguity.AmbiguityError as error:
        found.append(error)


def _first_notes(notes: list[str]) -> list[str]:
    """Returns the first ten distinct notes, as each of a thousand files may have one."""
    notes = list(dict.fromkeys(notes))
    return notes[:10] + [f"And {len(notes) - 10:,} more such notes."] * (len(notes) > 10)


def _block_column(table: Table, options: Options) -> tuple[str | None, str | None]:
    """Returns the key of the block column, and the part of it if it is named as `day.weekday`."""
    if not options.block_column:
        return None, None
    column, _, part = options.block_column.rpartition(".")
    name, part = table.key(column), key(part)
    if table.key(options.block_column) not in table.names and name in table.names:
        if part not in dates.PARTS:
            raise UserError(
                f"`block_column` names {options.block_column!r}, which is no column, nor a date's "
                f"{listing(dates.PARTS)}."
            )
        return name, part
    return table.find("block_column", options.block_column), None


def _labels(
    column: TableColumn, declared: bool, domain: Domain | None
) -> np.ndarray | pd.Categorical:
    options = column.options
    if options.reads_by_domains and is_text(domain):
        return column.as_words()
    if declared:
        numbers = column.plain_numbers()
        if numbers is None:
            return column.as_written()
    elif dates.holds_dates(column):
        rows = column.cells.notna().to_numpy()
        raise column.ambiguity_error(
            rows, "is a date, as a label.", categorical_columns=[column.name]
        )
    elif (found := column.numbers()) is None:
        return column.as_written() if options.domains else column.categories()
    else:
        numbers = found.values
        if options.task != "classification":
            gap_codes.check(column, found, domain)
    binary = options.task is None and pd.Series(numbers).nunique() <= 2
    if options.label_threshold is None and (binary or options.task == "classification"):
        return column.as_written()
    return numbers


def _with_labels(table: Table, y: Any, name: str) -> np.ndarray:
    """Leaves out the rows that have no label, and returns the labels of the others."""
    if not (labelled := ~pd.isna(y)).all():
        table.notes.insert(0, f"Left out {counted((~labelled).sum(), 'row')} with no label.")
        table.keep(labelled)
    table.check_filled(f"with a value in column {name!r}")
    return np.asarray(y[labelled])


def _owners(column: TableColumn, options: Options) -> np.ndarray:
    ids = column.distinct_ids()
    if (nameless := ~column.rows(list(map(bool, ids))) & ~column.is_test).any():
        raise column.error(nameless, "names no client. Fill it in, or remove the row.")
    rows_of = lambda name: column.rows([other == name for other in ids])
    spellings = collections.defaultdict(list)
    for name in filter(None, dict.fromkeys(ids)):
        if row_roles.SUMMARY.fullmatch(name) and rows_of(name).sum() == 1:
            raise column.error(rows_of(name), row_roles.NO_EXAMPLE)
        spellings[id_key(name)].append(name)
    groups = [sorted(group) for group in spellings.values() if len(group) > 1]
    alike = [" and ".join(map(repr, group)) for group in groups]
    if groups and options.alike_clients is None:
        raise column.ambiguity_error(
            rows_of(groups[0][-1]),
            f"is one of ids that are spelled alike: {listing(alike)}. Give `alike_clients='merge'` "
            "if each is one client, or `alike_clients='keep'`.",
            alike_clients="merge",
        )
    if options.alike_clients == "merge":
        counts = dict(zip(ids, np.bincount(column.codes + 1)[1:]))
        usual = lambda group: min(group, key=lambda name: (len(name), -counts[name]))
        merged = {name: usual(group) for group in groups for name in group}
        ids = [merged.get(name, name) for name in ids]
        column.facts["One client, however it is spelled"] += alike
    else:
        column.facts["Separate clients, though spelled alike"] += alike
    return np.array([*(name or None for name in ids), None], object)[column.codes]


def _holds_ids(column: TableColumn, read: dict[str, Any], options: Options) -> bool:
    """Whether the column is named as ids are, and was not read as amounts, flags or dates."""
    values = read.get(column.name)
    are_many = isinstance(values, pd.Categorical) and len(values.categories) > 2
    is_left_out = column.name in column.facts.get("Left out as ids", ())
    return features.names_ids(column.name, options) and (are_many or is_left_out)


def _groups(column: TableColumn) -> np.ndarray:
    return np.array([*(word and id_key(word) for word in column.words), None], object)[column.codes]


def _blocks(
    column: TableColumn, part: str | None, is_client: bool, declared: bool, options: Options
) -> Any:
    if part:
        values = dates.part(dates.read(column, options.date_order)[0], part)
    elif is_client:
        values = _owners(column, options)
    elif declared:
        values = np.asarray(column.as_written())
    else:
        numbers = column.plain_numbers()
        values = np.asarray(column.categories()) if numbers is None else numbers
    if (absent := pd.isna(values)).any():
        raise column.error(absent, "puts the row in no block. Fill it in, or remove the row.")
    return values
