"""Makes `Examples` from named arrays, as .npz, LEAF, HDF5, SQLite and `ClientData` give them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fed_core.errors import UserError
from fed_data import lazy_images, token_ids
from fed_data.ambiguity import AmbiguityError, are_few
from fed_data.encoders import Scaler
from fed_data.options import Options
from fed_data.phrases import as_text, counted, listing
from fed_data.raw_examples import Examples
from fed_data.readers import pictures, separate_clients, texts
from fed_data.tables import sheets, table_examples
from fed_data.tables.column_keys import LABEL_NAMES
from fed_data.tables.domain_entries import NONE_LEFT_OUT, Domains, Range

CLIENT_NAMES = ("client", "clients", "client_id", "client_ids")


class Part(NamedTuple):
    """Some rows of a source."""

    name: str  # In messages.
    fields: dict[str, np.ndarray]
    owners: np.ndarray | None = None
    is_test: bool = False
    picture_shape: tuple[int, ...] = ()  # If given, "x" holds the paths of pictures.


def part(name: str, fields: Mapping[str, Any], client: Any = None) -> Part:
    """Returns `fields` as arrays with the same number of rows, which are all the `client`'s."""
    name = name if client is None else f"{name}, client {as_text(client)!r}"
    arrays = {}
    for field, values in fields.items():
        try:
            array = np.asarray(values)
            if array.dtype.kind in "OS":
                decode = lambda v: v.decode() if isinstance(v, bytes) else v
                items = ["" if v is None else decode(v) for v in array.ravel().tolist()]
                is_text = all(isinstance(item, str) for item in items)
                array = np.array(items, object) if is_text else array.astype(np.float64)
            arrays[field] = np.atleast_1d(array.reshape(np.shape(values)) if array.ndim else array)
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError(
                f"{name}: {field!r} must be numbers of one shape, or UTF-8 strings ({error})."
            ) from error
    sizes = {field: len(array) for field, array in arrays.items()}
    if len(set(sizes.values())) != 1:
        raise UserError(f"{name} needs arrays with one row for each example; found {sizes}.")
    owners = None if client is None else np.full(max(sizes.values()), as_text(client), object)
    return Part(name, arrays, owners)


def as_test(parts: Iterable[Part]) -> list[Part]:
    """Returns the parts as test rows."""
    return [each._replace(is_test=True) for each in parts]


def examples(
    source: str, parts: list[Part], options: Options, own_test_clients: bool = False
) -> Examples:
    """Finds the label, the client and the features among the arrays, and their kind.

    `own_test_clients` says that a test client is unrelated to the training client of the same id.
    """
    unused = ("column_names", "decimal", "encoding", "skip_rows", "sheet")
    options.refuse(*unused, because=f"on {source}, which is not a table in text")
    parts = [_with_weights(_with_owners(each, options), options) for each in parts]
    filled = [each for each in parts if len(next(iter(each.fields.values())))]
    for is_test in {False, *(each.is_test for each in parts)}:
        if not any(each.is_test == is_test for each in filled):
            raise UserError(f"{source} has no {'test' if is_test else 'training'} rows.")
    fields, owners, is_test = _joined(sorted(filled, key=lambda each: each.is_test))
    roles = (options.label_column, options.block_column, options.weight_column, options.grouped_by)
    for name in (*roles, *options.drop_columns):
        if name and name not in fields:
            raise UserError(f"{source} has no array {name!r}; it has {listing(fields)}.")
    label = options.label_column or next((n for n in fields if n.lower() in LABEL_NAMES), None)
    if options.weight_column and options.weight_column == label:
        raise UserError(f"{label!r} is the label; it cannot be the weight too.")
    if options.window and label:
        if fields[label].size != len(fields[label]):
            raise UserError(f"`window` needs one label a row, and {label!r} has several.")
        kept = {n: a for n, a in fields.items() if n in options.drop_columns}
        columns = as_columns({n: a for n, a in fields.items() if n not in kept})
        return _table(source, columns | kept, owners, is_test, options)
    unread = (label, options.weight_column, options.grouped_by, *options.drop_columns)
    names = [n for n in fields if n not in unread]
    wide = [name for name in names if fields[name].ndim > 1]
    is_text = len(names) == 1 and not wide and fields[names[0]].dtype.kind in "OU"
    reconstructs = options.task == "reconstruction" and bool(wide)
    if label is None and not is_text and not reconstructs:
        raise UserError(
            f"`label_column` is needed; {source} has the arrays {listing(fields)}. An autoencoder "
            "needs none: give `task='reconstruction'`, and one array with a row for each example."
        )
    if label is None or wide or is_text:
        of_tables = dataclasses.replace(options, numeric_ids=None) if wide else options
        of_tables.refuse_table_options(f"on {source}, which has no columns")
    if label is None and is_text:
        options.refuse("block_column", "categorical_columns", "missing", because="on running text")
        options.refuse("weight_column", because="on running text")
        return texts.running(source, fields[names[0]], owners, is_test, options.base)
    if not wide and not is_text:
        return _table(source, fields, owners, is_test, options)
    if len(wide) > 1:
        raise UserError(f"{source} has several inputs, {listing(wide)}; give `drop_columns`.")
    options.refuse("categorical_columns", "missing", because="on arrays, where NaN is missing")

    feature = (wide or names)[0]
    y = _labels(source, label, fields[label], options) if label else _marks(fields[feature])
    weights = _weights(source, fields, options.weight_column)
    notes = [f"Left out: {listing(rest)}."] if (rest := sorted({*names} - {feature})) else []
    if len(filled) < len(parts):
        notes.append(f"Left out {counted(len(parts) - len(filled), 'empty client')}.")
    blocks = fields[options.block_column] if options.block_column else None
    if blocks is not None and (blocks.ndim > 1 or pd.isna(blocks).any()):
        raise UserError(f"{source}: {options.block_column!r} needs one value in every row.")
    groups = _groups(source, fields, options.grouped_by)
    rows: list[Any] = [fields[feature], y, owners, is_test, blocks, weights, groups]
    absent = (y == "" if y.dtype.kind in "OU" else np.isnan(y)).reshape(len(y), -1).any(1)
    if absent.any():
        if absent.all():
            raise UserError(f"{source} has no rows with a label.")
        if options.reads_by_domains:
            raise UserError(f"{source}, row {absent.argmax()} has no label. {NONE_LEFT_OUT}")
        notes.append(f"Left out {counted(absent.sum(), 'row')} with no label.")
        rows = [None if each is None else each[~absent] for each in rows]
    x, y, owners, is_test, blocks, weights, groups = rows
    found = Examples(
        source, "table", x, y, owners, is_test, blocks, notes=tuple(notes), groups=groups
    )
    numbers = np.flatnonzero(~absent)
    found = dataclasses.replace(found, weights=weights, locate=lambda row: f"row {numbers[row]}")
    if shape := filled[0].picture_shape:
        return pictures.named(found, shape, options)
    if is_text:
        return texts.labelled(found, options.base)
    found = token_ids.examples(found, feature, options) or _numeric(found, feature, options)
    if options.partition not in (None, "natural"):  # The source's clients are not used.
        return found
    if own_test_clients or separate_clients.is_tff_cifar(found, "coarse_label" in fields):
        return separate_clients.renamed(found)
    return found


