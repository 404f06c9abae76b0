"""Makes examples of files of pictures: a folder of them, or the names in a LEAF shard."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fed_core.errors import UserError
from fed_data.base_inputs import Pictures
from fed_data.encoders import Scaler
from fed_data.images import cache, decoding, layouts
from fed_data.options import Options
from fed_data.phrases import counted, listing
from fed_data.raw_examples import Examples
from fed_data.tables.domain_entries import Domains, Range

_MANY = 10
_UNUSED = """
    client_column label_column column_names drop_columns categorical_columns missing decimal
    encoding skip_rows sheet block_column weight_column window"""


def or_other_data(
    root: Path, test: Path | None, options: Options, read_other: Callable[[], Examples]
) -> Examples:
    """Reads a folder's pictures; or calls `read_other` if they only accompany other data."""
    found = layouts.scan(root, test)
    if found.pictures and options.image_size and not _has_shards(found):
        return _folder(root, found, test, options)
    is_sorted = len({each.folders for each in found.pictures}) > 1
    # A few figures beside a faulty table are no data, and must not hide its error.
    are_data = len(found.pictures) > len(found.others) * (2 if is_sorted else _MANY)
    are_data |= is_sorted and len(found.pictures) >= 2 * _MANY
    if not are_data or _has_shards(found) or (options.label_column and found.others):
        return read_other()
    with contextlib.suppress(UserError):
        if (other := read_other()).x.shape[1:] != (0,):  # Such as a list of the pictures' names.
            note = "To read its pictures instead, give `image_size`."
            return dataclasses.replace(other, notes=(*other.notes, note))
    return _folder(root, found, test, options)


def _has_shards(found: layouts.Found) -> bool:
    """Whether this is LEAF's CelebA, whose shards name the pictures."""
    return any(each.folders == ("raw", "img_align_celeba") for each in found.pictures[:1])


def _folder(root: Path, found: layouts.Found, test: Path | None, options: Options) -> Examples:
    """Reads the pictures that were found under `root`, and perhaps those of a test folder."""
    because = f"on {root}, whose folders name the clients and classes of its pictures"
    options.refuse(*_UNUSED.split(), because=because)
    options.refuse_table_options(because)
    tested = layouts.scan(test, root) if test else None
    if test and tested and (not tested.pictures or test.samefile(root)):
        raise UserError(f"{test} must be a folder of pictures like {root}, with other ones.")
    labelled = options.task != "reconstruction"
    train, held, unread = layouts.layout(root, found, tested, has_classes=labelled)
    pictures, depth = train + held, len(train[0].folders)
    has_clients = depth > labelled
    owners = [each.folders[0] if len(each.folders) == depth > 0 else None for each in pictures]
    levels = ["CLIENT"] * has_clients + ["CLASS"] * (depth - has_clients)
    notes = [f"Pictures lie as {'/'.join([*levels, 'FILE'])}."]
    y = None
    if depth > has_clients and all(each.folders for each in held[:1]):
        classes = layouts.class_spellings(pictures)
        y = np.array([classes[each.folders[-1]] for each in pictures], object)
        if merged := [f"{name!r} as {one!r}" for name, one in classes.items() if name != one]:
            notes.append(f"Read the class {listing(merged)}.")
    if unread := list(dict.fromkeys(name.removeprefix(f"{root}{os.sep}") for name in unread)):
        kinds = sorted({Path(name).suffix.lower() for name in unread} - {""})
        every = f" ({counted(len(unread), 'file')}: {listing(kinds)})" * (len(unread) > 8)
        notes.append(f"Not read: {listing(unread)}{every}.")

    paths = [each.path for each in pictures]
    source = [os.path.realpath(each) for each in (root, test) if each]
    x = _cached(paths, source, (), options)
    return Examples(
        str(root),
        "images",
        x,
        x.hashes[:, np.newaxis] if y is None else y,
        np.array(owners, object) if has_clients else None,
        np.arange(len(pictures)) >= len(train) if held else None,
        encoder=Scaler(x.shape[1:], x.shape[1:]),
        locate=paths.__getitem__,
        notes=(*notes, *x.notes),
        row_hashes=x.hashes,
    )


def named(examples: Examples, usual: decoding.Shape, options: Options) -> Examples:
    """Returns examples whose features are paths of pictures, with those pictures decoded."""
    paths = examples.x.tolist()
    x = _cached(paths, os.path.realpath(examples.source), usual, options)
    encoder, notes = Scaler(x.shape[1:], x.shape[1:]), (*examples.notes, *x.notes)
    return dataclasses.replace(
        examples, kind="images", x=x, encoder=encoder, notes=notes, row_hashes=x.hashes
    )


def _cached(
    paths: list[str], source: object, usual: decoding.Shape, options: Options
) -> cache.CachedImages:
    if isinstance(options.base, Pictures):
        usual = options.base.side, options.base.side, 3
    asked = options.image_shape + usual[len(options.image_shape) :]
    if options.domains and len(asked) < 3:
        raise UserError(
            "With `domains` nothing is taken from the pictures, not even their size and colors. "
            "Give `image_size` with the channels, as in `image_size='64x64x3'`."
        )
    return cache.of_files(paths, asked, source, options.cache_dir, _levels(options))


def _levels(options: Options) -> decoding.Levels | None:
    """Returns the levels that the options decide. A declared range does so, and not the files."""
    if options.base:
        return "cropped"
    if options.legacy_reading:
        return "legacy"
    if not options.domains:
        return None
    domain = Domains(options).of("*")
    return "16-bit" if isinstance(domain, Range) and domain.high > 256 else "8-bit"