def as_columns(fields: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns one value a row under each name: a matrix `x` becomes `x_0`, `x_1` and so on."""
    columns: dict[str, np.ndarray] = {}
    for name, array in fields.items():
        own = array.reshape(len(array), math.prod(array.shape[1:])).T
        columns |= {f"{name}_{i}" if len(own) > 1 else name: each for i, each in enumerate(own)}
    return columns


def _with_weights(each: Part, options: Options) -> Part:
    """Gives test rows weights of 1, so that their files need none."""
    if not (name := options.weight_column) or not each.is_test:
        return each
    return each._replace(
        fields=each.fields | {name: np.ones(len(next(iter(each.fields.values()))))}
    )


def _weights(source: str, fields: dict[str, np.ndarray], name: str | None) -> np.ndarray | None:
    if name and (fields[name].ndim > 1 or fields[name].dtype.kind not in "biuf"):
        raise UserError(f"{source}: the weights {name!r} must be one number a row.")
    return fields[name] if name else None


def _groups(source: str, fields: dict[str, np.ndarray], name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    if fields[name].ndim > 1:
        raise UserError(f"{source}: the groups {name!r} must be one value a row.")
    codes, values = pd.factorize(fields[name])
    return np.array([*(as_text(value) or None for value in values.tolist()), None], object)[codes]


def _marks(x: np.ndarray) -> np.ndarray:
    """Returns each row's sum, which replaces missing labels in the checksums that identify rows."""
    if x.dtype.kind not in "biuf":
        return np.zeros((len(x), 1))
    sums = [np.nansum(p.reshape(len(p), -1), 1, np.float64) for p in lazy_images.pieces(x)]
    return np.nan_to_num(np.concatenate(sums))[:, np.newaxis]


def _with_owners(each: Part, options: Options) -> Part:
    """Takes the owners from the client array, where there is one."""
    default = next((name for name in CLIENT_NAMES if name in each.fields), None)
    name, fields = options.client_column or default, dict(each.fields)
    if name is None or (each.is_test and name not in fields):
        return each
    if name not in fields or fields[name].ndim > 1:
        has = listing(f"{field} {array.shape}" for field, array in fields.items())
        raise UserError(f"{each.name} needs an array {name!r} with one id a row; it has {has}.")
    if (nameless := pd.isna(fields[name])).any():
        raise UserError(
            f"{each.name}, row {nameless.argmax()}: {name!r} is NaN, which names no client. Fill "
            "it in, or remove the row."
        )
    codes, ids = pd.factorize(fields.pop(name))
    owners = np.array([as_text(owner) for owner in ids.tolist()], object)[codes]
    return each._replace(fields=fields, owners=owners)


def _joined(parts: list[Part]) -> tuple[dict[str, np.ndarray], Any, Any]:
    """Returns the fields, the owners and the test marks of all the rows."""
    layout = lambda each: {
        name: "text" if a.dtype.kind in "OU" and a.ndim == 1 else f"of shape {a.shape[1:]}"
        for name, a in each.fields.items()
    }
    first = layout(parts[0])
    for each in parts:
        if differing := layout(each).items() ^ first.items():
            name = min(differing)[0]
            raise UserError(
                f"An example's {name!r} is {layout(each).get(name, 'absent')} in {each.name}, but "
                f"{first.get(name, 'absent')} in {parts[0].name}; make them alike."
            )
    stack = lambda arrays: arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    fields = {name: stack([each.fields[name] for each in parts]) for name in parts[0].fields}
    sizes = [len(next(iter(each.fields.values()))) for each in parts]
    owners = [np.full(n, None) if p.owners is None else p.owners for p, n in zip(parts, sizes)]
    is_test = np.repeat([each.is_test for each in parts], sizes)
    return (
        fields,
        None if parts[0].owners is None else stack(owners),
        is_test if is_test.any() else None,
    )


def _table(source: str, fields: dict, owners: Any, is_test: Any, options: Options) -> Examples:
    """Reads arrays of one value a row as the columns of a table."""
    frame = pd.DataFrame(
        {name: a.ravel() if a.size == len(a) else list(a) for name, a in fields.items()}
    )
    client = None if owners is None else options.client_column or CLIENT_NAMES[0]
    frame = frame.assign(**{client: owners}) if client else frame
    train = [sheets.Sheet(source, frame if is_test is None else frame[~is_test])]
    test = [] if is_test is None else [sheets.Sheet(source, frame[is_test])]
    options = dataclasses.replace(options, client_column=client)
    return table_examples.examples(source, train, test, options)


def _labels(source: str, name: str, y: np.ndarray, options: Options) -> np.ndarray:
    if y.dtype.kind == "f" and np.isinf(y).any():
        raise UserError(f"{source}, row {np.argwhere(np.isinf(y))[0, 0]}: {name!r} is not finite.")
    if y.size == len(y):
        return y.ravel()
    if y.ndim > 2 or y.dtype.kind not in "biuf" or not y.size:
        raise UserError(
            f"{source}: {name!r} has shape {y.shape} and type {y.dtype}; one label a row, or a "
            "vector of numbers, is needed."
        )
    known = ~np.isnan(y).any(1)
    odd = known & ~(np.isin(y, (0, 1)).all(1) & (y.sum(1) == 1))
    if are_few(odd) and options.task is None and not options.legacy_reading:
        raise AmbiguityError(
            f"{source}: {name!r} is one-hot, except in row {odd.argmax()}. Correct that, or give "
            "`task`.",
            task="multilabel" if np.isin(y[known], (0, 1)).all() else "regression",
        )
    if not odd.any() and options.task != "multilabel":
        return y.argmax(1) if known.all() else np.where(known, y.argmax(1), np.nan)
    return y


def _numeric(found: Examples, name: str, options: Options) -> Examples:
    """Tells images from other numbers, by their shape and range."""
    x, what = found.x, f"{found.source}: {name!r}"
    if x.dtype.kind not in "biuf" or not x.size:
        raise UserError(f"{what} must hold numbers, not {x.size:,} values of type {x.dtype}.")
    shape, finite = x.shape[1:], np.isfinite([x.min(), x.max()]).all()
    may_be_grey = len(shape) == 2 or shape == (784,)
    is_image = len(shape) == 3 or (may_be_grey and _are_pixels(x, what, options))
    if not finite and len(bad := np.argwhere(~np.isfinite(x) if is_image else np.isinf(x))):
        raise UserError(f"{what} is not finite in row {bad[0, 0]}, at {bad[0, 1:].tolist()}.")
    if not is_image:
        return dataclasses.replace(found, encoder=Scaler(shape, shape))
    image = (28, 28, 1) if shape == (784,) else (*shape, 1)[:3]
    if image[0] <= 4 < image[2]:
        raise UserError(f"{what} has shape {x.shape}; put the channels last, not first.")
    return dataclasses.replace(found, kind="images", encoder=Scaler(shape, image))


def _are_pixels(x: np.ndarray, what: str, options: Options) -> bool:
    """Whether the declared range, or else every value, lies from 0 to 255."""
    if options.reads_by_domains:
        domain = Domains(options).of("*")
        return isinstance(domain, Range) and domain.low >= 0 and domain.high <= 255
    axes = tuple(range(1, x.ndim))
    odd = ~((x.min(axes) >= 0) & (x.max(axes) <= 255))
    if are_few(odd) and not options.legacy_reading:
        raise UserError(
            f"{what} has values from 0 to 255, as pictures do, except in row {odd.argmax()}. "
            "Correct that; or give pictures an axis of channels, and other numbers a wider range "
            "in `domains`."
        )
    return not odd.any()
